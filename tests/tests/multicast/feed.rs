//! Senders and subscribers.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use sidelane_testbed::{Process, eventually};
use sidelane_tests::{PORT, Rig};
use socket2::{Domain, Socket, Type};

/// The indices of the first link's ends, and of the second's: the client's, then the server's.
pub const FIRST: (u32, u32) = (11, 12);
pub const SECOND: (u32, u32) = (21, 22);
pub const BURST: u32 = 100;
pub const PATIENCE: Duration = Duration::from_secs(10);

pub fn groups(number: u8) -> [IpAddr; 2] {
    [Ipv4Addr::new(239, 18, number, 1).into(), Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0x18, number.into(), 1).into()]
}

pub fn rig() -> Rig {
    Rig::new().with_program("subscriber")
}

/// A plain sender of numbered datagrams.
pub struct Feed {
    pub socket: UdpSocket,
    pub group: SocketAddr,
    pub number: u8,
    pub sent: u32,
}

impl Feed {
    pub fn new(rig: &Rig, number: u8, group: IpAddr, link: (u32, u32)) -> Self {
        let group = SocketAddr::new(group, PORT);
        let socket = rig.client.run(|| Socket::new(Domain::for_address(group), Type::DGRAM, None)).unwrap();
        match group {
            SocketAddr::V4(_) => socket.set_multicast_if_v4(&Ipv4Addr::new(198, 18, u8::from(link == SECOND), 1)),
            SocketAddr::V6(_) => socket.set_multicast_if_v6(link.0),
        }
        .unwrap();
        Self { socket: socket.into(), group, number, sent: 0 }
    }

    pub fn send_at_once(&mut self) {
        self.socket.send_to(&[&[self.number][..], &self.sent.to_be_bytes()].concat(), self.group).unwrap();
        self.sent += 1;
    }

    pub fn send(&mut self) {
        self.send_at_once();
        sleep(Duration::from_micros(100));
    }

    /// Has the subscribers be busy for 100 ms (`w`), or start a process (`s`).
    pub fn order(&self, order: u8) {
        self.socket.send_to(&[order], self.group).unwrap();
    }

    /// How many datagrams of its family the server's IP layer has seen for any group, and how many have been read there.
    pub fn counted(&self, rig: &Rig) -> [u64; 2] {
        let counters = rig.server.counters();
        match self.group {
            SocketAddr::V4(_) => ["IpExtInMcastPkts", "UdpInDatagrams"],
            SocketAddr::V6(_) => ["Ip6InMcastPkts", "Udp6InDatagrams"],
        }
        .map(|name| counters.get(name))
    }

    /// Sends a burst, and returns whether the server's IP layer saw less than a tenth of it.
    pub fn is_bypassed(&mut self, rig: &Rig) -> bool {
        let [before, _] = self.counted(rig);
        (0..BURST).for_each(|_| self.send());
        self.counted(rig)[0] - before < u64::from(BURST / 10)
    }

    #[track_caller]
    pub fn await_bypass(&mut self, rig: &Rig) {
        assert!(eventually(PATIENCE, || self.is_bypassed(rig)), "{} is not bypassed: {}", self.group, rig.status(""));
    }

    /// Ends the subscribers, which must have had all of these feeds and no other.
    #[track_caller]
    pub fn finish(feeds: &[&Self], subscribers: impl IntoIterator<Item = Process>) {
        feeds[0].socket.send_to(&[], feeds[0].group).unwrap();
        let counts: Vec<_> = feeds.iter().map(|feed| format!("{}: {}", feed.number, feed.sent)).collect();
        for subscriber in subscribers {
            assert_eq!(subscriber.wait().success().stdout, format!("joined\n{{{}}}\n", counts.join(", ")));
        }
    }
}

/// Starts a subscriber, which is plain if it has no flags for the launcher.
pub fn subscribe<G: Display>(rig: &Rig, flags: Option<&str>, groups: &[(G, (u32, u32))]) -> Process {
    let word = |(group, link): &(G, (u32, u32))| format!("{group}%{}", link.1);
    let line = format!("./subscriber {PORT} {}", groups.iter().map(word).collect::<Vec<_>>().join(" "));
    let mut process = match flags {
        Some(flags) => rig.launch(&rig.server, flags, &line),
        None => rig.start(&rig.server, &line),
    };
    process.await_output("joined");
    process
}

/// Waits until so many of the server's sockets are in lanes. It sends nothing.
#[track_caller]
pub fn await_members(rig: &Rig, count: usize) {
    let members = || {
        let report: Value = serde_json::from_str(&rig.status("--json")).unwrap();
        let sockets = report["processes"].as_array().unwrap().iter().flat_map(|it| it["sockets"].as_array().unwrap());
        sockets.filter(|socket| socket["reason"].is_null()).count()
    };
    assert!(eventually(PATIENCE, || members() == count), "not {count} sockets in lanes: {}", rig.status(""));
}
