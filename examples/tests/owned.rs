//! The examples of `sidelane::direct` and `sidelane::frames`, with the bypass proved by the kernel's counters.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use sidelane::frames::{Filter, Port};
use sidelane_testbed::{Bypass, Host, Network, Process};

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
    let Network { client: market, server: trader } = &Network::new();
    let exchange = market.run(|| TcpListener::bind(market.address(7000)).unwrap());
    let feed = market.run(|| UdpSocket::bind(market.address(0)).unwrap());
    let bypass = Bypass::start(trader, market);
    let words = format!("{} {} {} 100", trader.interface(), ticks_to(trader), market.address(7000));
    let mut gateway = Process::spawn(trader.command(env!("CARGO_BIN_EXE_order-gateway")).args(words.split(' ')), LIMIT);
    gateway.await_output("trading");
    let mut session = exchange.accept().unwrap().0;
    session.set_read_timeout(Some(LIMIT)).unwrap();
    for sequence in 0..400u32 {
        let price = 99 + sequence % 4;
        let tick = [sequence.to_be_bytes(), price.to_be_bytes()].concat();
        feed.send_to(&tick, ticks_to(trader)).unwrap();
        if price <= 100 {
            let mut order = [0; 13];
            session.read_exact(&mut order).unwrap();
            assert_eq!(order[..], [&b"B"[..], &tick, &[0, 0, 0, 10]].concat());
            session.write_all(b"A").unwrap();
        }
    }
    session.shutdown(Shutdown::Write).unwrap();
    assert_eq!(session.read(&mut [0]).unwrap(), 0, "warming sends nothing, and the gateway closes in order");
    assert!(gateway.wait().success().stdout.ends_with("200 orders sent, 200 acknowledged\n"));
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
