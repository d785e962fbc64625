//! Connections in virtual time.

mod handover;
mod hostile;
mod loss;
mod opening;
mod receiving;
mod rig;
mod sending;
mod simulation;

use std::net::SocketAddr;

use sidelane_flow::{Flow, Path, Protocol};

use crate::{Body, Checksums, MAX_FRAME, Segment, Wire, parse};

const PATH: Path = Path { interface: 2, source: [2, 0, 0, 0, 0, 1], next_hop: [2, 0, 0, 0, 0, 2], mtu: 1500 };

fn flow(ipv6: bool) -> Flow {
    let ends = if ipv6 { ["[fd00:18::1]:4000", "[fd00:18::2]:80"] } else { ["198.18.0.1:4000", "198.18.0.2:80"] };
    let [local, remote] = ends.map(|end| end.parse::<SocketAddr>().unwrap());
    Flow::new(Protocol::Tcp, local, remote)
}

/// A wire that keeps its frames and has room for a given number more.
struct Frames {
    sent: Vec<Vec<u8>>,
    room: usize,
}

impl Frames {
    fn new() -> Self {
        Self { sent: Vec::new(), room: usize::MAX }
    }
}

impl Wire for Frames {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        assert!(len <= MAX_FRAME);
        let Some(room) = self.room.checked_sub(1) else { return false };
        self.room = room;
        // Real frames are reused, so no byte may be left as it was found.
        let mut frame = vec![0xa5; len];
        fill(&mut frame);
        self.sent.push(frame);
        true
    }
}

fn segment(frame: &[u8]) -> Segment<'_> {
    match parse(frame, Checksums::Finished).unwrap().body {
        Body::Tcp(segment) => segment,
        body => panic!("not TCP: {body:?}"),
    }
}

fn pick<T: Copy>(random: &mut fastrand::Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// `len` bytes that do not repeat.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
