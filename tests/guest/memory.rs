//! Where the frames are. The server's NIC is on the second NUMA node, and its agent runs on the first.

use std::fs;
use std::net::UdpSocket;

use sidelane::frames::{Filter, Port};
use sidelane_testbed::{Network, eventually};
use sidelane_tests::{PATIENCE, PORT};

use crate::agent::{Agent, ZERO_COPY};
use crate::machine::rig;

/// More huge pages than a UMEM takes.
const PLENTY: u32 = 32;

fn pool(node: usize, file: &str) -> String {
    format!("/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB/{file}")
}

fn reserve(pages: [u32; 2]) {
    (0..2).for_each(|node| fs::write(pool(node, "nr_hugepages"), pages[node].to_string()).unwrap());
}

fn free() -> [u32; 2] {
    [0, 1].map(|node| fs::read_to_string(pool(node, "free_hugepages")).unwrap().trim().parse().unwrap())
}

/// The kernel's line on this process's mapping of a UMEM, if it has one.
fn umem() -> Option<String> {
    let maps = fs::read_to_string("/proc/self/numa_maps").unwrap();
    maps.lines().find(|line| line.contains("memfd:sidelane-umem")).map(Into::into)
}

#[test]
fn frames_are_on_the_nics_node_and_in_huge_pages_if_it_has_enough() {
    let rig = &rig();
    let Network { client, server } = &**rig;
    for (pages, flags, line, page_kibibytes) in [
        ([PLENTY, PLENTY], "", "frames are in huge pages", 2048),
        ([PLENTY, 4], "", "too few free huge pages", 4),
        ([0, PLENTY], "--no-huge-pages", "", 4),
    ] {
        reserve(pages);
        let agent = Agent::start(rig, server, flags, &[ZERO_COPY, line, "frames are on NUMA node 1"]);
        let mut port = server.run(|| Port::open(server.interface())).unwrap();

        // Nothing has touched the frames yet, so these are the pages that were prefaulted.
        let mapping = umem().unwrap();
        let number = |name| mapping.split(' ').find_map(|word| word.strip_prefix(name)?.parse::<u32>().ok());
        assert_eq!((number("kernelpagesize_kB="), number("N0=")), (Some(page_kibibytes), None), "{mapping}");
        let present = number("N1=").unwrap();
        assert!(present * page_kibibytes > 40 << 10, "{mapping}");
        assert_eq!(free(), [pages[0], pages[1] - if page_kibibytes == 4 { 0 } else { present }]);

        port.capture(Filter::Udp(server.address(PORT))).unwrap();
        client.run(|| UdpSocket::bind(client.address(0))?.send_to(b"placed", server.address(PORT))).unwrap();
        let has_come = || port.receive().unwrap().next_frame().is_some_and(|frame| frame[42..].starts_with(b"placed"));
        assert!(eventually(PATIENCE, has_come));

        drop((port, agent));
        assert!(eventually(PATIENCE, || free() == pages && umem().is_none()), "{:?} are free: {:?}", free(), umem());
    }
    reserve([0, 0]);
}
