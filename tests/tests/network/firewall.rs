//! The host's firewall keeps its say.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use sidelane_testbed::{Host, eventually};
use sidelane_tests::{EAGER, Echoes, PATIENCE, PORT, Pair, Rig, UdpClient, duplex};

use crate::serve;

/// How long silence must last to count.
const SILENCE: Duration = Duration::from_millis(300);

fn filter(host: &Host, hook: &str, policy: &str, rules: &str) {
    host.nft(&format!(
        "table inet test {{ chain {hook} {{ type filter hook {hook} priority 0; policy {policy}; {rules}; }}; }}"
    ));
}

#[test]
fn a_closed_port_stays_closed() {
    let rig = Rig::new();
    filter(&rig.server, "input", "accept", &format!("meta l4proto {{ tcp, udp }} th dport {} drop", PORT + 1));
    let (rig, _open) = serve(rig);
    let _closed = rig.mirror(EAGER, PORT + 1, "");
    let mut pair = rig.bypassing(PORT);

    let closed = rig.server.address(PORT + 1);
    let attempt = rig.client.run(|| TcpStream::connect_timeout(&closed, SILENCE));
    assert_eq!(attempt.unwrap_err().kind(), ErrorKind::TimedOut);
    let mut udp = UdpClient::new(&rig.client, closed);
    assert!((0..30).all(|_| !udp.is_echoed(10, SILENCE / 30)));
    pair.await_bypass(&rig.server);
}

#[test]
fn a_peer_that_is_admitted_at_one_address_stays_shut_out_at_another() {
    let rig = Rig::new();
    let (closed, open) = (rig.server.address(PORT), SocketAddr::from(([198, 18, 0, 77], PORT)));
    rig.server.ip(&format!("address add {}/24 dev {}", open.ip(), rig.server.interface()));
    let [admitted, stranger] = [(); 2].map(|()| rig.client.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
    let port = admitted.local_addr().unwrap().port();
    filter(&rig.server, "input", "accept", &format!("ip daddr {} udp sport {port} drop", closed.ip()));
    let (rig, _server) = serve(rig);
    let is_echoed = |socket: &UdpSocket, to, limit| {
        socket.set_read_timeout(Some(limit)).and_then(|()| socket.send_to(b"x", to)).unwrap();
        socket.recv(&mut [0]).is_ok()
    };
    // The same exchanges get a peer steered that is admitted at the address which the replies come from.
    let is_steered = eventually(PATIENCE, || {
        assert!((0..50).all(|_| is_echoed(&admitted, open, PATIENCE)));
        let before = rig.server.counters().get("UdpInDatagrams");
        assert!((0..50).all(|_| is_echoed(&stranger, closed, PATIENCE)));
        rig.server.counters().get("UdpInDatagrams") == before
    });
    assert!(is_steered);
    assert!((0..30).all(|_| !is_echoed(&admitted, closed, SILENCE / 30)), "a datagram passed the firewall");
}

#[test]
fn a_later_rule_stops_live_flows_until_it_is_removed() {
    let (rig, _server) = serve(Rig::new());
    let mut pair = rig.bypassing(PORT);
    for (hook, end) in [("input", "dport"), ("output", "sport")] {
        filter(&rig.server, hook, "accept", &format!("meta l4proto {{ tcp, udp }} th {end} {PORT} drop"));
        thread::sleep(SILENCE);
        let mut stream = &pair.tcp.stream;
        stream.write_all(b"held").unwrap();
        assert!((0..30).all(|_| !pair.udp.is_echoed(10, SILENCE / 30)), "a datagram passed the {hook} hook");
        stream.set_read_timeout(Some(Duration::from_millis(1))).unwrap();
        assert_eq!(stream.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock), "{hook}");

        rig.server.nft("flush ruleset");
        let mut echo = [0; 4];
        stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.read_exact(&mut echo)).unwrap();
        assert_eq!(&echo, b"held");
        pair.await_bypass(&rig.server);
    }
}

#[test]
fn a_stateful_firewall_breaks_no_flow_before_or_after_a_hand_back() {
    let rig = Rig::new();
    // Strict: conntrack may not pick a connection up in mid-stream.
    let known = "ct state invalid drop; ct state established,related accept; meta l4proto ipv6-icmp accept";
    let new = format!("tcp dport {PORT} tcp flags syn accept; udp dport {PORT} accept");
    filter(&rig.server, "input", "drop", &format!("{known}; {new}"));
    filter(&rig.server, "output", "drop", known);
    rig.server.sysctl("net.netfilter.nf_conntrack_tcp_loose", "0");
    let (rig, server) = serve(rig);
    for ip in [rig.server.ipv4().into(), rig.server.ipv6().into()] {
        let mut pair = Pair::bypassing(&rig.client, &rig.server, SocketAddr::new(ip, PORT));
        for _ in 0..3 {
            // This takes the sequence numbers far beyond the window that conntrack last saw.
            duplex(&pair.tcp.stream, 100_000, |read| read < 2_000_000).unwrap();
            let mut change = Some(
                "table inet ration { chain c { type filter hook input priority 0; quota over 999 mbytes drop; }; }",
            );
            let before = rig.server.counters().get("TcpInSegs");
            let busy = |read| {
                change.take_if(|_| read > 100_000).inspect(|change| _ = rig.server.nft(change));
                change.is_some() || rig.server.counters().get("TcpInSegs") == before
            };
            duplex(&pair.tcp.stream, 100_000, busy).unwrap();
            rig.server.nft("delete table inet ration");
            pair.await_bypass(&rig.server);
        }
        pair.tcp.finish();
    }
    assert_eq!(server.stdout(), "ready\nended: closed\nended: closed\n");
}

#[test]
fn flows_through_nat_work_in_the_kernel() {
    let rig = Rig::new();
    let rule = format!("meta l4proto {{ tcp, udp }} th dport {} redirect to :{PORT}", PORT + 1);
    rig.server.nft(&format!("table ip test {{ chain pre {{ type nat hook prerouting priority -100; {rule}; }}; }}"));
    let (rig, _server) = serve(rig);
    let _direct = rig.bypassing(PORT);
    let mut translated = Pair::new(&rig.client, rig.server.address(PORT + 1));
    translated.assert_in_kernel(&rig.server);
    translated.tcp.echo(10);
    translated.tcp.finish();
}
