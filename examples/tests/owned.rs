//! The examples of `sidelane::direct` and `sidelane::frames`, with the bypass proved by the kernel's counters.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use sidelane::frames::{Filter, Port};
use sidelane_testbed::{Host, Network, Process, market};

const LIMIT: Duration = Duration::from_secs(60);

#[test]
fn the_gateway_orders_on_each_cheap_tick_without_its_kernel() {
    trade(|trader| trader.address(9000));
}

#[test]
fn so_it_does_on_a_multicast_feed() {
    trade(|_| ([239, 18, 0, 1], 9000).into());
}

fn trade(ticks_to: fn(&Host) -> SocketAddr) {
    let Network { client, server } = &Network::new();
    let bypass = market::trade((client, server), ticks_to(server), 400, |words| {
        let mut gateway = server.command(env!("CARGO_BIN_EXE_order-gateway"));
        Process::spawn(gateway.arg(server.interface()).args(words.split(' ')), LIMIT)
    });
    assert!(bypass.frames() >= 600 && bypass.kernel_packets() == 0);
}

#[test]
fn the_bouncer_returns_each_frame_to_its_sender() {
    let Network { client, server } = &Network::new();
    let mut bouncer =
        Process::spawn(server.command(env!("CARGO_BIN_EXE_frame-bouncer")).arg(server.interface()), LIMIT);
    bouncer.await_output("bouncing");
    let mut port = client.run(|| Port::open(client.interface())).unwrap();
    port.capture(Filter::EtherType(0x88b5)).unwrap();
    let (ours, theirs) = (port.address(), [2, 0, 0, 0, 0, 1]);
    let frame = |to: [u8; 6], from: [u8; 6], mark| [&to[..], &from, &[0x88, 0xb5], &[mark; 50]].concat();
    assert!((0..100).all(|mark| port.send(&frame(theirs, ours, mark))));
    let (mut returned, deadline) = (Vec::new(), Instant::now() + LIMIT);
    while returned.len() < 100 && Instant::now() < deadline {
        port.wait(Duration::from_millis(100)).unwrap();
        let mut batch = port.receive().unwrap();
        while let Some(frame) = batch.next_frame() {
            returned.push(frame.to_vec());
        }
    }
    assert_eq!(returned, Vec::from_iter((0..100).map(|mark| frame(ours, theirs, mark))));
}
