//! What is read from a real kernel. The agent's tests cover freezing and thawing, which need the driver.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_linux::candidate::Connection;
use sidelane_linux::routing::{Query, Routing};
use sidelane_linux::{Error, socket};
use sidelane_testbed::{Network, eventually};

/// The server's end of a connection, and the client's.
fn connection(network: &Network) -> (TcpStream, TcpStream) {
    let listener = network.server.run(|| TcpListener::bind("0.0.0.0:0").unwrap());
    let address = network.server.address(listener.local_addr().unwrap().port());
    let peer = network.client.run(|| TcpStream::connect(address).unwrap());
    (listener.accept().unwrap().0, peer)
}

fn set<T>(socket: &TcpStream, level: i32, name: i32, value: T) {
    let pointer = (&raw const value).cast();
    // SAFETY: the pointer and the length are those of `value`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, size_of::<T>() as _) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

#[test]
fn progress_counts_what_the_application_did_and_not_what_arrived() {
    let network = Network::new();
    let (mut ours, mut peer) = connection(&network);
    peer.write_all(&[0; 100]).unwrap();
    ours.read_exact(&mut [0; 30]).unwrap();
    ours.write_all(&[0; 7]).unwrap();
    let progress = socket::progress(ours.as_fd()).unwrap();
    assert_eq!((progress.established, progress.read, progress.written), (true, 30, 7));
    assert!(progress.round_trip < Duration::from_secs(1));
    peer.shutdown(Shutdown::Write).unwrap();
    assert!(eventually(Duration::from_secs(10), || !socket::progress(ours.as_fd()).unwrap().established));
}

#[test]
fn state_that_a_lane_would_ignore_is_named() {
    let network = Network::new();
    let verdict = |prepare: &dyn Fn(&TcpStream)| {
        let (ours, _peer) = connection(&network);
        prepare(&ours);
        Connection::examine(ours.as_fd(), socket::namespace(ours.as_fd()).unwrap()).err()
    };
    let unusual = |what| Some(Error::Stay(Reason::UnusualOption, what));
    assert_eq!(verdict(&|_| {}), None);
    assert_eq!(verdict(&|socket| set(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, 10)), unusual("SO_RCVLOWAT"));
    assert_eq!(verdict(&|socket| set(socket, libc::IPPROTO_IP, libc::IP_OPTIONS, [1u8; 4])), unusual("IP_OPTIONS"));
    assert_eq!(verdict(&|socket| socket.shutdown(Shutdown::Read).unwrap()), Some(Reason::Closing.into()));

    let keep_all = libc::sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: u32::MAX };
    let filter = libc::sock_fprog { len: 1, filter: (&raw const keep_all).cast_mut() };
    let filtered = verdict(&|socket| set(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, filter));
    assert_eq!(filtered, unusual("a socket filter"));

    // `struct tcp_md5sig`: the peer's address, and after 128 bytes the flags, the key's length and the key.
    let mut key = [0u8; 216];
    key[..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
    key[4..8].copy_from_slice(&network.client.ipv4().octets());
    key[130..132].copy_from_slice(&8u16.to_ne_bytes());
    let signed = verdict(&|socket| set(socket, libc::IPPROTO_TCP, libc::TCP_MD5SIG, key));
    assert_eq!(signed, unusual("TCP-MD5, TCP-AO or other attached state"));

    network.client.sysctl("net.ipv4.tcp_ecn", "1");
    assert_eq!(verdict(&|_| {}), unusual("ECN"));
}

#[test]
fn a_path_follows_gateways_rules_and_the_routes_mtu() {
    let network = Network::new();
    let server = &network.server;
    for line in [
        "neighbour add 198.18.0.10 dev server0 lladdr 2:0:0:0:0:10",
        "neighbour add fd00:18::20 dev server0 lladdr 2:0:0:0:0:20",
        "route add 198.19.0.0/16 via 198.18.0.10 mtu 1300",
        "route add 198.19.0.0/16 via inet6 fd00:18::20 dev server0 table 7",
        "rule add fwmark 7 lookup 7",
        "rule add uidrange 1000-1000 lookup 7",
        "rule add ipproto udp dport 53 lookup 7",
    ] {
        server.ip(line);
    }
    let mut routing = server.run(|| Routing::open().unwrap());
    let mut way = |remote: &str, user, mark| {
        let flow = Flow::new(Protocol::Udp, "0.0.0.0:9".parse().unwrap(), remote.parse().unwrap());
        let route = routing.route(&Query { flow, user, mark, traffic_class: 0, device: 0 }).unwrap();
        assert_eq!(route.flow.local(), server.address(9));
        routing.path(&route).map(|path| (path.next_hop[5], path.mtu)).unwrap()
    };
    assert_eq!(way("198.19.0.1:80", 0, 0), (0x10, 1300));
    let ruled = [way("198.19.0.1:80", 0, 7), way("198.19.0.1:80", 1000, 0), way("198.19.0.1:53", 0, 0)];
    assert_eq!(ruled, [(0x20, 1500); 3]);
}
