//! UDP sockets, and their order with what the kernel delivers.

use std::sync::atomic::Ordering::SeqCst;

use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_lane::{Kind, Lent, SlotKey, Udp, express, ready};

use crate::rig::*;

fn arrive(host: &mut Host, port: u16, payload: &[u8]) {
    host.rx.frames.push_back(datagram(near(53), far(port), payload));
    host.run();
}

fn bound() -> (Host, SlotKey) {
    let (mut host, socket) = (Host::new(), Fake::default());
    let udp = Udp::on_port(&socket, near(53), Some(0), &options());
    let key = host.lane.insert(socket, Kind::Udp(Box::new(udp)), host.lane.now);
    (host, key)
}

/// Gives the kernel's socket a datagram or none, and has the lane look.
fn ask(host: &mut Host, key: SlotKey, is_readable: bool) {
    host.lane.slots[key].socket.kernel_readiness = u32::from(is_readable) * ready::IN;
    host.lane.ask_kernel(key, host.lane.now, false);
}

#[test]
fn a_promoted_socket_gets_its_peers_datagrams_and_the_kernel_the_rest() {
    let mut host = Host::new();
    let key = host.steer(near(53), &[far(1), far(2)]);
    [1, 3, 2].into_iter().for_each(|port| arrive(&mut host, port, &[port as u8]));
    assert_ne!(host.readiness(key) & ready::IN, 0);
    let read: Vec<_> = std::iter::from_fn(|| host.dequeue(key)).map(|(flow, bytes)| (flow.remote(), bytes)).collect();
    assert_eq!((read, host.readiness(key) & ready::IN), (vec![(far(1), vec![1]), (far(2), vec![2])], 0));
    let strays = host.lane.take_strays::<Vec<u8>>();
    assert_eq!(strays.iter().map(|(flow, _)| flow.remote()).collect::<Vec<_>>(), [far(3)]);
}

#[test]
fn a_full_queue_drops_unless_the_kernel_holds_later_ones() {
    let (mut host, key) = bound();
    while host.lane.slots[key].counters().drops == 0 {
        arrive(&mut host, 1, &[0; 1000]);
    }
    host.lane.watch.latch.store(1, SeqCst);
    arrive(&mut host, 1, b"kept");
    assert_eq!(std::iter::from_fn(|| host.dequeue(key)).last().unwrap().1, b"kept");
}

#[test]
fn the_latch_opens_once_the_rings_and_then_the_kernel_are_read() {
    let (mut host, key) = bound();
    host.lane.watch.latch.store(1, SeqCst);
    arrive(&mut host, 1, b"older");
    ask(&mut host, key, true);
    let is_kernels_turn = |host: &mut Host| host.lane.slots[key].kind.udp().is_kernels_turn(&host.lane.watch);
    assert!(!is_kernels_turn(&mut host));
    host.dequeue(key).unwrap();
    assert!(is_kernels_turn(&mut host));
    host.lane.slots[key].kind.udp().account(far(1), None, 1, &host.lane.watch);
    for has_backlog in [true, false] {
        host.lane.watch.has_backlog = has_backlog;
        ask(&mut host, key, false);
        assert_eq!(host.lane.watch.latch.load(SeqCst), u32::from(has_backlog));
    }
}

#[test]
fn a_datagram_that_was_counted_and_is_late_still_comes_first() {
    let (mut host, key) = bound();
    host.lane.watch.latch.store(1, SeqCst);
    for expected in [1, 0] {
        ask(&mut host, key, false);
        assert_eq!(host.lane.watch.latch.load(SeqCst), expected);
        host.lane.advance(host.lane.now + 2 * STEP);
    }
    assert_eq!(host.lane.lend(frame(&datagram(near(53), far(1), b"newer")), |_| true), None);
    assert!(host.lane.slots[key].kind.udp().take_straggler());
    ask(&mut host, key, true);
    assert!(host.lane.slots[key].kind.udp().is_kernels_turn(&host.lane.watch));
}

#[test]
fn a_port_lends_every_peers_datagrams_until_it_is_removed() {
    let (mut host, key) = bound();
    let frames = [1, 1, 2].map(|port| (port, datagram(near(53), far(port), b"any")));
    for (port, bytes) in &frames {
        let flow = Flow::new(Protocol::Udp, near(53), far(*port));
        assert_eq!(host.lane.lend(frame(bytes), |_| true), Some(Lent::Datagram(flow, b"any")));
    }
    assert_eq!(host.lane.remove(key).counters().bytes_in, 9);
    assert_eq!(host.lane.lend(frame(&frames[2].1), |_| true), None);
}

#[test]
fn no_datagram_overtakes_one_that_the_kernel_is_sending() {
    let mut host = Host::new();
    let key = host.steer(near(53), &[far(1)]);
    for is_kernel_sending in [true, false] {
        host.lane.slots[key].socket.is_kernel_sending = is_kernel_sending;
        assert_eq!(express::send(&mut host.lane, key, b"next", Some(far(1)), true), !is_kernel_sending);
    }
    assert_eq!(host.lane.wire.sent.len(), 1);
}

#[test]
fn an_icmp_error_evicts_a_promoted_socket_and_only_a_size_matters_to_a_port() {
    let sent = datagram(far(1), near(53), b"sent");
    let mut host = Host::new();
    let key = host.steer(near(53), &[far(1)]);
    host.lane.input(frame(&icmp_error(&sent, None)), None);
    assert_eq!(host.lane.take_evicted(), [(key, Reason::IcmpError)]);

    let (mut host, key) = bound();
    host.meet(key, near(53), far(1));
    for (mtu, peers, strays) in [(None, 1, 0), (Some(600), 0, 1), (Some(600), 0, 0)] {
        host.lane.input(frame(&icmp_error(&sent, mtu)), None);
        assert_eq!(host.lane.slots[key].kind.udp().peers.len(), peers);
        assert_eq!((host.lane.take_strays::<Vec<u8>>().len(), host.lane.take_evicted()), (strays, vec![]));
    }
}
