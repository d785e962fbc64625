//! The frame level as the only wire between two Linux hosts, which keep their offloads and judge every frame.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::thread;

use sidelane::Mode;
use sidelane_testbed::{Host, PATIENCE, Signal, patient};
use sidelane_tests::{Middle, Rig, duplex, random_bytes};

/// Runs `work` while `sidelane bounce` joins the hosts, and asserts that neither it nor they refused a frame.
#[track_caller]
fn across(mode: Mode, prepare: impl FnOnce(&Rig, &Host), work: impl FnOnce(&Rig)) {
    let (rig, Middle(middle)) = Rig::around(Middle::between);
    let rig = rig.in_mode(mode);
    prepare(&rig, &middle);
    let mut bouncer = rig.start(&middle, "./sidelane bounce near far --all --json");
    bouncer.await_output(&format!("bouncing frames in {mode} mode"));
    work(&rig);
    bouncer.signal(Signal::INT);
    let report: serde_json::Value = serde_json::from_str(&bouncer.wait().success().stdout).unwrap();
    assert_eq!(report["dropped"], 0, "{report}");
    for counters in [&rig.client, &rig.server].map(Host::counters) {
        let errors = ["IpInHdrErrors", "IpExtInTruncatedPkts", "Ip6InTruncatedPkts", "TcpInErrs"];
        for name in errors.into_iter().chain(["UdpInErrors", "Udp6InErrors"]) {
            assert_eq!(counters.get(name), 0, "{name}");
        }
    }
}

fn set_option(socket: &impl AsRawFd, (level, name): (i32, i32), value: &[u8]) {
    // SAFETY: the pointer and the length are those of `value`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _) };
    assert_eq!(result, 0, "{}", io::Error::last_os_error());
}

/// Echoes 2 MB over a connection that `adjust` has seen, and then sends datagrams, alone and merged.
fn exchange(rig: &Rig, server: IpAddr, adjust: impl Fn(&TcpStream)) {
    let listener = rig.server.run(|| TcpListener::bind((server, 0)).unwrap());
    let address = listener.local_addr().unwrap();
    let stream = patient(rig.client.run(|| TcpStream::connect_timeout(&address, PATIENCE).unwrap()));
    adjust(&stream);
    let accepted = patient(listener.accept().unwrap().0);
    let echo = thread::spawn(move || io::copy(&mut &accepted, &mut &accepted).unwrap());
    let len = duplex(&stream, 100_000, |read| read < 2_000_000).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(echo.join().unwrap(), len as u64);

    let receiver = rig.server.run(|| UdpSocket::bind((server, 0)).unwrap());
    let sender = rig.client.run(|| UdpSocket::bind(SocketAddr::new(stream.local_addr().unwrap().ip(), 0)).unwrap());
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    set_option(&sender, (libc::SOL_UDP, libc::UDP_SEGMENT), &701i32.to_ne_bytes());
    for bytes in [1, 700, 702, 20_000].map(random_bytes) {
        sender.send_to(&bytes, receiver.local_addr().unwrap()).unwrap();
        for datagram in bytes.chunks(701) {
            let mut buffer = [0; 2048];
            let len = receiver.recv(&mut buffer).unwrap();
            assert_eq!(&buffer[..len], datagram);
        }
    }
}

fn exchange_plainly(rig: &Rig) {
    exchange(rig, rig.server.ipv4().into(), |_| ());
    exchange(rig, rig.server.ipv6().into(), |_| ());
}

#[test]
fn what_a_sender_left_to_its_nic_is_done() {
    for mode in [Mode::Tc, Mode::Copy] {
        across(mode, |_, _| (), exchange_plainly);
    }
}

#[test]
fn what_gro_has_merged_is_split_again() {
    let prepare = |rig: &Rig, middle: &Host| {
        for (host, side) in [(&rig.client, "near"), (&rig.server, "far")] {
            host.ethtool(&format!("-K {} tx off", host.interface()));
            middle.ethtool(&format!("-K {side} gro on rx-udp-gro-forwarding on"));
        }
    };
    across(Mode::Tc, prepare, exchange_plainly);
}

#[test]
fn packets_with_ip_options_are_finished_too() {
    let work = |rig: &Rig| {
        let (ipv4, ipv6) = ((libc::IPPROTO_IP, libc::IP_OPTIONS), (libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS));
        exchange(rig, rig.server.ipv4().into(), |stream| set_option(stream, ipv4, &[1, 1, 1, 0]));
        exchange(rig, rig.server.ipv6().into(), |stream| set_option(stream, ipv6, &[0, 0, 1, 4, 0, 0, 0, 0]));
    };
    across(Mode::Tc, |_, _| (), work);
}

#[test]
fn so_are_those_in_a_tunnel() {
    for (outer, checksum) in [("198.18.0.", "udpcsum"), ("198.18.0.", "noudpcsum"), ("fd00:18::", "")] {
        let prepare = |rig: &Rig, _: &Host| {
            for (host, own, other) in [(&rig.client, 1, 2), (&rig.server, 2, 1)] {
                let tunnel = format!("vxlan id 7 dstport 4789 remote {outer}{other} {checksum}");
                host.ip(&format!("link add tunnel up mtu 1400 type {tunnel}"));
                host.ip(&format!("address add 198.18.7.{own}/24 dev tunnel"));
                host.ip(&format!("address add fd00:7::{own}/64 dev tunnel nodad"));
            }
        };
        let work = |rig: &Rig| {
            for server in ["198.18.7.2", "fd00:7::2"] {
                exchange(rig, server.parse().unwrap(), |_| ());
            }
        };
        across(Mode::Tc, prepare, work);
    }
}
