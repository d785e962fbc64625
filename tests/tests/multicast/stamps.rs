//! The times that a NIC takes. No virtual one takes any, so a frame is given to the ingress programs with its time.

use std::io::Read;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use sidelane::Mode;
use sidelane_testbed::eventually;
use sidelane_tests::{LATENCY, PORT, Rig};
use socket2::{Domain, Socket, Type};

use crate::feed::{FIRST, PATIENCE, groups};

/// It answers each datagram with the hardware time that `SO_TIMESTAMPING` gave for it.
const SERVER: &str = "
import socket, struct, sys
s = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
s.setsockopt(socket.SOL_SOCKET, 37, 4 | 64)
s.setsockopt(socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(sys.argv[2]) + socket.inet_aton('198.18.0.2'))
s.bind(('', int(sys.argv[1])))
while True:
    _, control, _, peer = s.recvmsg(9, 256)
    s.sendto(repr([struct.unpack('6q', data) for _, _, data in control]).encode(), peer)
";

#[test]
fn a_socket_in_a_lane_gets_the_time_that_the_nic_took() {
    for mode in [Mode::Tc, Mode::Copy] {
        let (rig, [group, _]) = (Rig::new().in_mode(mode), groups(1));
        rig.write("server.py", SERVER);
        let _server = rig.serve(LATENCY, &format!("python3 server.py {PORT} {group}"));
        let peer = rig.client.run(|| UdpSocket::bind(rig.client.address(0))).unwrap();
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        // The frames that are captured would lack their checksum.
        // SAFETY: the value is an `int`.
        unsafe { libc::setsockopt(peer.as_raw_fd(), libc::SOL_SOCKET, libc::SO_NO_CHECK, [1i32].as_ptr().cast(), 4) };
        let answer = || {
            let mut text = [0; 99];
            peer.recv(&mut text).map(|len| String::from_utf8_lossy(&text[..len]).into_owned()).unwrap()
        };
        for to in [SocketAddr::new(group, PORT), rig.server.address(PORT)] {
            let every_frame = Some(i32::from((libc::ETH_P_ALL as u16).to_be()).into());
            let mut tap = rig.client.run(|| Socket::new(Domain::PACKET, Type::RAW, every_frame)).unwrap();
            let mut ask = || {
                let mut frame = [0; 1500];
                assert_eq!(peer.send_to(b"when", to).map(|_| answer()).unwrap(), "[]");
                let mut frames =
                    std::iter::repeat_with(|| tap.read(&mut frame).map(|len| frame[..len].to_vec()).unwrap());
                frames.find(|frame| frame.ends_with(b"when")).unwrap()
            };
            let read_from_kernel = || rig.server.counters().get("UdpInDatagrams");
            assert!(eventually(PATIENCE, || {
                let before = read_from_kernel();
                (0..50).for_each(|_| drop(ask()));
                read_from_kernel() == before
            }));
            let (redirected, frame) = (rig.server.redirected(), ask());
            if mode == Mode::Copy && !to.ip().is_multicast() {
                // The XDP program asks the driver itself, and no test can give that a time.
                assert_eq!(rig.server.redirected(), redirected + 1);
                continue;
            }
            rig.server.offer_stamped(&frame, FIRST.1, 1_700_000_000_123_456_789);
            assert_eq!(answer(), "[(0, 0, 0, 0, 1700000000, 123456789)]", "to {to} in {mode} mode");
        }
        rig.assert_mode();
    }
}
