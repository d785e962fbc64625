//! Groups with several processes, interfaces and a firewall. The differential suite has what one process can show.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use sidelane_testbed::{Network, Process, eventually};
use sidelane_tests::{AUTO, LATENCY, PORT, Rig, Tracer, agent_pid};
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

/// The indices of the first link's ends, and of the second's: the client's, then the server's.
const FIRST: (u32, u32) = (11, 12);
const SECOND: (u32, u32) = (21, 22);
const BURST: u32 = 100;
const PATIENCE: Duration = Duration::from_secs(10);

fn groups(number: u8) -> [IpAddr; 2] {
    [Ipv4Addr::new(239, 18, 0, number).into(), Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0x18, number.into()).into()]
}

fn rig() -> Rig {
    Rig::new().with_program("subscriber")
}

/// A plain sender of numbered datagrams.
struct Feed {
    socket: UdpSocket,
    group: SocketAddr,
    number: u8,
    sent: u32,
}

impl Feed {
    fn new(rig: &Rig, number: u8, group: IpAddr, link: (u32, u32)) -> Self {
        let group = SocketAddr::new(group, PORT);
        let socket = rig.client.run(|| Socket::new(Domain::for_address(group), Type::DGRAM, None)).unwrap();
        match group {
            SocketAddr::V4(_) => socket.set_multicast_if_v4(&Ipv4Addr::new(198, 18, u8::from(link == SECOND), 1)),
            SocketAddr::V6(_) => socket.set_multicast_if_v6(link.0),
        }
        .unwrap();
        Self { socket: socket.into(), group, number, sent: 0 }
    }

    fn send(&mut self) {
        self.socket.send_to(&[&[self.number][..], &self.sent.to_be_bytes()].concat(), self.group).unwrap();
        self.sent += 1;
        sleep(Duration::from_micros(200));
    }

    /// Sends a burst, and returns whether the server's IP layer saw less than a tenth of it.
    fn is_bypassed(&mut self, rig: &Rig) -> bool {
        let name = if self.group.is_ipv4() { "IpExtInMcastPkts" } else { "Ip6InMcastPkts" };
        let before = rig.server.counters().get(name);
        (0..BURST).for_each(|_| self.send());
        rig.server.counters().get(name) - before < u64::from(BURST / 10)
    }

    #[track_caller]
    fn await_bypass(&mut self, rig: &Rig) {
        assert!(eventually(PATIENCE, || self.is_bypassed(rig)), "{} is not bypassed", self.group);
    }

    /// Ends the subscribers, which must have had all of these feeds and no other.
    #[track_caller]
    fn finish(feeds: &[&Self], subscribers: impl IntoIterator<Item = Process>) {
        // Nothing orders the end after the datagrams of another interface.
        sleep(Duration::from_millis(100));
        feeds[0].socket.send_to(&[], feeds[0].group).unwrap();
        let counts: Vec<_> = feeds.iter().map(|feed| format!("{}: {}", feed.number, feed.sent)).collect();
        for subscriber in subscribers {
            assert_eq!(subscriber.wait().success().stdout, format!("joined\n{{{}}}\n", counts.join(", ")));
        }
    }
}

/// Starts a subscriber, which is plain if it has no flags for the launcher.
fn subscribe(rig: &Rig, flags: Option<&str>, groups: &[(IpAddr, (u32, u32))]) -> Process {
    let groups: Vec<_> = groups.iter().map(|(group, link)| format!("{group}%{}", link.1)).collect();
    let line = format!("./subscriber {PORT} {}", groups.join(" "));
    let mut process = match flags {
        Some(flags) => rig.launch(&rig.server, flags, &line),
        None => rig.start(&rig.server, &line),
    };
    process.await_output("joined");
    process
}

