//! A socket filter that keeps a UDP socket's arrivals back, and lets them in again without one overtaking another.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use aya::{EbpfLoader, include_bytes_aligned};
use rustix::time::{ClockId, clock_gettime};
use sidelane_flow::Stamp;
use sidelane_ring::shared::{Atomics, Shared};

use crate::error::{Doing, Error};
use crate::link::{Hook, Link};
use crate::programs::{descriptor, load_all, program};

const OPEN: u64 = 1 << 63;

/// `struct gate` of `hold.c`.
#[repr(C)]
struct Gate {
    state: AtomicU64,
    until: AtomicU64,
    time: AtomicU64,
}

// SAFETY: it has only atomics.
unsafe impl Atomics for Gate {}

/// The filter, for one socket at a time.
pub struct Hold {
    program: OwnedFd,
    backdater: OwnedFd,
    /// Its attachment, from the first time that it is needed.
    backdating: Option<Link>,
    gate: Shared<Gate>,
    records: RingBuf<MapData>,
    taken: u64,
}

/// What has arrived.
pub struct Held {
    /// When it did.
    pub time: Option<Stamp>,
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
        load_all(&mut object, None)?;
        let copy = |name| program(&object, name)?.try_clone_to_owned().doing(ACTION);
        let (program, backdater) = (copy("sidelane_hold")?, copy("sidelane_backdate")?);
        let mut take = |name| object.take_map(name).expect("the program defines the map");
        let gate = Shared::map(descriptor(take("gates"))?.as_fd(), 0, "the gate")?;
        let records = take("held").try_into().doing(ACTION)?;
        Ok(Self { program, backdater, backdating: None, gate, records, taken: 0 })
    }

    /// Shuts the gate for at most `limit`, and returns the program to attach.
    pub fn shut(&mut self, limit: Duration) -> BorrowedFd<'_> {
        while self.records.next().is_some() {}
        self.gate.until.store((now(ClockId::Monotonic) + limit).as_nanos() as u64, SeqCst);
        self.gate.state.store(0, SeqCst);
        self.taken = 0;
        self.program.as_fd()
    }

    /// Does `work`, which gives this host a datagram by the `loopback` interface, so that its reader is told this `time`.
    pub fn backdated(&mut self, loopback: u32, time: Option<Stamp>, work: impl FnOnce()) {
        if time.is_some() && self.backdating.is_none() {
            // The datagram matters more than its time.
            self.backdating = Link::create(self.backdater.as_fd(), loopback, Hook::Ingress).map(Link).ok();
        }
        self.gate.time.store(time.map_or(0, |time| time.since_epoch().as_nanos() as u64), SeqCst);
        work();
        self.gate.time.store(0, SeqCst);
    }

    /// The oldest arrival that has not been taken.
    pub fn take(&mut self) -> Option<Held> {
        let record = self.records.next()?;
        self.taken += 1;
        let (time, rest) = record.split_first_chunk()?;
        let age = now(ClockId::Monotonic).saturating_sub(Duration::from_nanos(u64::from_ne_bytes(*time)));
        let (words, rest) = rest.split_first_chunk::<12>()?;
        let [len, interface, segment_size] = [0, 1, 2].map(|at| u32::from_ne_bytes(words.as_chunks().0[at]));
        let (ip, datagram) = rest.split_first_chunk()?;
        Some(Held {
            time: Stamp::new(0, now(ClockId::Realtime).saturating_sub(age).as_nanos() as i64),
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

fn now(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}
