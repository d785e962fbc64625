//! Freezing and thawing.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::net::sockopt;
use sidelane_control::Request;
use sidelane_flow::{Ending, Reason};

use crate::connection::InLane;
use crate::rig::*;

#[test]
fn a_connection_goes_to_a_lane_and_comes_back() {
    let rig = Rig::new();
    let mut client = rig.client();
    let dual = rig.network.server.run(|| TcpListener::bind((Ipv6Addr::UNSPECIFIED, 80)).unwrap());
    let mapped = rig.connect(&dual, rig.network.server.address(80));
    let listener = rig.network.client.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).unwrap());
    let outgoing = rig.network.server.run(|| TcpStream::connect(rig.network.client.address(80)).unwrap());
    let outgoing = (patient(outgoing), patient(listener.accept().unwrap().0));

    for (ours, peer) in [rig.tcp(V4), rig.tcp(V6), mapped, outgoing] {
        let ends = (ours.local_addr().unwrap(), ours.peer_addr().unwrap());
        (&peer).write_all(b"early").unwrap();
        ours.peek(&mut [0]).unwrap();
        let frozen = client.freeze(&ours).unwrap();
        assert_eq!(frozen.snapshot.unread, b"early");
        assert!((&ours).write(b"x").is_err() && (&ours).read(&mut [0]).is_err(), "a missed call must fail loudly");

        let mut lane = InLane::adopt(&mut client, frozen);
        assert_eq!(lane.receive(&mut [0; 5]), 5);
        lane.converse(&peer, 100);
        (&peer).write_all(b"unread").unwrap();
        lane.drive_until(|lane| lane.connection.unread() == 6);
        let frozen = lane.export();
        (&peer).write_all(b", caught").unwrap();
        client.thaw(frozen);

        assert_eq!(read(&ours, 14), b"unread, caught");
        assert_talks(&ours, &peer);
        assert_eq!((ours.local_addr().unwrap(), ours.peer_addr().unwrap()), ends);
        drop(ours);
        assert_eq!((&peer).read(&mut [0]).unwrap(), 0, "the agent must not keep the socket open");
    }
}

