//! A multicast feed, on a named NIC.

use std::net::UdpSocket;
use std::thread::sleep;
use std::time::Duration;

use sidelane_testbed::eventually;
use sidelane_tests::{AUTO, PORT};

use crate::agent::Agent;
use crate::machine::{attribute, rig};

const GROUP: &str = "239.18.0.1";

#[test]
fn the_kernel_is_spared_until_a_plain_subscriber_comes() {
    let rig = &rig();
    let _agent = Agent::start(rig, &rig.server, "", &[]);
    let line = format!("subscriber {PORT} {GROUP}%{}", attribute(&rig.server, rig.server.interface(), "ifindex"));
    let mut subscribers = [0; 2].map(|_| rig.launch(&rig.server, AUTO, &line));
    subscribers.iter_mut().for_each(|subscriber| subscriber.await_output("joined"));
    // Attaching has reset the link.
    let echo = rig.server.run(|| UdpSocket::bind(rig.server.address(0))).unwrap();
    echo.set_read_timeout(Some(Duration::from_millis(100))).unwrap();

    let (feed, mut sent) = (rig.client.run(|| UdpSocket::bind(rig.client.address(0))).unwrap(), 0_u32);
    let arrives = || feed.send_to(b"?", echo.local_addr().unwrap()).and_then(|_| echo.recv(&mut [0])).is_ok();
    assert!(eventually(Duration::from_secs(30), arrives));
    let mut seen_of_a_burst = |name| {
        let before = rig.server.counters().get(name);
        for _ in 0..50 {
            feed.send_to(&[&[0][..], &sent.to_be_bytes()].concat(), (GROUP, PORT)).unwrap();
            sent += 1;
            sleep(Duration::from_millis(2));
        }
        sleep(Duration::from_millis(100));
        rig.server.counters().get(name) - before
    };
    let is_spared = eventually(Duration::from_secs(60), || seen_of_a_burst("IpExtInMcastPkts") == 0);
    assert!(is_spared, "{}", rig.status(""));
    let plain = rig.server.run(|| {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
        let any = std::net::SocketAddr::from(([0; 4], PORT));
        socket.set_reuse_address(true).and(socket.set_nonblocking(true)).and(socket.bind(&any.into())).unwrap();
        // Under XDP each datagram is charged a page.
        socket.set_recv_buffer_size(1 << 20).unwrap();
        UdpSocket::from(socket)
    });
    assert_eq!(seen_of_a_burst("UdpInDatagrams"), 0);
    assert_eq!(std::iter::from_fn(|| plain.recv(&mut [0; 5]).ok()).count(), 50);
    feed.send_to(&[], (GROUP, PORT)).unwrap();
    for subscriber in subscribers {
        assert_eq!(subscriber.wait().success().stdout, format!("joined\n{{0: {sent}}}\n"));
    }
}
