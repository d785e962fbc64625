//! Promoting an established connection and handing it back, through a real agent.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use criterion::Criterion;
use sidelane::{Config, Profile};
use sidelane_flow::{Protocol, Reason};
use sidelane_runtime::process::epoch;
use sidelane_runtime::{Socket, Status, calls};
use sidelane_testbed::eventually;

pub fn bench(criterion: &mut Criterion, peer: SocketAddr) {
    // This profile does not promote a silent connection of its own accord.
    Config::new().profile(Profile::Auto).start().expect("starting sidelane");
    let born = epoch();
    let stream = TcpStream::connect(peer).expect("connecting");
    let socket = Socket::new(stream.as_raw_fd(), Protocol::Tcp, peer.is_ipv6(), born);
    // The first promotion also attaches and opens a lane.
    assert!(eventually(Duration::from_secs(10), || calls::promote(&socket).is_ok()), "{:?}", calls::promote(&socket));
    calls::hand_back(&socket, Reason::UnusualCall);

    let cycle = || {
        let start = Instant::now();
        calls::promote(&socket).expect("promoting");
        let promoted = Instant::now();
        calls::hand_back(&socket, Reason::UnusualCall);
        let steps = [promoted - start, promoted.elapsed()];
        assert!(matches!(calls::status(&socket), Status::InKernel(_)));
        steps
    };
    for (step, name) in ["switch/promote", "switch/hand back"].into_iter().enumerate() {
        criterion.bench_function(name, |bencher| bencher.iter_custom(|count| (0..count).map(|_| cycle()[step]).sum()));
    }
    calls::closing(&socket, stream.as_raw_fd());
}
