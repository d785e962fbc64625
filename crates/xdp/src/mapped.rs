//! The mapped rings of the `tc` mode. Each lane gets new maps, which no other client has ever had a descriptor of.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use sidelane_ring::MAPPED_RING_BYTES;

use crate::bpf::{MAP_CREATE, Maps, create};
use crate::error::{Doing, Error};

const ARRAY: u32 = 2;
const RINGBUF: u32 = 27;
const MMAPABLE: u32 = 1 << 10;

/// `rings` and `bells` of `tc.c`.
pub(crate) struct MappedRings(pub Arc<[OwnedFd; 2]>);

/// A lane's ring and bell in those arrays. Dropping it takes them out, and blocks until no program still writes them.
pub(crate) struct Entry {
    arrays: Arc<[OwnedFd; 2]>,
    number: u32,
    setters: Vec<JoinHandle<io::Result<()>>>,
}

impl MappedRings {
    /// Makes a ring and a bell for a lane that has none, and returns their descriptors.
    pub fn add(&self, number: u32) -> Result<(Entry, [OwnedFd; 2]), Error> {
        const ACTION: &str = "give a lane its ring";
        let ring = create(MAP_CREATE, &[ARRAY, 4, MAPPED_RING_BYTES as u32, 1, MMAPABLE]).doing(ACTION)?;
        let bell = create(MAP_CREATE, &[RINGBUF, 0, 0, rustix::param::page_size() as u32]).doing(ACTION)?;
        let maps = [ring, bell];
        let mut entry = Entry { arrays: self.0.clone(), number, setters: Vec::new() };
        // Setting an entry ends with a wait of up to tens of milliseconds, which an empty one does not need. So threads
        // do that, and we only wait for the entries to appear.
        for (which, map) in maps.iter().enumerate() {
            let (arrays, map) = (self.0.clone(), map.try_clone().doing(ACTION)?);
            let set = move || Maps(arrays[which].as_fd()).set(number, Some(map.as_fd()));
            entry.setters.push(thread::Builder::new().name("sidelane-ring".into()).spawn(set).doing(ACTION)?);
        }
        for array in self.0.iter() {
            let setter = entry.setters.remove(0);
            while !Maps(array.as_fd()).has(number) && !setter.is_finished() {
                thread::sleep(Duration::from_micros(20));
            }
            if !Maps(array.as_fd()).has(number) {
                setter.join().unwrap_or(Err(io::ErrorKind::Other.into())).doing(ACTION)?;
            }
        }
        Ok((entry, maps))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // After a failure, one may yet be about to enter its map.
        self.setters.drain(..).for_each(|setter| drop(setter.join()));
        self.arrays.iter().for_each(|array| _ = Maps(array.as_fd()).set(self.number, None));
    }
}
