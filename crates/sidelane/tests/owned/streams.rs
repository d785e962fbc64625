//! Connections that the kernel never sees.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use sidelane::direct::{Backlog, Event, Prepared, Stack, Stream};
use sidelane_testbed::{Bypass, Host, Network, eventually};

use crate::rig::*;

fn dial(host: &Host, to: SocketAddr, limit: Duration) -> std::io::Result<TcpStream> {
    host.run(|| TcpStream::connect_timeout(&to, limit)).map(patient)
}

fn connected(stack: &mut Stack, Network { client, server }: &Network) -> (Stream, TcpStream) {
    let listener = client.run(|| TcpListener::bind(client.address(0)).unwrap());
    let stream = server.run(|| stack.connect(listener.local_addr().unwrap())).unwrap();
    until(stack, |_, event| matches!(event, Event::Connected(_)).then_some(()));
    (stream, beside(stack, || patient(listener.accept().unwrap().0), |_, event| panic!("{event:?}")))
}

fn idle(stack: &mut Stack, span: Duration) {
    beside(stack, || std::thread::sleep(span), |_, event| panic!("{event:?}"));
}

#[test]
fn a_listener_negotiates_every_option_and_echoes_past_the_firewall() {
    let Network { client, server } = &Network::new();
    server.nft("add table inet t; add chain inet t in { type filter hook input priority 0; }; add rule inet t in tcp dport 80 drop");
    let (mut stack, bypass) = (stack(server), Bypass::start(server, client));
    for family in FAMILIES {
        let local = stack.listen((family(server), 80).into(), Backlog::default()).unwrap().local_addr();
        assert_eq!(server.run(|| TcpListener::bind(local)).unwrap_err().kind(), ErrorKind::AddrInUse);
        let peer = || {
            let stream = dial(client, local, PATIENCE).unwrap();
            let info = client.tool("ss", "-toi state established");
            let mss = if local.is_ipv4() { " mss:1448 " } else { " mss:1428 " };
            assert!(
                [" ts ", " sack ", "wscale:7,", mss].iter().all(|option| info.replace('\t', " ").contains(option)),
                "{info}"
            );
            assert_echoes(stream, 3_000_000);
        };
        let mut echo = Echo::default();
        beside(&mut stack, peer, |sockets, event| echo.handle(sockets, event));
    }
    assert!(bypass.frames() > 600 && bypass.kernel_packets() == 0);
    assert_eq!(["TcpInCsumErrors", "TcpEstabResets"].map(|name| client.counters().get(name)), [0, 0]);
}

#[test]
fn a_connection_is_made_to_a_peer_with_or_without_options() {
    let Network { client, server } = &Network::new();
    let (mut stack, bypass) = (stack(server), Bypass::start(server, client));
    for (family, enabled) in FAMILIES.into_iter().flat_map(|family| [(family, "1"), (family, "0")]) {
        for option in ["timestamps", "sack", "window_scaling"] {
            client.sysctl(&format!("net.ipv4.tcp_{option}"), enabled);
        }
        let listener = client.run(|| TcpListener::bind((family(client), 0)).unwrap());
        server.run(|| stack.connect(listener.local_addr().unwrap())).unwrap();
        until(&mut stack, |_, event| matches!(event, Event::Connected(_)).then_some(()));
        let mut echo = Echo::default();
        let peer = || assert_echoes(listener.accept().unwrap().0, 1_000_000);
        beside(&mut stack, peer, |sockets, event| echo.handle(sockets, event));
    }
    assert!(bypass.frames() > 1200 && bypass.kernel_packets() == 0);
}

