//! Mapped rings, and the arrays of maps by which the programs find them. Each lane gets new maps, which no other client
//! has ever had a descriptor of.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use sidelane_ring::{GROUP_RING_BYTES, MAPPED_RING_BYTES};

use crate::bpf::{MAP_CREATE, MAP_FREEZE, Maps, create, run};
use crate::error::{Doing, Error};

const ARRAY: u32 = 2;
const RINGBUF: u32 = 27;
const MMAPABLE: u32 = 1 << 10;
const ACTION: &str = "give a lane its ring";

/// Makes an array with one value of so many `bytes`, which whoever has the descriptor can map.
pub fn shared_array(bytes: usize) -> io::Result<OwnedFd> {
    create(MAP_CREATE, &[ARRAY, 4, bytes as u32, 1, MMAPABLE])
}

/// Makes a group ring. Only programs can write it, so no lane can spoil another's datagrams.
pub fn group_ring() -> Result<OwnedFd, Error> {
    shared_array(GROUP_RING_BYTES).and_then(|ring| freeze(&ring).map(|()| ring)).doing("make the group ring")
}

/// Keeps every process from writing a map. It fails while one has that mapped for writing.
pub(crate) fn freeze(map: &OwnedFd) -> io::Result<()> {
    run(MAP_FREEZE, &[map.as_raw_fd().cast_unsigned()]).map(drop)
}

/// Arrays of maps with the same indices, beginning with `rings` and `bells` of `ring.h`.
pub(crate) struct Arrays<const N: usize>(pub Arc<[OwnedFd; N]>);

/// A lane's maps in those arrays. Dropping it takes them out, and blocks until no program still writes them.
pub(crate) struct Entry<const N: usize> {
    pub maps: [OwnedFd; N],
    arrays: Arc<[OwnedFd; N]>,
    number: u32,
    setters: Vec<JoinHandle<io::Result<()>>>,
}

impl Arrays<2> {
    /// Makes a ring and a bell for a lane that has none.
    pub fn add_ring(&self, number: u32) -> Result<Entry<2>, Error> {
        let ring = shared_array(MAPPED_RING_BYTES).doing(ACTION)?;
        let bell = create(MAP_CREATE, &[RINGBUF, 0, 0, rustix::param::page_size() as u32]).doing(ACTION)?;
        self.add(number, [ring, bell])
    }
}

impl<const N: usize> Arrays<N> {
    /// Enters a map in each array, where that has none.
    pub fn add(&self, number: u32, maps: [OwnedFd; N]) -> Result<Entry<N>, Error> {
        let mut entry = Entry { maps, arrays: self.0.clone(), number, setters: Vec::new() };
        // Setting an entry ends with a wait of up to tens of milliseconds, which an empty one does not need. So threads
        // do that, and we only wait for the entries to appear.
        for which in 0..N {
            let (arrays, map) = (self.0.clone(), entry.maps[which].try_clone().doing(ACTION)?);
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
        Ok(entry)
    }
}

impl<const N: usize> Drop for Entry<N> {
    fn drop(&mut self) {
        // After a failure, one may yet be about to enter its map.
        self.setters.drain(..).for_each(|setter| drop(setter.join()));
        self.arrays.iter().for_each(|array| _ = Maps(array.as_fd()).set(self.number, None));
    }
}
