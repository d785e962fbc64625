//! What a stack or a port holds of the host, and when that goes back.

use std::io::{Read, Write, pipe};
use std::net::UdpSocket;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use sidelane::Mode;
use sidelane::direct::Event;
use sidelane::frames::{Filter, Port};
use sidelane_agent::Config;
use sidelane_control::ADDRESS;
use sidelane_testbed::{Host, Network, eventually};

use crate::rig::*;

const ETHER_TYPE: u16 = 0x88b5;

fn port(host: &Host, filter: Filter) -> Port {
    let mut port = host.run(|| Port::open(host.interface())).unwrap();
    port.capture(filter).unwrap();
    port
}

/// In this mode all lanes of an interface take their frames from one pool.
fn sharing_frames(host: &Host) -> Service {
    Service::start(host, Config { mode: Some(Mode::Copy), ..Config::default() })
}

fn send(from: &mut Port, count: usize) {
    let frame = [&[2; 12][..], &ETHER_TYPE.to_be_bytes(), &[0xee; 200]].concat();
    assert!((0..count).all(|_| from.send(&frame)));
    from.flush();
}

/// Has every frame of the pool written to, several times.
fn churn(from: &mut Port, to: &mut Port) {
    for _ in 0..200 {
        send(from, 100);
        let (deadline, mut left) = (Instant::now() + PATIENCE, 100);
        while left > 0 {
            assert!(Instant::now() < deadline, "{left} frames never came");
            to.wait(Duration::from_millis(10)).unwrap();
            let mut batch = to.receive().unwrap();
            while batch.next_frame().is_some() {
                left -= 1;
            }
        }
    }
}

#[test]
fn an_agent_that_is_just_leaving_is_replaced() {
    let Network { server, .. } = &Network::new();
    let leaving = server.run(|| UnixListener::bind_addr(&SocketAddr::from_abstract_name(ADDRESS).unwrap())).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            let caller = leaving.accept().unwrap();
            drop((leaving, caller));
        });
        assert_eq!(stack(server).mode(), Mode::Tc);
    });
}

#[test]
fn lent_bytes_outlast_a_handler_that_gives_up_on_the_agent() {
    let Network { client, server } = &Network::new();
    let service = sharing_frames(server);
    let [mut near, mut far] = [client, server].map(|host| port(host, Filter::EtherType(ETHER_TYPE)));
    let mut stack = stack(server);
    let local = stack.bind(server.address(0)).unwrap().local_addr();
    let peer = client.run(|| UdpSocket::bind(client.address(0)).unwrap());
    peer.send_to(b"resolve", local).unwrap();
    until(&mut stack, |_, event| matches!(event, Event::Datagram { .. }).then_some(()));

    let mut seen = Vec::new();
    assert!([&pattern(100)[..], b"behind"].iter().all(|bytes| peer.send_to(bytes, local).is_ok()));
    let poll = || {
        let polled = stack.poll(|sockets, event| {
            let Event::Datagram { bytes, .. } = event else { panic!("{event:?}") };
            if seen.is_empty() {
                service.stalling(|| sockets.bind(server.address(0))).unwrap_err();
                // A closed lane's frames rest until another lane opens.
                churn(&mut near, &mut far);
                let _heir = port(server, Filter::Protocol(253));
                churn(&mut near, &mut far);
                assert!(bytes == pattern(100), "they have become {bytes:02x?}");
            }
            seen.push(bytes.to_vec());
            Ok(())
        });
        polled.is_err()
    };
    assert!(eventually(PATIENCE, poll), "the stack outlived its agent");
    assert_eq!(seen, [pattern(100)]);
}

#[test]
fn a_port_that_has_given_up_on_the_agent_lends_no_frame() {
    let Network { client, server } = &Network::new();
    let service = sharing_frames(server);
    let [mut near, mut far] = [client, server].map(|host| port(host, Filter::EtherType(ETHER_TYPE)));
    send(&mut near, 1);
    service.stalling(|| {
        far.capture(Filter::Protocol(253)).unwrap_err();
        assert!(far.receive().is_err(), "the agent is free to give this frame to another lane");
    });
}

#[test]
fn what_a_dropped_port_held_is_free_at_once_even_beside_a_fork() {
    let host = &Network::new().server;
    let _service = Service::start(host, Config::default());
    let filters = [Filter::Udp(host.address(5001)), Filter::Tcp(host.address(5001)), Filter::All];
    let (mut heir, dropped) = (port(host, Filter::Protocol(253)), filters.map(|filter| port(host, filter)));
    let ((mut has_forked, mut forked), (mut may_go_on, mut go_on)) = (pipe().unwrap(), pipe().unwrap());
    let mut command = Command::new("true");
    // SAFETY: the child only writes and reads.
    unsafe { command.pre_exec(move || forked.write_all(&[0]).and_then(|()| may_go_on.read_exact(&mut [0]))) };
    let child = thread::spawn(move || command.status());
    has_forked.read_exact(&mut [0]).unwrap();
    drop(dropped);
    let outcomes = filters.map(|filter| heir.capture(filter).map_err(|error| error.kind()));
    go_on.write_all(&[0]).unwrap();
    assert!(child.join().unwrap().unwrap().success());
    assert_eq!(outcomes, [Ok(()); 3]);
}
