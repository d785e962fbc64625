//! What the agent knows of each frozen connection of a lane, in a file that no client has and that outlives the agent.
//!
//! A connection's entry lies at the number of its record. Those are given out from zero, so the first that was never
//! written is the end.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;
use sidelane_checkpoint::{RECORDS, Ticket};
use sidelane_control::Stranded;

/// The room for an entry, which is written in one call and within one page.
const SLOT: usize = 512;

pub(crate) struct Journal {
    file: File,
    slots: u32,
}

impl Journal {
    /// One of at most `len` bytes.
    pub fn create(len: u64) -> rustix::io::Result<Self> {
        let slots = (len / SLOT as u64).min(RECORDS.into()) as u32;
        let file = sidelane_xdp::sealed_file("sidelane-journal", slots as usize * SLOT, MemfdFlags::empty())?.into();
        Ok(Self { file, slots })
    }

    pub fn inherit(file: OwnedFd) -> Self {
        Self { file: file.into(), slots: RECORDS }
    }

    /// If this fails, the connection cannot outlive both its program and the agent.
    pub fn write(&self, ticket: Ticket, connection: Option<&Stranded>) {
        let mut slot = [0; SLOT];
        if ticket.record < self.slots
            && let Ok(entry) = postcard::to_slice(&Some((ticket, connection)), &mut slot)
        {
            let _ = self.file.write_all_at(entry, u64::from(ticket.record) * SLOT as u64);
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (Ticket, Stranded)> {
        let read = |record| {
            let mut slot = [0; SLOT];
            self.file.read_exact_at(&mut slot, u64::from(record) * SLOT as u64).ok()?;
            postcard::from_bytes::<Option<(Ticket, Option<Stranded>)>>(&slot).ok()?
        };
        (0..self.slots).map_while(read).filter_map(|(ticket, connection)| Some((ticket, connection?)))
    }
}

impl AsFd for Journal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
