//! The processes that are captured. Each copies its frames only while we renew a lease in its stats file, so a dump that
//! is killed or stopped switches itself off.

use std::collections::HashSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, iter};

use sidelane_flow::Time;
use sidelane_runtime::now;
use sidelane_stats::{Captured, LANES, Mapped, Tap, Taps};

use crate::complaint::say;
use crate::writers::{self, Found, Owner};

const LEASE: Duration = Duration::from_secs(2);
/// How often the leases are renewed, and new processes are sought.
const ROUND: Duration = Duration::from_millis(100);
/// More frames than a tap holds. The bound keeps a busy lane from starving the others.
const BATCH: usize = 1 << 16;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot list the processes: {0}")]
    Search(#[from] io::Error),
    #[error("no process {0} is seen under sidelane in this network namespace")]
    NoProcess(u32),
    #[error("another `sidelane dump` is capturing process {0}; end it, or choose other processes with --pid")]
    Taken(u32),
    #[error("cannot capture process {0}: {1}")]
    NoRoom(u32, rustix::io::Errno),
}

/// Checks that these processes, or all if there are none, can be captured.
pub fn check(pids: &[u32]) -> Result<(), Error> {
    let Found { owners, unseen, .. } = writers::find(pids)?;
    unseen.notes().for_each(say);
    if let Some(pid) = pids.iter().find(|pid| owners.iter().all(|owner| owner.process.pid != **pid)) {
        return Err(Error::NoProcess(*pid));
    }
    // The lease of a dump that lives moves on. That of one that was killed runs out.
    let leases: Vec<_> = owners.iter().map(|owner| (owner, owner.stats.capture_until())).collect();
    let deadline = now() + LEASE;
    while leases.iter().any(|(_, until)| now() < deadline.min(*until)) {
        thread::sleep(ROUND);
        if let Some((owner, _)) = leases.iter().find(|(owner, until)| owner.stats.capture_until() > *until) {
            return Err(Error::Taken(owner.process.pid));
        }
    }
    Ok(())
}

struct Source {
    owner: Owner,
    taps: Vec<Mapped<Tap>>,
}

/// The right to read a source's taps. Dropping it ends the copying.
struct Lease {
    source: Arc<Source>,
    until: Time,
}

impl Lease {
    fn take(owner: Owner) -> Result<Self, Error> {
        let (pid, file) = (owner.process.pid, owner.file.as_fd());
        let taps = Taps::make_room(file).and_then(|()| (0..LANES).map(|lane| Taps::map(file, lane)).collect());
        let taps: Vec<_> = taps.map_err(|errno| Error::NoRoom(pid, errno))?;
        let (old, until) = (owner.stats.capture_until(), now() + LEASE);
        if old > now() {
            return Err(Error::Taken(pid));
        }
        for tap in &taps {
            tap.skip_all();
            tap.take_dropped();
        }
        let is_ours = owner.stats.lease_capture(old, until);
        is_ours.then(|| Self { source: Arc::new(Source { owner, taps }), until }).ok_or(Error::Taken(pid))
    }

    /// Returns whether it still holds.
    fn renew(&mut self) -> bool {
        let (owner, until) = (&self.source.owner, now() + LEASE);
        if now() > self.until {
            say(format_args!("frames of process {} were missed while this dump was held up", owner.process.pid));
        }
        let holds = owner.is_alive() && owner.stats.lease_capture(self.until, until);
        if holds {
            self.until = until;
        }
        holds
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.source.owner.stats.lease_capture(self.until, Time(0));
    }
}

/// Renews the leases and takes new ones. It has a thread, since writing may block for longer than a lease lasts.
struct Keeper {
    pids: Vec<u32>,
    leases: Vec<Lease>,
    /// The stats files that the user has been told are out of reach.
    refused: HashSet<u64>,
    found: Sender<Arc<Source>>,
}

impl Keeper {
    fn search(&mut self) -> io::Result<()> {
        // A process that is captured already may have opened another stack or port.
        for owner in writers::find(&self.pids)?.owners {
            let inode = owner.inode;
            if self.leases.iter().any(|lease| lease.source.owner.inode == inode) {
                continue;
            }
            match Lease::take(owner) {
                Ok(lease) => {
                    let _ = self.found.send(Arc::clone(&lease.source));
                    self.leases.push(lease);
                }
                Err(error) if self.refused.insert(inode) => say(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn run(mut self, stop: &Receiver<()>) {
        let mut next_search = Instant::now();
        while stop.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout) {
            self.leases.retain_mut(Lease::renew);
            let start = Instant::now();
            if start >= next_search {
                self.search().unwrap_or_else(|error| say(Error::Search(error)));
                // Among processes with many descriptors, searching would otherwise take a whole core.
                next_search = start + start.elapsed() * 5;
            }
        }
    }
}

/// Every tap that is being filled for us.
pub struct Sources {
    open: Vec<Arc<Source>>,
    found: Receiver<Arc<Source>>,
    keeper: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Sources {
    /// On return, the processes that run already are copying their frames.
    pub fn start(pids: Vec<u32>) -> Result<Self, Error> {
        let ((tell, found), (stop, stopped)) = (mpsc::channel(), mpsc::channel());
        let mut keeper = Keeper { pids, leases: Vec::new(), refused: HashSet::new(), found: tell };
        keeper.search()?;
        Ok(Self { open: Vec::new(), found, keeper: Some((stop, thread::spawn(move || keeper.run(&stopped)))) })
    }

    /// Shows `each` the frames that wait. Returns how many did not fit in the taps.
    pub fn drain(&mut self, mut each: impl FnMut(Captured, &[u8])) -> u64 {
        self.open.extend(self.found.try_iter());
        let (mut frame, mut dropped) = (Vec::new(), 0u64);
        self.open.retain(|source| {
            // Asked first, so that the last frames of a process that has ended are still read.
            let is_leased = Arc::strong_count(source) > 1;
            for tap in &source.taps {
                iter::from_fn(|| tap.pop(&mut frame).map(|about| each(about, &frame))).take(BATCH).for_each(drop);
                dropped = dropped.saturating_add(tap.take_dropped());
            }
            is_leased
        });
        dropped
    }
}

impl Drop for Sources {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.keeper.take() {
            drop(stop);
            let _ = keeper.join();
        }
    }
}
