//! The file in which a lane's connections keep their checkpoints, as the client maps it.

use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use rustix::process::{Pid, getpid};
use sidelane_checkpoint::{Pages, Store};

use crate::error::Error;
use crate::shared::Mapping;

/// Maps the file of checkpoints that came with a lane. The store keeps the descriptor, to map more as it grows.
pub fn open_store(file: impl AsFd + Send + Sync + 'static) -> Result<Store, Error> {
    let len = rustix::fs::fstat(&file).map_or(0, |stat| stat.st_size as u64);
    Store::new(Mapped { file, len, mappings: Mutex::default(), owner: getpid() })
        .ok_or(Error::Map("the checkpoints", Errno::NOMEM))
}

struct Mapped<F> {
    file: F,
    len: u64,
    mappings: Mutex<Vec<Mapping>>,
    owner: Pid,
}

// SAFETY: the mappings are whole pages, kept until the drop. The agent has sealed the file's length and only reads it.
unsafe impl<F: AsFd + Send + Sync> Pages for Mapped<F> {
    fn map(&self, offset: u64, len: usize) -> Option<NonNull<u8>> {
        // Touching a mapping beyond the end of its file would raise SIGBUS.
        if offset + len as u64 > self.len {
            return None;
        }
        let mapping = Mapping::sparse(self.file.as_fd(), offset, len).ok()?;
        let start = mapping.bytes(0, len)?.cast::<u8>();
        // Either would fill the holes. A kernel that refuses the advice has no such feature.
        for advice in [Advice::LinuxDontDump, Advice::LinuxNoHugepage] {
            // SAFETY: the range is the mapping just made, and this advice leaves its contents alone.
            let _ = unsafe { madvise(start.as_ptr().cast(), len, advice) };
        }
        self.mappings.lock().unwrap_or_else(PoisonError::into_inner).push(mapping);
        Some(start)
    }

    unsafe fn discard(&self, pages: NonNull<[u8]>) {
        // SAFETY: the caller has no use for their contents. If the program has locked them, they stay.
        let _ = unsafe { madvise(pages.as_ptr().cast(), pages.len(), Advice::LinuxRemove) };
    }

    fn is_inherited(&self) -> bool {
        getpid() != self.owner
    }
}
