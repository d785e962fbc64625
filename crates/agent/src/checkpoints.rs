//! The files in which clients keep their connections' checkpoints, and what the agent makes of one that is left to it.
//!
//! A client can write anything there. So the agent never maps or writes a file, and looks only at the record that it
//! gave to a connection of that client. The flow, the socket and all that the handshake settled are its own copies.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::MemfdFlags;
use rustix::process::{Resource, getrlimit};
use sidelane_checkpoint::{FILE_LEN, File, RECORDS, Saved, Ticket, is_disowned};
use sidelane_control::Stranded;
use sidelane_flow::{Options, Snapshot};
use sidelane_linux::repair::SavedSocket;

use crate::journal::Journal;

/// One lane's file. It outlives the lane while a connection is frozen.
pub(crate) struct Checkpoints {
    file: fs::File,
    journal: Journal,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    /// The records below `fresh` that are not in use. The latest is given out first, so that few pages are.
    free: Vec<u32>,
    fresh: u32,
    serial: u64,
    /// The bytes that have been read from queues.
    restored: u64,
}

impl Checkpoints {
    pub fn create() -> rustix::io::Result<Arc<Self>> {
        // Going beyond the limit raises a fatal signal.
        let len = getrlimit(Resource::Fsize).current.map_or(FILE_LEN, |limit| FILE_LEN.min(limit >> 21 << 21));
        let file = sidelane_xdp::sealed_file("sidelane-checkpoints", len as usize, MemfdFlags::empty())?.into();
        Ok(Arc::new(Self { file, journal: Journal::create(len)?, tally: Mutex::default() }))
    }

    /// The file and its journal, for the standby.
    pub fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.file.as_fd(), self.journal.as_fd()]
    }

    /// Takes what [`Checkpoints::fds`] gave.
    pub fn inherit([file, journal]: [OwnedFd; 2]) -> Self {
        Self { file: file.into(), journal: Journal::inherit(journal), tally: Mutex::default() }
    }

    /// The connections that neither the client nor the agent has given back to the kernel.
    pub fn survivors(&self) -> impl Iterator<Item = (Stranded, Saved)> {
        let read = |(ticket, stranded)| Some((stranded, Saved::read(self, ticket).filter(|saved| !saved.is_lost())?));
        self.journal.entries().filter_map(read)
    }

    /// Brings what a connection was frozen with up to date, if it can go on.
    pub fn restore(&self, saved: &Saved, frozen: &Snapshot, options: Options) -> Option<(Snapshot, Options)> {
        self.accounts_for(saved.queued()).then(|| saved.restore(self, frozen, options))?
    }

    /// Sets a record aside, unless all are in use.
    pub fn reserve(self: &Arc<Self>) -> Option<Reservation> {
        let mut tally = self.tally();
        let record = tally.free.pop().or((tally.fresh < RECORDS).then_some(tally.fresh))?;
        (tally.fresh, tally.serial) = (tally.fresh.max(record + 1), tally.serial + 1);
        Some(Reservation { checkpoints: self.clone(), ticket: Ticket { record, serial: tally.serial } })
    }

    fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the file can hold `len` bytes beside those that have been read. Holes and overlaps cost a client nothing,
    /// and would have the agent copy terabytes.
    fn accounts_for(&self, len: u64) -> bool {
        let mut tally = self.tally();
        let is_covered = len == 0 || self.file.metadata().is_ok_and(|file| tally.restored + len <= file.blocks() * 512);
        tally.restored += if is_covered { len } else { 0 };
        is_covered
    }
}

impl AsFd for Checkpoints {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl File for Checkpoints {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Option<()> {
        self.file.read_exact_at(bytes, offset).ok()
    }
}

/// A record that is in use.
pub(crate) struct Reservation {
    checkpoints: Arc<Checkpoints>,
    pub ticket: Ticket,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.checkpoints.tally().free.push(self.ticket.record);
    }
}

/// All that the agent knows of a frozen connection's state.
pub(crate) struct State {
    record: Reservation,
    /// As it was frozen, which holds until the client begins its checkpoint.
    frozen: Snapshot,
    options: Options,
    /// Whether the checkpoint has been seen, and `frozen` has lost its bytes.
    is_outdated: bool,
}

impl State {
    pub fn new(record: Reservation, frozen: Snapshot, options: Options) -> Self {
        Self { record, frozen, options, is_outdated: false }
    }

    /// Writes down what the standby needs beside the checkpoint.
    pub fn bequeath(&self, interface: u32, socket: SavedSocket) {
        let snapshot = self.without_bytes();
        let stranded = Stranded { interface, socket, snapshot, options: self.options };
        self.record.checkpoints.journal.write(self.record.ticket, Some(&stranded));
    }

    /// Tells the standby that the connection is no longer frozen.
    pub fn revoke(&self) {
        self.record.checkpoints.journal.write(self.record.ticket, None);
    }

    /// Whether its client has hung up and lives on.
    pub fn is_disowned(&self) -> bool {
        is_disowned(&*self.record.checkpoints)
    }

    /// Frees the bytes that it was frozen with, once the checkpoint has them.
    pub fn shed(&mut self) {
        let Snapshot { unacknowledged, unsent, unread, .. } = &self.frozen;
        if [unacknowledged, unsent, unread].iter().any(|bytes| bytes.capacity() > 0) && self.saved().is_some() {
            self.frozen = self.without_bytes();
            self.is_outdated = true;
        }
    }

    /// What to thaw, if the connection can go on. Its client must have stopped writing.
    pub fn restore(&self) -> Option<(Snapshot, Options)> {
        match self.saved() {
            Some(saved) => self.record.checkpoints.restore(&saved, &self.frozen, self.options),
            None if !self.is_outdated => Some((self.frozen.clone(), self.options)),
            None => None,
        }
    }

    /// The least and the greatest sequence number that the peer may expect next.
    pub fn expected(&self) -> [u32; 2] {
        self.saved().map_or(self.frozen.expected(), |saved| saved.expected())
    }

    fn without_bytes(&self) -> Snapshot {
        Snapshot { unacknowledged: Vec::new(), unsent: Vec::new(), unread: Vec::new(), ..self.frozen }
    }

    fn saved(&self) -> Option<Saved> {
        Saved::read(&*self.record.checkpoints, self.record.ticket)
    }
}
