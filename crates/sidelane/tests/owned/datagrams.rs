//! UDP on the direct level.

use std::net::UdpSocket;

use sidelane::direct::{Event, Sockets};
use sidelane_testbed::{Bypass, Network, eventually};

use crate::rig::*;

fn echo(sockets: &mut Sockets, event: Event<'_>) {
    let Event::Datagram { socket, from, bytes } = event else { panic!("{event:?}") };
    sockets.send_to_with(socket, bytes.len(), from, |payload| payload.copy_from_slice(bytes)).unwrap();
}

fn exchange(peer: &UdpSocket, lens: &[usize]) {
    for &len in lens {
        peer.send(&pattern(len)).unwrap();
    }
    for &len in lens {
        let mut answer = vec![0; len + 1];
        assert_eq!(peer.recv(&mut answer).unwrap(), len);
        assert_eq!(answer[..len], pattern(len));
    }
}

#[test]
fn datagrams_are_bypassed_again_after_fragments_have_come_in_order() {
    let Network { client, server } = &Network::new();
    let mut stack = stack(server);
    for family in FAMILIES {
        let socket = stack.bind((family(server), 0).into()).unwrap();
        let peer = client.run(|| UdpSocket::bind((family(client), 0)).unwrap());
        peer.connect(socket.local_addr()).and_then(|()| peer.set_read_timeout(Some(PATIENCE))).unwrap();
        beside(&mut stack, || exchange(&peer, &[1]), echo);
        beside(&mut stack, || exchange(&peer, &[2, 3, 9000, 4, 5]), echo);

        let sent_by_kernel = || ["UdpOutDatagrams", "Udp6OutDatagrams"].map(|name| server.counters().get(name));
        let (bypass, before) = (Bypass::start(server, client), sent_by_kernel());
        beside(&mut stack, || (0..1400).step_by(3).for_each(|len| exchange(&peer, &[len])), echo);
        assert!(bypass.share() > 0.95 && sent_by_kernel() == before, "{}", bypass.share());
        stack.unbind(socket);
        // A program that another test is just starting holds every descriptor until it executes.
        let is_free = || server.run(|| UdpSocket::bind(socket.local_addr())).is_ok();
        assert!(eventually(PATIENCE, is_free), "the port is not the kernel's again");
    }
}
