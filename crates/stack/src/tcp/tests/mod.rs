//! Connections in virtual time.

mod congestion;
pub(super) mod death;
mod goodput;
mod handover;
mod hostile;
mod interop;
mod link;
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

/// The seeds that `STACK_SEEDS=COUNT` or `STACK_SEEDS=FIRST..END` chooses, each given to `run`.
fn for_each_seed(default: u64, run: fn(u64)) {
    let seeds = std::env::var("STACK_SEEDS").unwrap_or(default.to_string());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let number = |text: &str| text.parse::<u64>().expect("STACK_SEEDS must be COUNT or FIRST..END");
    for seed in number(first)..number(end) {
        let outcome = std::panic::catch_unwind(|| run(seed));
        assert!(outcome.is_ok(), "repeat this with STACK_SEEDS={seed}..{}", seed + 1);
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
