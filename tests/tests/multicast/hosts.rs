//! What the host's policy and the operator's settings say.

use std::thread::sleep;
use std::time::Duration;

use sidelane_tests::{AUTO, LATENCY, PORT};

use crate::feed::{BURST, FIRST, Feed, SECOND, groups, rig, subscribe};

#[test]
fn the_firewall_has_its_say_on_each_group_of_one_source() {
    let (rig, [open, _], [closed, _]) = (rig(), groups(1), groups(2));
    let drop_group = |group| {
        let chain = "add table ip t; add chain ip t c { type filter hook input priority 0; }";
        rig.server.nft(&format!("{chain}; add rule ip t c ip daddr {group} drop"))
    };
    drop_group(closed);
    let subscriber = subscribe(&rig, Some(LATENCY), &[(open, FIRST), (closed, FIRST)]);
    let mut feed = Feed::new(&rig, 0, open, FIRST);
    let mut refused =
        Feed { socket: feed.socket.try_clone().unwrap(), group: (closed, PORT).into(), number: 1, sent: 0 };
    feed.await_bypass(&rig);
    assert!(!refused.is_bypassed(&rig));

    drop_group(open);
    sleep(Duration::from_millis(100));
    refused.group = feed.group;
    assert!(!refused.is_bypassed(&rig));
    rig.server.nft("flush ruleset");
    feed.await_bypass(&rig);
    Feed::finish(&[&feed], [subscriber]);
}

#[test]
fn an_excluded_interface_is_neither_attached_nor_used() {
    let (rig, [a, _], [b, _]) = (rig(), groups(1), groups(2));
    rig.add_second_link();
    let flags = format!("{LATENCY} --exclude-interface {}", rig.server.interface());
    let subscriber = subscribe(&rig, Some(&flags), &[(a, FIRST), (b, SECOND)]);
    let (mut a, mut b) = (Feed::new(&rig, 0, a, FIRST), Feed::new(&rig, 1, b, SECOND));
    assert!((0..10).all(|_| !a.is_bypassed(&rig)));
    b.await_bypass(&rig);
    assert!(!a.is_bypassed(&rig) && !rig.server.is_attached());
    Feed::finish(&[&a, &b], [subscriber]);
}

#[test]
fn a_rule_for_one_source_leaves_the_others_bypassed() {
    let (rig, [group, _]) = (rig(), groups(1));
    let (mut feed, mut banned) = (Feed::new(&rig, 0, group, FIRST), Feed::new(&rig, 1, group, FIRST));
    banned.send();
    let port = banned.socket.local_addr().unwrap().port();
    let chain = "add table ip t; add chain ip t c { type filter hook input priority 0; }";
    rig.server.nft(&format!("{chain}; add rule ip t c udp sport {port} drop"));
    let subscriber = subscribe(&rig, Some(AUTO), &[(group, FIRST)]);
    feed.await_bypass(&rig);
    assert!(!banned.is_bypassed(&rig));
    feed.await_bypass(&rig);
    Feed::finish(&[&feed], [subscriber]);
}

#[test]
fn a_source_that_fails_the_reverse_path_filter_is_not_delivered() {
    let (rig, [group, _]) = (rig(), groups(1));
    rig.add_second_link();
    rig.server.sysctl("net.ipv4.conf.all.rp_filter", "1");
    let subscriber = subscribe(&rig, Some(AUTO), &[(group, FIRST)]);
    let (mut feed, mut astray) = (Feed::new(&rig, 0, group, FIRST), Feed::new(&rig, 1, group, FIRST));
    // It leaves by the first link, with the address of the second.
    let socket = rig.client.run(|| std::net::UdpSocket::bind("198.18.1.1:0")).unwrap();
    socket2::SockRef::from(&socket).bind_device(Some(b"client0")).unwrap();
    astray.socket = socket;
    feed.await_bypass(&rig);
    let before = rig.server.counters().get("TcpExtIPReversePathFilter");
    (0..BURST).for_each(|_| astray.send());
    assert_eq!(rig.server.counters().get("TcpExtIPReversePathFilter") - before, u64::from(BURST));
    feed.await_bypass(&rig);
    Feed::finish(&[&feed], [subscriber]);
}
