//! What the ingress program knows of each port's sockets. `strangers.h` has the idea.

use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use aya::Ebpf;
use rustix::time::{ClockId, clock_gettime};
use sidelane_ring::shared::{Atomics, Shared};

use crate::bpf::{INERT_HEADER, test_run};
use crate::error::{Doing, Error};
use crate::programs::{LOADING, descriptor, program};

/// `struct watch`.
#[repr(C)]
struct Words {
    until: AtomicU64,
    port: AtomicU64,
    node: AtomicU64,
    surveyed: AtomicU64,
    hits: AtomicU64,
    ports: [Port; 1 << 16],
}

#[repr(C)]
struct Port {
    bucket: AtomicU64,
    last: AtomicU64,
    signature: AtomicU64,
}

// SAFETY: it has only atomics.
unsafe impl Atomics for Words {}

/// Changes when a socket is bound to a port, or leaves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature(u64);

/// A datagram is kept from the kernel only while its port is vouched for.
pub struct Watch {
    words: Shared<Words>,
    survey: OwnedFd,
}

impl Watch {
    pub(super) fn of(object: &mut Ebpf) -> Result<Self, Error> {
        let survey = program(object, "sidelane_survey")?.try_clone_to_owned().doing(LOADING)?;
        let map = descriptor(object.take_map("watches").expect("the programs define the map"))?;
        Ok(Self { words: Shared::map(map.as_fd(), 0, "the ports")?, survey })
    }

    /// Makes sure that this kernel keeps its sockets where the program looks for them.
    pub(super) fn check(&self) -> Result<(), Error> {
        const ACTION: &str = "follow a port's sockets";
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).doing(ACTION)?;
        let port = socket.local_addr().doing(ACTION)?.port();
        let with = self.survey(port);
        drop(socket);
        match (with, self.survey(port)) {
            (Some(with), Some(without)) if with != without => Ok(()),
            _ => Err(Error::System { action: ACTION, errno: None, cause: "closing one changes nothing".into() }),
        }
    }

    /// The port's signature now, if it can be had. Read it before the port's sockets are listed.
    pub fn survey(&self, port: u16) -> Option<Signature> {
        self.words.port.store(port.into(), SeqCst);
        self.words.node.store(0, SeqCst);
        // A walk through sockets that are being closed might not end.
        const RUNS: usize = 1024;
        let run = || test_run(self.survey.as_fd(), &[INERT_HEADER; 4].concat(), 0);
        (0..RUNS).map_while(|_| run().ok()).find(|()| self.words.node.load(SeqCst) == 0)?;
        Some(Signature(self.words.surveyed.load(SeqCst))).filter(|signature| signature.0 != 0)
    }

    /// Says that the port's audiences account for all the sockets that it has while it has this signature, or takes that back.
    pub fn vouch(&self, port: u16, signature: Option<Signature>) {
        self.words.ports[usize::from(port)].signature.store(signature.map_or(0, |signature| signature.0), SeqCst);
    }

    /// Whether no datagram has found the port's sockets changed since it was vouched for.
    pub fn is_vouched_for(&self, port: u16) -> bool {
        self.words.ports[usize::from(port)].signature.load(SeqCst) != 0
    }

    /// How many aimed datagrams have been given their socket.
    pub fn hits(&self) -> u64 {
        self.words.hits.load(SeqCst)
    }

    /// Lets all that is vouched for hold for so much longer.
    pub fn renew(&self, span: Duration) {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        self.words.until.store((now + span).as_nanos() as u64, SeqCst);
    }
}