#[test]
fn a_lost_syn_and_a_lost_fin_are_sent_again_and_time_wait_answers() {
    let network = &Network::new();
    let Network { client, server } = network;
    client.nft("add table inet t; add chain inet t in { type filter hook input priority 0; }");
    for flag in ["syn", "fin"] {
        client.nft(&format!("add rule inet t in tcp flags & {flag} != 0 numgen inc mod 1000 0 counter drop"));
    }
    let mut stack = stack(server);
    let (stream, mut peer) = connected(&mut stack, network);
    stack.send(stream, b"last").unwrap();
    stack.close(stream);
    let read = beside(&mut stack, || std::io::read_to_string(&mut peer), |_, event| panic!("{event:?}"));
    assert_eq!(read.unwrap(), "last");
    assert_eq!(client.nft("list ruleset").matches("packets 1 ").count(), 2);

    // The ACK of the peer's FIN is lost too, so only TIME-WAIT can end its LAST-ACK without a reset.
    idle(&mut stack, Duration::from_millis(100));
    client.nft("add rule inet t in meta l4proto tcp numgen inc mod 1000 0 drop");
    drop(peer);
    let is_closed = || eventually(PATIENCE, || client.tool("ss", "-Ht state last-ack").is_empty());
    assert!(beside(&mut stack, is_closed, |_, event| panic!("{event:?}")));
    assert!(client.counters().get("TcpRetransSegs") > 0);
    assert_eq!(server.counters().get("TcpOutRsts"), 0);
}

