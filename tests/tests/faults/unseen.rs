//! Waits that the shim cannot see.

use sidelane_flow::Reason;
use sidelane_tests::{EAGER, Echoes, PORT, Pair};

use crate::rig::rig;

#[test]
fn an_inline_epoll_set_made_before_promotion_keeps_flows_in_the_kernel() {
    let rig = rig();
    let server = rig.mirror(EAGER, PORT, "--inline-epoll-from 0");
    Pair::new(&rig.client, rig.server.address(PORT)).assert_in_kernel(&rig.server);
    assert!(server.stderr().contains(Reason::UnusualEpoll.cause()), "{}", server.stderr());
}

#[test]
fn an_inline_epoll_set_made_after_promotion_does_not_hang() {
    let rig = rig();
    for (port, is_tcp) in [(PORT, true), (PORT + 1, false)] {
        let _server = rig.mirror(EAGER, port, "--inline-epoll-from 3000");
        let Pair { mut tcp, mut udp } = rig.bypassing(port);
        let client: &mut dyn Echoes = if is_tcp { &mut tcp } else { &mut udp };
        client.echo(3000);
        client.assert_in_kernel(&rig.server);
    }
}
