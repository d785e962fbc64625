//! The native crate's direct and frame levels, with and without busy polling.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use sidelane::Mode;
use sidelane::direct::{Backlog, Event, Stack};
use sidelane::frames::{Filter, Frame, Port};
use sidelane_testbed::{Bypass, Host, Network};
use sidelane_tests::{PATIENCE, PORT, random_bytes};

use crate::agent::Agent;
use crate::busy_polling::{BUSY_POLLED, defer_interrupts};
use crate::machine::rig;

const EXCHANGES: usize = 100;

/// Runs `body` for each mode of the server's NIC, with an agent that busy-polls or does not.
fn in_each(ways: &[(Mode, bool)], body: impl Fn(&Network, Mode)) {
    let rig = &rig();
    for &(mode, polls) in ways {
        let flags = format!("--mode {mode} --busy-poll {}", if polls { 64 } else { 0 });
        let lines: &[_] = if polls { &["interrupts still compete with busy polling"] } else { &[] };
        let agent = Agent::start(rig, &rig.server, &flags, lines);
        defer_interrupts(&rig.server, polls);
        let before = rig.server.counters().get(BUSY_POLLED);
        body(rig, mode);
        let polled = rig.server.counters().get(BUSY_POLLED) - before;
        defer_interrupts(&rig.server, false);
        drop(agent);
        assert!(if polls { polled > EXCHANGES as u64 / 2 } else { polled == 0 }, "{polled} frames were busy-polled");
    }
}

fn converse(client: &Host, server: &Host) {
    let mut stream = client.run(|| TcpStream::connect_timeout(&server.address(PORT), PATIENCE)).unwrap();
    let socket = client.run(|| UdpSocket::bind(client.address(0))).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).and(socket.set_read_timeout(Some(PATIENCE))).unwrap();
    for len in (1..1400).step_by(1400 / EXCHANGES) {
        let (message, mut answers) = (random_bytes(len), [vec![0; len], vec![0; len]]);
        stream.write_all(&message).and_then(|()| stream.read_exact(&mut answers[0])).unwrap();
        socket.send_to(&message, server.address(PORT)).and_then(|_| socket.recv(&mut answers[1])).unwrap();
        assert!(answers.iter().all(|answer| *answer == message), "{len} bytes came back changed");
    }
}

#[test]
fn the_direct_level_echoes_tcp_and_udp() {
    in_each(
        &[(Mode::ZeroCopy, false), (Mode::ZeroCopy, true), (Mode::Copy, true)],
        |Network { client, server }, mode| {
            let mut stack = server.run(|| Stack::open(server.interface())).unwrap();
            assert_eq!(stack.mode(), mode);
            stack.listen(server.address(PORT), Backlog::default()).unwrap();
            stack.bind(server.address(PORT)).unwrap();
            let bypass = Bypass::start(server, client);
            thread::scope(|scope| {
                let peer = scope.spawn(|| converse(client, server));
                while !peer.is_finished() {
                    let polled = stack.poll(|sockets, event| match event {
                        Event::Acceptable(listener) => Ok(_ = sockets.accept(listener)),
                        Event::Data { stream, bytes } => sockets.send(stream, bytes).map(drop),
                        Event::Datagram { socket, from, bytes } => sockets.send_to(socket, bytes, from),
                        _ => Ok(()),
                    });
                    polled.unwrap();
                }
            });
            assert!(bypass.frames() > EXCHANGES as u64 && bypass.share() > 0.95, "{} were bypassed", bypass.share());
        },
    );
}

/// Gives `each` the next `count` frames.
fn take(port: &mut Port, mut count: usize, mut each: impl FnMut(Frame<'_>)) {
    let deadline = Instant::now() + PATIENCE;
    while count > 0 {
        assert!(Instant::now() < deadline, "{count} frames never came");
        let mut batch = port.receive().unwrap();
        while let Some(frame) = batch.next_frame() {
            each(frame);
            count -= 1;
        }
    }
}

#[test]
fn the_frame_level_forwards_more_frames_than_circulate() {
    const BURST: usize = 50;
    in_each(&[(Mode::ZeroCopy, false), (Mode::ZeroCopy, true)], |Network { client, server }, mode| {
        let [mut near, mut far] = [client, server].map(|host| host.run(|| Port::open(host.interface())).unwrap());
        for port in [&mut near, &mut far] {
            assert_eq!(port.mode(), mode);
            port.capture(Filter::EtherType(0x88b5)).unwrap();
        }
        let header = [&far.address()[..], &near.address(), &[0x88, 0xb5]].concat();
        for round in 0..30 {
            let payloads: Vec<_> = (0..BURST).map(|place| random_bytes(46 + 14 * (round + place))).collect();
            assert!(payloads.iter().all(|payload| near.send(&[&header[..], payload].concat())));
            near.flush();
            take(&mut far, BURST, |mut frame| {
                frame.swap_addresses();
                assert!(frame.forward());
            });
            let mut expected = payloads.iter();
            take(&mut near, BURST, |frame| assert!(frame[header.len()..] == **expected.next().unwrap()));
        }
        // A sleeper gets its frame too, once the interrupt is no longer held back.
        assert!(near.send(&[&header[..], &[0; 46]].concat()));
        near.flush();
        let asleep = Instant::now();
        far.wait(PATIENCE).unwrap();
        assert!(asleep.elapsed() < Duration::from_secs(5));
        take(&mut far, 1, |frame| assert_eq!(frame.len(), 60));
    });
}