#[test]
fn refusals_and_resets_are_reported_both_ways() {
    let network = &Network::new();
    let Network { client, server } = network;
    let mut stack = stack(server);
    let failure = |stack: &mut Stack| {
        until(stack, |_, event| if let Event::Failed { error, .. } = event { Some(error.kind()) } else { None })
    };
    server.run(|| stack.connect(client.address(9))).unwrap();
    assert_eq!(failure(&mut stack), ErrorKind::ConnectionRefused);
    server.run(|| stack.connect("198.18.0.99:9".parse().unwrap())).unwrap();
    assert_eq!(failure(&mut stack), ErrorKind::HostUnreachable);
    assert!(server.run(|| stack.connect(server.address(9))).unwrap_err().to_string().contains("on this host"));

    let (stream, peer) = connected(&mut stack, network);
    stack.send(stream, b"unread").unwrap();
    peer.peek(&mut [0]).unwrap();
    drop(peer);
    assert_eq!(failure(&mut stack), ErrorKind::ConnectionReset);
    assert_eq!(stack.send(stream, b"x").unwrap_err().kind(), ErrorKind::NotConnected);

    let (stream, mut peer) = connected(&mut stack, network);
    let local = stack.local_addr(stream).unwrap();
    let stranger = beside(&mut stack, || dial(client, local, PATIENCE), |_, event| panic!("{event:?}"));
    assert_eq!(stranger.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    stack.abort(stream);
    assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    server.run(|| TcpListener::bind(local)).expect("the port is the kernel's again");
}

#[test]
fn a_full_backlog_makes_peers_wait_and_keeps_early_data() {
    let Network { client, server } = &Network::new();
    let mut stack = stack(server);
    let listener = stack.listen(server.address(0), Backlog { established: 2, half_open: 8 }).unwrap();
    let attempt = |stack: &mut Stack, limit| {
        let peer = beside(
            stack,
            || dial(client, listener.local_addr(), limit),
            |_, event| assert!(matches!(event, Event::Acceptable(_))),
        );
        peer.inspect(|mut peer| peer.write_all(b"early").unwrap())
    };
    let _held = [(); 2].map(|()| attempt(&mut stack, PATIENCE).unwrap());
    assert_eq!(attempt(&mut stack, Duration::from_millis(300)).unwrap_err().kind(), ErrorKind::TimedOut);
    stack.accept(listener).unwrap();
    until(&mut stack, |_, event| matches!(event, Event::Data { bytes: b"early", .. }).then_some(()));
    attempt(&mut stack, PATIENCE).unwrap();
}

#[test]
fn only_the_newest_half_open_connections_are_kept() {
    let Network { client, server } = &Network::new();
    client.nft("add table inet t; add chain inet t out { type filter hook output priority 0; }; add rule inet t out tcp flags & syn == 0 drop");
    let mut stack = stack(server);
    let listener = stack.listen(server.address(0), Backlog { established: 16, half_open: 3 }).unwrap();
    let peers = || [(); 8].map(|()| dial(client, listener.local_addr(), PATIENCE).unwrap());
    let peers = beside(&mut stack, peers, |_, event| panic!("{event:?}"));
    client.nft("flush ruleset");
    let talk = |mut peer: &TcpStream| peer.write_all(b"x").and_then(|()| peer.read(&mut [0])).is_ok();
    let mut echo = Echo::default();
    let served = beside(&mut stack, || peers.each_ref().map(talk), |sockets, event| echo.handle(sockets, event));
    assert_eq!(served, [false, false, false, false, false, true, true, true]);
}

#[test]
fn every_kind_of_send_arrives_and_warming_sends_nothing() {
    let network = &Network::new();
    let mut stack = stack(&network.server);
    let (stream, mut peer) = connected(&mut stack, network);
    let (mut message, mut expected) = (Prepared::new(pattern(301)), Vec::new());
    assert!(stack.warm(stream, 100) && !stack.warm(stream, 5000));
    for offset in 0..40 {
        message.patch(offset * 7, &[0xff - offset as u8; 9][..offset % 10]);
        stack.send_prepared(stream, &message).unwrap();
        stack.warm(stream, 300);
        stack.send_with(stream, offset * 100, |bytes| bytes.fill(offset as u8)).unwrap();
        expected.extend(message.iter().copied().chain(vec![offset as u8; offset * 100]));
    }
    assert_eq!(stack.send_with(stream, 1 << 30, |_| unreachable!()).unwrap_err().kind(), ErrorKind::InvalidInput);
    stack.shutdown(stream).unwrap();
    assert_eq!(stack.send(stream, b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    let mut received = Vec::new();
    beside(&mut stack, || peer.read_to_end(&mut received), |_, event| panic!("{event:?}")).unwrap();
    assert!(received == expected);
    assert_eq!(network.client.counters().get("TcpInCsumErrors"), 0);
    peer.write_all(b"still").unwrap();
    until(&mut stack, |_, event| matches!(event, Event::Data { bytes: b"still", .. }).then_some(()));
}

#[test]
fn a_stream_survives_loss_and_follows_a_smaller_route() {
    let network = &Network::new();
    let mut stack = stack(&network.server);
    let (_, peer) = connected(&mut stack, network);
    network.server.ip("route add 198.18.0.1 dev server0 mtu 1000");
    network.client.nft(
        "add table inet t; add chain inet t in { type filter hook input priority 0; };
         add rule inet t in meta length > 1000 drop; add rule inet t in meta l4proto tcp numgen inc mod 50 7 drop",
    );
    let mut echo = Echo::default();
    beside(&mut stack, || assert_echoes(peer, 500_000), |sockets, event| echo.handle(sockets, event));
}

#[test]
fn a_routers_complaint_shrinks_the_segments() {
    let Network { client: router, server } = &Network::new();
    let far = &Network::new().client;
    router.ip(&format!("link add near index 21 type veth peer name far index 22 netns {}", far.namespace_path()));
    router.sysctl("net.ipv4.ip_forward", "1");
    for (host, name, address) in [(router, "near", "198.19.0.1/24"), (far, "far", "198.19.0.2/24")] {
        host.ip(&format!("address add {address} dev {name}"));
        host.ip(&format!("link set {name} up"));
    }
    router.ip("route add 198.19.0.2 dev near mtu 900");
    far.ip("route add 198.18.0.2 via 198.19.0.1");
    server.ip("route add 198.19.0.2 via 198.18.0.1");

    let (mut stack, listener) = (stack(server), far.run(|| TcpListener::bind("198.19.0.2:0").unwrap()));
    server.run(|| stack.connect(listener.local_addr().unwrap())).unwrap();
    until(&mut stack, |_, event| matches!(event, Event::Connected(_)).then_some(()));
    let mut echo = Echo::default();
    beside(
        &mut stack,
        || assert_echoes(listener.accept().unwrap().0, 200_000),
        |sockets, event| echo.handle(sockets, event),
    );
    assert!(router.counters().get("IpFragFails") > 0);
}