/// Opens a plain socket on the feed's port, and checks that within 100 ms it gets every datagram.
#[track_caller]
fn arrive_late(rig: &Rig, feed: &mut Feed, joins: bool) -> Socket {
    let socket = rig.server.run(|| Socket::new(Domain::for_address(feed.group), Type::DGRAM, None)).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.set_nonblocking(true).unwrap();
    let any = if feed.group.is_ipv4() { IpAddr::from([0u8; 4]) } else { IpAddr::from([0u8; 16]) };
    socket.bind(&SocketAddr::new(any, PORT).into()).unwrap();
    match feed.group.ip() {
        _ if !joins => {}
        IpAddr::V4(group) => socket.join_multicast_v4_n(&group, &InterfaceIndexOrAddress::Index(FIRST.1)).unwrap(),
        IpAddr::V6(group) => socket.join_multicast_v6(&group, FIRST.1).unwrap(),
    }
    let (socket, arrived) = (UdpSocket::from(socket), Instant::now());
    let mut hears_next = || {
        let mut datagram = [0; 5];
        feed.send();
        socket.recv(&mut datagram).is_ok() && datagram[1..] == (feed.sent - 1).to_be_bytes()
    };
    while let (waited, false) = (arrived.elapsed(), hears_next()) {
        assert!(waited < Duration::from_millis(100), "the plain socket has had nothing for {waited:?}");
    }
    println!("noticed after {:?}", arrived.elapsed());
    assert!((0..BURST).all(|_| hears_next()));
    socket.into()
}

#[test]
fn a_plain_latecomer_is_noticed_and_the_group_is_bypassed_again_when_it_leaves() {
    let rig = rig();
    for (group, profile) in groups(1).into_iter().flat_map(|group| [(group, LATENCY), (group, AUTO)]) {
        let (subscriber, mut feed) =
            (subscribe(&rig, Some(profile), &[(group, FIRST)]), Feed::new(&rig, 0, group, FIRST));
        for joins in [true, false] {
            feed.await_bypass(&rig);
            drop(arrive_late(&rig, &mut feed, joins));
        }
        feed.await_bypass(&rig);
        Feed::finish(&[&feed], [subscriber]);
    }
}

#[test]
fn a_stopped_subscriber_keeps_nothing_from_a_latecomer_and_loses_nothing() {
    let (rig, [group, _]) = (rig(), groups(1));
    let (subscriber, mut feed) = (subscribe(&rig, Some(LATENCY), &[(group, FIRST)]), Feed::new(&rig, 0, group, FIRST));
    feed.await_bypass(&rig);
    subscriber.signal(Signal::STOP);
    let _latecomer = arrive_late(&rig, &mut feed, true);
    subscriber.signal(Signal::CONT);
    (0..BURST).for_each(|_| feed.send());
    Feed::finish(&[&feed], [subscriber]);
}

#[test]
fn a_latecomer_is_noticed_while_the_agents_event_loop_is_held_up() {
    let (rig, [group, _]) = (rig(), groups(1));
    let (subscriber, mut feed) = (subscribe(&rig, Some(LATENCY), &[(group, FIRST)]), Feed::new(&rig, 0, group, FIRST));
    feed.await_bypass(&rig);
    // Unlike a signal, a tracer stops a single thread, as a wait for one of the kernel's locks does.
    let tracer = Tracer::seize(agent_pid(&rig.server).unwrap());
    let _latecomer = arrive_late(&rig, &mut feed, true);
    drop(tracer);
    (0..BURST).for_each(|_| feed.send());
    Feed::finish(&[&feed], [subscriber]);
}

#[test]
fn accelerated_and_plain_subscribers_each_get_everything() {
    let rig = rig();
    for (group, third) in groups(1).into_iter().zip([None, Some(AUTO)]) {
        let subscribers = [Some(LATENCY), Some(LATENCY), third].map(|flags| subscribe(&rig, flags, &[(group, FIRST)]));
        let mut feed = Feed::new(&rig, 0, group, FIRST);
        assert!((0..10).all(|_| !feed.is_bypassed(&rig)));
        Feed::finish(&[&feed], subscribers);
    }
}

fn add_second_link(rig: &Rig) {
    let (near, far) = SECOND;
    let namespace = rig.server.namespace_path();
    rig.client.ip(&format!("link add client1 index {near} type veth peer server1 index {far} netns {namespace}"));
    for (host, name, number) in [(&rig.client, "client1", 1), (&rig.server, "server1", 2)] {
        host.sysctl(&format!("net.ipv6.conf.{name}.accept_dad"), "0");
        host.ip(&format!("address add 198.18.1.{number}/24 dev {name}"));
        host.ip(&format!("address add fd00:18:1::{number}/64 dev {name} nodad"));
        host.ip(&format!("link set {name} up"));
    }
    for (host, name) in [(&rig.client, "client1"), (&rig.server, "server1")] {
        assert!(eventually(PATIENCE, || host.ip(&format!("link show {name}")).contains("state UP")));
    }
}

