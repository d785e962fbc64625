//! Segments: steering, muting, and the packets that cannot be redirected.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use sidelane_flow::{Flow, Mode, Protocol};
use sidelane_testbed::eventually;

use crate::rig::{Family, PATIENCE, Rig, V4, V6, add_ip_options, in_each_mode, transport};

/// The flow of a new connection, our end and the peer's.
fn connect(rig: &Rig, family: Family) -> (Flow, TcpStream, TcpStream) {
    let (client, server) = (&rig.network.client, &rig.network.server);
    let listener = server.run(|| TcpListener::bind((family(server), 0)).unwrap());
    let peer = client.run(|| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let (ours, remote) = listener.accept().unwrap();
    [&ours, &peer].iter().for_each(|end| end.set_read_timeout(Some(PATIENCE)).unwrap());
    (Flow::new(Protocol::Tcp, ours.local_addr().unwrap(), remote), ours, peer)
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

#[test]
fn an_unsplit_packet_of_64_kb_arrives_as_one_frame() {
    let mut rig = Rig::new(Mode::Tc);
    let mut lane = rig.lane();
    for family in [V4, V6] {
        let (flow, mut ours, mut peer) = connect(&rig, family);
        // Only a connection that has opened its windows sends such packets.
        let bytes = noise(60_000);
        for _ in 0..200 {
            peer.write_all(&bytes).unwrap();
            ours.read_exact(&mut vec![0; bytes.len()]).unwrap();
        }
        ours.write_all(b"!").unwrap();
        peer.read_exact(&mut [0]).unwrap();
        rig.steer(&flow, &lane);
        peer.write_all(&bytes).unwrap();
        let frame = std::iter::repeat_with(|| lane.next()).find(|frame| frame.len() > 100).unwrap();
        let segment = transport(&frame).1;
        assert!(segment[usize::from(segment[12] >> 4) * 4..] == bytes, "the frame has {} bytes", frame.len());
        rig.interface.unsteer(&flow);
        while lane.rx.receive().is_some() {}
    }
}

#[test]
fn a_muted_connection_sends_nothing_until_it_is_unmuted() {
    in_each_mode(|mut rig| {
        let mut lane = rig.lane();
        for (family, options) in [(V4, false), (V4, true), (V6, false), (V6, true)] {
            let (flow, mut ours, mut peer) = connect(&rig, family);
            let (_, mut other, mut other_peer) = connect(&rig, family);
            if options {
                add_ip_options(&ours, &flow);
            }
            rig.steer(&flow, &lane);
            // Full segments would not leave room for options that were added late.
            let bytes = noise(if options { 1000 } else { 10_000 });
            ours.write_all(&bytes).unwrap();
            other.write_all(b"!").unwrap();
            other_peer.read_exact(&mut [0]).unwrap();
            peer.set_nonblocking(true).unwrap();
            assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
            peer.set_nonblocking(false).unwrap();

            rig.interface.unmute(&flow);
            ours.write_all(b"!").unwrap();
            assert_eq!(transport(&lane.next()).0, 6, "the peer's acknowledgement is still steered");
            rig.interface.unsteer(&flow);
            let mut received = vec![0; bytes.len()];
            peer.read_exact(&mut received).unwrap();
            assert!(received == bytes);
            while lane.rx.receive().is_some() {}
        }
    });
}

#[test]
fn a_segment_that_cannot_be_redirected_is_passed_and_counted() {
    in_each_mode(|mut rig| {
        let lane = rig.lane();
        for family in [V4, V6] {
            let (flow, mut ours, mut peer) = connect(&rig, family);
            let (latch, before) = (rig.steer(&flow, &lane), lane.watch.missed());
            add_ip_options(&peer, &flow);
            peer.write_all(b"!").unwrap();
            ours.read_exact(&mut [0]).unwrap();
            assert!(lane.count(latch) > 0 && lane.watch.missed() > before && !lane.watch.pending());
            rig.interface.unsteer(&flow);
        }
    });
}

#[test]
fn a_latch_does_not_hold_segments_back_but_a_missing_socket_does() {
    in_each_mode(|mut rig| {
        let mut lane = rig.lane();
        let (flow, mut ours, mut peer) = connect(&rig, V4);
        let latch = rig.interface.new_latch(true).unwrap();
        rig.interface.steer(&flow, lane.grant.lane, latch).unwrap();
        peer.write_all(b"!").unwrap();
        assert!(lane.next().ends_with(b"!"));
        assert_eq!((lane.count(latch), lane.watch.missed()), (1, 0));

        rig.interface.close_lane(lane.grant.lane);
        ours.read_exact(&mut [0]).unwrap();
        assert!(eventually(PATIENCE, || lane.count(latch) > 1 && lane.watch.missed() > 0));
    });
}
