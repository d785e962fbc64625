//! Filters, what the agent allows of them, and forwarding.

use std::io::ErrorKind;
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use rustix::thread::{Uid, set_thread_res_uid};
use sidelane::frames::{Filter, Frame, Port};
use sidelane_agent::Config;
use sidelane_testbed::{Bypass, Host, Link, Network, eventually};

use crate::rig::*;

fn port(host: &Host, filter: Filter) -> Port {
    let mut port = host.run(|| Port::open(host.interface())).unwrap();
    port.capture(filter).unwrap();
    port
}

/// Gives `each` frames until it has wanted `count` of them.
#[track_caller]
fn take(port: &mut Port, mut count: usize, mut each: impl FnMut(Frame<'_>) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while count > 0 {
        assert!(Instant::now() < deadline, "{count} frames never came");
        port.wait(Duration::from_millis(10)).unwrap();
        let mut batch = port.receive().unwrap();
        while let Some(frame) = batch.next_frame() {
            count -= usize::from(each(frame));
        }
    }
}

#[test]
fn the_narrowest_filter_wins_and_the_kernel_gets_the_frames_back() {
    let Network { client, server } = &Network::with(Link { queues: 4, mtu: 1500 });
    let sender = client.run(|| UdpSocket::bind(client.address(0)).unwrap());
    let kernel = server.run(|| UdpSocket::bind(server.address(8)).unwrap());
    kernel.set_read_timeout(Some(PATIENCE)).unwrap();
    sender.send_to(b"resolve", server.address(8)).and_then(|_| kernel.recv(&mut [0; 8])).unwrap();

    let bypass = Bypass::start(server, client);
    let filters = [Filter::Udp(server.address(7)), Filter::Protocol(17), Filter::EtherType(0x0800), Filter::All];
    for (mark, mut port) in (0..).zip(filters.map(|filter| port(server, filter))) {
        sender.send_to(&[b'#', mark], server.address(7)).unwrap();
        take(&mut port, 1, |frame| frame.ends_with(&[b'#', mark]));
    }
    assert_eq!(bypass.kernel_packets() + server.counters().get("UdpNoPorts"), 0);
    sender.send_to(b"again", server.address(8)).unwrap();
    assert_eq!(kernel.recv(&mut [0; 8]).unwrap(), 5);
    assert!(eventually(PATIENCE, || !server.is_attached()), "the private agent ends with the last port");
}

#[test]
fn forwarding_more_frames_than_there_are_loses_none() {
    for queues in [1, 2] {
        let Network { client, server } = &Network::with(Link { queues, mtu: 2000 });
        let [mut near, mut far] = [client, server].map(|host| port(host, Filter::EtherType(0x88b5)));
        let frame = |number: usize| {
            let len = if number % 100 == 7 { 1900 } else { 60 };
            [&[2; 12][..], &[0x88, 0xb5], &number.to_be_bytes(), &vec![0; len]].concat()
        };
        for mut numbers in (0..200).map(|round| round * 200..(round + 1) * 200) {
            assert!(numbers.clone().all(|number| near.send(&frame(number))));
            near.flush();
            take(&mut far, 200, |mut frame| {
                frame[0] = 4;
                // Frames of the port's own are mixed in.
                if frame[21] % 5 == 0 {
                    frame.reply_with(frame.len(), |old, new| new.copy_from_slice(old))
                } else {
                    frame.forward()
                }
            });
            take(&mut near, 200, |back| {
                assert!(back[0] == 4 && back[1..] == frame(numbers.next().unwrap())[1..]);
                true
            });
        }
    }
}

#[test]
fn a_plain_user_takes_only_what_the_host_has_no_use_for() {
    let host = &Network::new().server;
    let _service = Service::start(host, Config { allowed_users: vec![2001], ..Config::default() });
    let _bound = host.run(|| UdpSocket::bind("0.0.0.0:5000").unwrap());
    let mut roots = port(host, Filter::EtherType(0x88b6));
    let mut users = host.run(|| {
        let user = Uid::from_raw(2001);
        set_thread_res_uid(user, user, user).unwrap();
        Port::open(host.interface()).unwrap()
    });
    let denied = Some(ErrorKind::PermissionDenied);
    for (filter, outcome) in [
        (Filter::All, denied),
        (Filter::EtherType(0x0806), denied),
        (Filter::Protocol(6), denied),
        (Filter::Tcp(host.address(22)), denied),
        (Filter::Udp(host.address(5000)), Some(ErrorKind::AddrInUse)),
        (Filter::EtherType(0x88b6), Some(ErrorKind::AddrInUse)),
        (Filter::Udp("0.0.0.0:5001".parse().unwrap()), Some(ErrorKind::AddrNotAvailable)),
        (Filter::Udp("198.18.0.9:5001".parse().unwrap()), Some(ErrorKind::AddrNotAvailable)),
        (Filter::Udp(host.address(5001)), None),
        (Filter::EtherType(0x88b5), None),
        (Filter::Protocol(253), None),
    ] {
        assert_eq!(users.capture(filter).err().map(|error| error.kind()), outcome, "{filter:?}");
    }
    drop(users);
    assert!([Filter::All, Filter::Udp(host.address(5001))].into_iter().all(|filter| roots.capture(filter).is_ok()));
}

#[test]
fn a_port_fails_once_its_interface_has_gone() {
    let host = &Network::new().server;
    let mut port = port(host, Filter::All);
    host.ip("link delete server0");
    assert!(eventually(PATIENCE, || port.receive().is_err()));
    assert!(eventually(PATIENCE, || !port.send(&[0; 60])));
}
