//! The proof that a flow is in a lane or in the kernel, from the kernel's own counters.
//!
//! Each check prints a line `kernel saw [...]`. Under sidelane every list must be empty, and on the kernel none may be.
//! A check that the kernel keeps a flow has the same outcome on both sides, so it is an assertion.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use sidelane_testbed::Counters;

use crate::peer::Peer;
use crate::scene::scene;
use crate::sys::Fd;
use crate::transcript::note;

/// Freezing and thawing both disconnect the socket, so `TcpEstabResets` betrays even a hand-back that is soon undone.
const WATCHED: [&str; 7] = [
    "TcpInSegs",
    "TcpOutSegs",
    "TcpEstabResets",
    "UdpInDatagrams",
    "UdpOutDatagrams",
    "Udp6InDatagrams",
    "Udp6OutDatagrams",
];
const ROUNDS: u32 = 8;
const REPEATS: u32 = 20;
/// After many hand-backs one end of a pipe pauses for a second at a time, and the other then asks only every two.
const PATIENCE: Duration = Duration::from_secs(8);

static LAST: Mutex<[u64; WATCHED.len()]> = Mutex::new([0; WATCHED.len()]);

/// The counters that have moved since the last call.
fn moved() -> Vec<(&'static str, u64)> {
    let counters = Counters::read(&scene().interface).expect("reading the kernel's counters");
    let now = WATCHED.map(|name| counters.get(name));
    let before = std::mem::replace(&mut *LAST.lock().unwrap(), now);
    (0..WATCHED.len()).map(|at| (WATCHED[at], now[at] - before[at])).filter(|(_, by)| *by > 0).collect()
}

/// Repeats `burst` until it gets past the kernel, and starts to watch from there.
#[track_caller]
pub fn promoted_by(mut burst: impl FnMut()) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        moved();
        burst();
        let seen = moved();
        if seen.is_empty() || !scene().accelerated || Instant::now() > deadline {
            return note(format_args!("awaiting promotion, the kernel saw {seen:?}"));
        }
        thread::sleep(Duration::from_millis(2));
    }
}

/// Checks that the flow is in a lane, or soon will be. Nothing may be queued on it.
#[track_caller]
pub fn promoted(socket: Fd, peer: &Peer) {
    promoted_by(|| ping_pong(socket, peer));
}

/// Waits, without any traffic, for a connection to be frozen since the last check, and starts to watch from there.
pub fn await_freeze() {
    /// Where nothing is frozen, all of it passes.
    const PATIENCE: Duration = Duration::from_secs(3);
    let (deadline, is_freeze) = (Instant::now() + PATIENCE, |(name, _): &(&str, u64)| *name == "TcpEstabResets");
    while !moved().iter().any(is_freeze) && scene().accelerated && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(2));
    }
}

/// Checks that the kernel has had no part in any flow since the last check.
#[track_caller]
pub fn stayed() {
    note(format_args!("since the last check, the kernel saw {:?}", moved()));
}

/// Checks that the flow still works, and has not left its lane. Nothing may be queued on it.
#[track_caller]
pub fn in_lane(socket: Fd, peer: &Peer) {
    ping_pong(socket, peer);
    stayed();
}

/// As [`in_lane`], for a flow beside others with which the kernel has had to deal since the last check.
#[track_caller]
pub fn undisturbed(socket: Fd, peer: &Peer) {
    moved();
    in_lane(socket, peer);
}

/// Checks that the kernel receives `packets` at each repeat of `burst`, for longer than a promotion takes.
#[track_caller]
pub fn in_kernel_by(packets: u32, mut burst: impl FnMut()) {
    for repeat in 0..REPEATS {
        moved();
        burst();
        let seen = moved();
        let received: u64 = seen.iter().filter(|(name, _)| name.contains("In")).map(|(_, by)| by).sum();
        assert!(received >= packets.into(), "the flow left the kernel at repeat {repeat}, which saw only {seen:?}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Checks that the flow still works, and that the kernel keeps it. Nothing may be queued on it.
#[track_caller]
pub fn in_kernel(socket: Fd, peer: &Peer) {
    in_kernel_by(ROUNDS, || ping_pong(socket, peer));
}

/// A few exchanges that must be byte-exact.
pub fn ping_pong(socket: Fd, peer: &Peer) {
    for round in 0..ROUNDS {
        let message = round.to_be_bytes();
        peer.send(&message);
        let received = socket.recv(64, 0).or_else(|_| {
            // The socket may be non-blocking, or have a short timeout.
            socket.await_ready(libc::POLLIN);
            socket.recv(64, 0)
        });
        assert_eq!(received.unwrap().0, message);
        let sent = match peer.is_addressed() {
            true => socket.send_to(&message, 0, peer.address()),
            false => socket.send(&message, 0),
        };
        assert_eq!(sent, Ok(message.len()));
        assert_eq!(peer.recv(message.len()).unwrap().0, message);
    }
}
