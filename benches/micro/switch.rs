//! Promoting an established connection and handing it back, through a real agent.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use criterion::Criterion;
use sidelane::{Config, Profile};
use sidelane_flow::{Protocol, Reason};
use sidelane_runtime::process::Epoch;
use sidelane_runtime::{Socket, Status};
use sidelane_testbed::eventually;

pub fn bench(criterion: &mut Criterion, peer: SocketAddr) {
    // This profile does not promote a silent connection of its own accord.
    Config::new().profile(Profile::Auto).start().expect("starting sidelane");
    let born = Epoch::current();
    let stream = TcpStream::connect(peer).expect("connecting");
    let socket = Socket::new(stream.as_raw_fd(), Protocol::Tcp, peer.is_ipv6(), born);
    // The first promotion also attaches and opens a lane.
    assert!(eventually(Duration::from_secs(10), || socket.promote().is_ok()), "{:?}", socket.promote());
    socket.hand_back(Reason::UnusualCall);

    let cycle = || {
        let start = Instant::now();
        socket.promote().expect("promoting");
        let promoted = Instant::now();
        socket.hand_back(Reason::UnusualCall);
        let steps = [promoted - start, promoted.elapsed()];
        assert!(matches!(socket.status(), Status::InKernel(_)));
        steps
    };
    for (step, name) in ["switch/promote", "switch/hand back"].into_iter().enumerate() {
        criterion.bench_function(name, |bencher| bencher.iter_custom(|count| (0..count).map(|_| cycle()[step]).sum()));
    }
    socket.closing(stream.as_raw_fd());
}