/// A stream of bytes in which a shift or a repeat shows.
fn pattern(from: usize, length: usize) -> Vec<u8> {
    (from..from + length).map(|at| ((at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
}

/// Writes the pattern in pieces of random size, and checks its echo.
struct Traffic {
    random: fastrand::Rng,
    written: usize,
    read: usize,
}

impl Traffic {
    fn size(&mut self) -> usize {
        let bits = self.random.u32(..15);
        self.random.usize(1..=1 << bits)
    }

    fn write(&mut self, write: impl FnOnce(&[u8]) -> usize) {
        let size = self.size();
        self.written += write(&pattern(self.written, size));
    }

    fn read(&mut self, read: impl FnOnce(&mut [u8]) -> usize) {
        let mut buffer = vec![0; 2 * self.size()];
        let length = read(&mut buffer);
        assert!(buffer[..length] == pattern(self.read, length), "the stream is damaged after byte {}", self.read);
        self.read += length;
    }
}

fn or_zero(outcome: io::Result<usize>) -> usize {
    outcome.unwrap_or_else(|error| if error.kind() == ErrorKind::WouldBlock { 0 } else { panic!("{error}") })
}

#[test]
fn the_stream_is_exact_across_many_switches_under_traffic() {
    let rig = Rig::new();
    let mut client = rig.client();
    for family in [V4, V6] {
        let (mut ours, peer) = rig.tcp(family);
        let echo = thread::spawn(move || io::copy(&mut &peer, &mut &peer).unwrap());
        let mut traffic = Traffic { random: fastrand::Rng::with_seed(1), written: 0, read: 0 };
        ours.set_nonblocking(true).unwrap();
        let (mut switches, deadline) = (0, Instant::now() + 3 * PATIENCE);
        while switches < 1000 {
            assert!(Instant::now() < deadline, "only {switches} switches were made");
            traffic.write(|bytes| or_zero(ours.write(bytes)));
            traffic.read(|buffer| or_zero(ours.read(buffer)));
            let frozen = match client.freeze(&ours) {
                Err(refusal) if refusal.reason == Reason::Loss => continue,
                outcome => outcome.unwrap(),
            };
            let mut lane = InLane::adopt(&mut client, frozen);
            traffic.write(|bytes| lane.send(bytes));
            lane.drive();
            traffic.read(|buffer| lane.receive(buffer));
            let frozen = lane.export();
            client.thaw(frozen);
            switches += 1;
        }
        ours.set_nonblocking(false).unwrap();
        while traffic.read < traffic.written {
            traffic.read(|buffer| ours.read(buffer).unwrap());
        }
        ours.shutdown(Shutdown::Write).unwrap();
        assert_eq!(echo.join().unwrap(), traffic.written as u64);
    }
}

#[test]
fn full_queues_survive_in_both_directions() {
    let rig = Rig::new();
    let (mut client, (ours, peer)) = (rig.client(), rig.tcp(V4));
    let fill = |mut stream: &TcpStream| {
        stream.set_write_timeout(Some(Duration::from_millis(100))).unwrap();
        let mut written = 0;
        while let count @ 1.. = or_zero(stream.write(&pattern(written, 1 << 16))) {
            written += count;
        }
        written
    };
    let (sent, received) = (fill(&ours), fill(&peer));
    let frozen = client.freeze(&ours).unwrap();
    assert!(frozen.snapshot.unsent.len() > 1 << 18 && frozen.snapshot.unread.len() > 1 << 15);
    client.thaw(frozen);
    assert!(read(&peer, sent) == pattern(0, sent) && read(&ours, received) == pattern(0, received));
}

#[test]
fn the_peers_ending_reaches_the_application_through_the_kernel() {
    let rig = Rig::new();
    let mut client = rig.client();
    for (family, resets) in [(V4, false), (V4, true), (V6, false), (V6, true)] {
        let (mut ours, mut peer) = rig.tcp(family);
        let frozen = client.freeze(&ours).unwrap();
        let mut lane = InLane::adopt(&mut client, frozen);
        peer.write_all(b"last").unwrap();
        sockopt::set_socket_linger(&peer, resets.then_some(Duration::ZERO)).unwrap();
        drop(peer);
        lane.drive_until(|lane| lane.connection.ending() != Ending::Open);
        let frozen = lane.export();
        client.thaw(frozen);
        assert_eq!(read(&ours, 4), b"last");
        let expected = if resets { Err(ErrorKind::ConnectionReset) } else { Ok(0) };
        assert_eq!(ours.read(&mut [0]).map_err(|error| error.kind()), expected);
    }
}

#[test]
fn the_options_are_as_they_were() {
    let rig = Rig::new();
    let (mut client, (ours, peer)) = (rig.client(), rig.tcp(V4));
    sockopt::set_socket_linger(&ours, Some(Duration::from_secs(3))).unwrap();
    sockopt::set_socket_keepalive(&ours, true).unwrap();
    sockopt::set_socket_recv_buffer_size(&ours, 50_000).unwrap();
    sockopt::set_ip_tos(&ours, 0x10).unwrap();
    let options = || {
        let flags = [sockopt::socket_keepalive, sockopt::socket_reuseaddr, sockopt::tcp_nodelay].map(|get| get(&ours));
        let sizes = [sockopt::socket_recv_buffer_size, sockopt::socket_send_buffer_size].map(|get| get(&ours));
        (flags, sizes, sockopt::socket_linger(&ours), sockopt::ip_tos(&ours))
    };
    let before = options();
    (&peer).write_all(b"x").unwrap();
    let frozen = client.freeze(&ours).unwrap();
    assert!(frozen.options.keep_alive.enabled && frozen.options.no_delay && frozen.options.traffic_class == 0x10);
    client.thaw(frozen);
    assert_eq!(options(), before);
    assert_eq!(read(&ours, 1), b"x");
}

#[test]
fn an_abandoned_connection_is_dead_and_silent() {
    let rig = Rig::new();
    let (mut client, (mut ours, mut peer)) = (rig.client(), rig.tcp(V4));
    let flow = client.freeze(&ours).unwrap().flow;
    assert!(client.ask(&Request::CloseLane(client.lane_ids()[0]), &[]).is_err(), "the lane still has a flow");
    client.order(&Request::Abandon(flow));
    assert_eq!(ours.write(b"x").unwrap_err().kind(), ErrorKind::BrokenPipe);
    peer.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    client.close_lanes();
}

#[test]
fn what_a_lane_cannot_carry_is_refused_and_left_as_it_was() {
    let rig = Rig::new();
    let (mut client, server) = (rig.client(), &rig.network.server);
    let listener = server.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).unwrap());
    assert_eq!(client.refusal(&listener), Reason::Listening);
    assert_eq!(client.refusal(server.run(|| TcpStream::connect(server.address(80)).unwrap())), Reason::Loopback);
    assert_eq!(client.refusal(rig.udp(V4).0), Reason::UnusualOption);
    assert!(!server.is_attached(), "no flow has needed the interface");

    let (ours, peer) = rig.tcp(V4);
    assert_eq!(client.refusal(&peer), Reason::OtherNamespace);
    set_option(&ours, libc::SOL_SOCKET, libc::SO_DONTROUTE, 1);
    assert_eq!(client.freeze(&ours).unwrap_err().detail, "SO_DONTROUTE");
    set_option(&ours, libc::SOL_SOCKET, libc::SO_DONTROUTE, 0);
    server.ip("link set lo down");
    assert_eq!(client.refusal(&ours), Reason::LoopbackDown);
    server.ip("link set lo up");
    server.ip("neighbour flush all");
    assert_eq!(client.refusal(&ours), Reason::NoNeighbour);
    assert_talks(&ours, &peer);

    (&peer).write_all(b"a").unwrap();
    rustix::net::send(&peer, b"!", rustix::net::SendFlags::OOB).unwrap();
    assert_eq!(client.refusal(&ours), Reason::UrgentData);
    // Once the urgent byte is taken only the freeze itself can tell, and it has to undo its steps.
    rustix::net::recv(&ours, &mut [0], rustix::net::RecvFlags::OOB).unwrap();
    assert_eq!(client.refusal(&ours), Reason::UrgentData);
    assert_eq!(read(&ours, 1), b"a");
    assert_talks(&ours, &peer);

    peer.shutdown(Shutdown::Write).unwrap();
    assert_eq!((&ours).read(&mut [0]).unwrap(), 0);
    assert_eq!(client.refusal(&ours), Reason::Closing);
}