#[test]
fn feeds_on_two_interfaces_are_both_bypassed_with_a_socket_each() {
    let rig = rig();
    add_second_link(&rig);
    for (a, b) in groups(1).into_iter().zip(groups(2)) {
        let subscribers = [(a, FIRST), (b, SECOND)].map(|group| subscribe(&rig, Some(LATENCY), &[group]));
        let mut feeds = [Feed::new(&rig, 0, a, FIRST), Feed::new(&rig, 1, b, SECOND)];
        feeds.iter_mut().for_each(|feed| feed.await_bypass(&rig));
        assert!(feeds[0].is_bypassed(&rig));
        feeds.iter().zip(subscribers).for_each(|(feed, subscriber)| Feed::finish(&[feed], [subscriber]));
    }
}

#[test]
fn one_socket_gets_all_of_two_interfaces_and_the_first_is_bypassed() {
    let rig = rig();
    add_second_link(&rig);
    for (a, b) in groups(1).into_iter().zip(groups(2)) {
        let subscriber = subscribe(&rig, Some(LATENCY), &[(a, FIRST), (b, SECOND)]);
        let (mut a, mut b) = (Feed::new(&rig, 0, a, FIRST), Feed::new(&rig, 1, b, SECOND));
        a.await_bypass(&rig);
        (0..1000).for_each(|_| [&mut a, &mut b].into_iter().for_each(Feed::send));
        assert!(a.is_bypassed(&rig));
        Feed::finish(&[&a, &b], [subscriber]);
    }
}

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
    add_second_link(&rig);
    let flags = format!("{LATENCY} --exclude-interface {}", rig.server.interface());
    let subscriber = subscribe(&rig, Some(&flags), &[(a, FIRST), (b, SECOND)]);
    let (mut a, mut b) = (Feed::new(&rig, 0, a, FIRST), Feed::new(&rig, 1, b, SECOND));
    assert!((0..10).all(|_| !a.is_bypassed(&rig)));
    b.await_bypass(&rig);
    assert!(!a.is_bypassed(&rig) && !rig.server.is_attached());
    Feed::finish(&[&a, &b], [subscriber]);
}

#[test]
fn a_container_on_a_macvlan_gets_the_feed_of_the_interface_below() {
    for group in groups(9) {
        let (rig, spare) = (rig(), Network::new());
        let (container, index, namespace) = (&spare.client, 31, spare.client.namespace_path());
        rig.server.ip(&format!("link add name inner index {index} link server0 netns {namespace} type macvlan"));
        container.ip("link set inner up");
        container.ip("address add 198.18.0.9/24 dev inner");
        container.ip("address flush dev client0");
        // Another group with the same Ethernet address is no cause.
        let twin = if group.is_ipv4() { "239.146.0.9" } else { "ff16::18:9" };
        let ours = subscribe(&rig, Some(LATENCY), &[(group, FIRST), (twin.parse().unwrap(), FIRST)]);
        let mut feed = Feed::new(&rig, 1, group, FIRST);
        feed.await_bypass(&rig);

        let theirs = container.run(|| UdpSocket::bind(feed.group)).unwrap();
        match group {
            IpAddr::V4(group) => theirs.join_multicast_v4(&group, &Ipv4Addr::new(198, 18, 0, 9)).unwrap(),
            IpAddr::V6(group) => theirs.join_multicast_v6(&group, index).unwrap(),
        }
        theirs.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
        let mut hears_next = || {
            feed.send();
            theirs.recv(&mut [0; 5]).is_ok()
        };
        assert!(eventually(PATIENCE, &mut hears_next), "the container gets nothing of {group}");
        theirs.set_read_timeout(Some(PATIENCE)).unwrap();
        assert!((0..500).all(|_| hears_next()));

        drop(theirs);
        feed.await_bypass(&rig);
        Feed::finish(&[&feed], [ours]);
    }
}
