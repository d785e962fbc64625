//! A socket filter that keeps a UDP socket's arrivals back, and lets them in again without one overtaking another.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use aya::{EbpfLoader, include_bytes_aligned};
use rustix::time::{ClockId, clock_gettime};
use sidelane_ring::shared::{Atomics, Shared};

use crate::error::{Doing, Error};
use crate::programs::{descriptor, load_all, program};

const OPEN: u64 = 1 << 63;

/// `struct gate` of `hold.c`.
#[repr(C)]
struct Gate {
    state: AtomicU64,
    until: AtomicU64,
}

// SAFETY: it has only atomics.
unsafe impl Atomics for Gate {}

/// The filter, for one socket at a time.
pub struct Hold {
    program: OwnedFd,
    gate: Shared<Gate>,
    records: RingBuf<MapData>,
    taken: u64,
}

/// What has arrived.
pub struct Held {
    /// The index of the interface that it came by.
    pub interface: u32,
    /// If the kernel has merged several datagrams into it, the payload of each. Otherwise zero.
    pub segment_size: usize,
    /// Its IP header, without options or extensions.
    pub ip: [u8; 40],
    /// Its UDP header and its payload.
    pub datagram: Vec<u8>,
}

impl Hold {
    /// Loads it.
    pub fn load() -> Result<Self, Error> {
        const ACTION: &str = "load the filter that holds datagrams";
        let bytes = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/hold.o"));
        let mut object = EbpfLoader::new().btf(None).load(bytes).doing(ACTION)?;
        load_all(&mut object)?;
        let program = program(&object, "sidelane_hold")?.try_clone_to_owned().doing(ACTION)?;
        let mut take = |name| object.take_map(name).expect("the program defines the map");
        let gate = Shared::map(descriptor(take("gates"))?.as_fd(), 0, "the gate")?;
        Ok(Self { program, gate, records: take("held").try_into().doing(ACTION)?, taken: 0 })
    }

    /// Shuts the gate for at most `limit`, and returns the program to attach.
    pub fn shut(&mut self, limit: Duration) -> BorrowedFd<'_> {
        while self.records.next().is_some() {}
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        self.gate.until.store((now + limit).as_nanos() as u64, SeqCst);
        self.gate.state.store(0, SeqCst);
        self.taken = 0;
        self.program.as_fd()
    }

    /// The oldest arrival that has not been taken.
    pub fn take(&mut self) -> Option<Held> {
        let record = self.records.next()?;
        self.taken += 1;
        let (words, rest) = record.split_first_chunk::<12>()?;
        let [len, interface, segment_size] = [0, 1, 2].map(|at| u32::from_ne_bytes(words.as_chunks().0[at]));
        let (ip, datagram) = rest.split_first_chunk()?;
        Some(Held {
            interface,
            segment_size: segment_size as usize,
            ip: *ip,
            datagram: datagram.get(..len as usize)?.into(),
        })
    }

    /// How many arrivals have been taken since it was shut. The kernel counts them among the socket's drops.
    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// Opens the gate if every arrival has been taken. Returns whether it did.
    pub fn try_to_open(&self) -> bool {
        self.gate.state.compare_exchange(self.taken, OPEN, SeqCst, SeqCst).is_ok()
    }
}
