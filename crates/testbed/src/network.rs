//! The veth pair between two hosts.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use crate::{Host, eventually};

/// The shape of the link. Its offloads stay at their defaults, as a container's do.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// Receive and transmit queues at each end.
    pub queues: u32,
    /// The MTU at each end.
    pub mtu: u32,
}

impl Default for Link {
    fn default() -> Self {
        Self { queues: 1, mtu: 1500 }
    }
}

/// Two hosts and the link between them. They differ only in their addresses and CPUs.
pub struct Network {
    /// 198.18.0.1 and fd00:18::1.
    pub client: Host,
    /// 198.18.0.2 and fd00:18::2.
    pub server: Host,
}

impl Network {
    /// A network with one queue and an MTU of 1,500.
    #[expect(clippy::new_without_default, reason = "it needs root, which a default value should not")]
    pub fn new() -> Self {
        Self::with(Link::default())
    }

    /// One host with no link, on which both ends talk over the loopback interface.
    pub fn local() -> Self {
        let client = Host::new(1, "none").local(1);
        Self { server: client.local(2), client }
    }

    /// A network with the given link, which is up and ready on return.
    pub fn with(Link { queues, mtu }: Link) -> Self {
        let end = |host: &Host, index: u32| {
            let (name, namespace) = (host.interface(), host.namespace_path());
            format!("name {name} netns {namespace} index {index} mtu {mtu} numtxqueues {queues} numrxqueues {queues}")
        };
        // Where both ends have the same index, the kernel takes up to a second to notice the carrier.
        Self::wired_by(|client, server| {
            client.ip(&format!("link add {} type veth peer {}", end(client, 11), end(server, 12)));
        })
    }

    /// A network on a link of the caller's making: `wire` gives the client and the server each its
    /// [`interface`](Host::interface).
    pub fn wired_by(wire: impl FnOnce(&Host, &Host)) -> Self {
        let (client, server) = (Host::new(1, "client0"), Host::new(2, "server0"));
        wire(&client, &server);
        let network = Self { client, server };
        network.bring_up(0, [network.client.interface(), network.server.interface()]);
        network
    }

    /// Adds `client1` and `server1`, with the indices 21 and 22, in 198.18.1.0/24 and fd00:18:1::/64.
    pub fn add_second_link(&self) {
        let namespace = self.server.namespace_path();
        self.client.ip(&format!("link add client1 index 21 type veth peer server1 index 22 netns {namespace}"));
        self.bring_up(1, ["client1", "server1"]);
    }

    fn bring_up(&self, subnet: u8, names: [&str; 2]) {
        let ends = || [&self.client, &self.server].into_iter().zip(names);
        for (host, name) in ends() {
            let (mut ipv4, mut ipv6) = (host.ipv4().octets(), host.ipv6().octets());
            (ipv4[2], ipv6[5]) = (subnet, subnet);
            host.ip(&format!("address add {}/24 dev {name}", IpAddr::from(ipv4)));
            // An interface whose MTU is below 1,280 has no IPv6.
            if host.run(|| Path::new("/proc/sys/net/ipv6/conf").join(name).exists()) {
                host.sysctl(&format!("net.ipv6.conf.{name}.accept_dad"), "0");
                host.sysctl(&format!("net.ipv6.conf.{name}.router_solicitations"), "0");
                host.ip(&format!("address add {}/64 dev {name} nodad", IpAddr::from(ipv6)));
            }
            host.ip(&format!("link set {name} up"));
        }
        for (host, name) in ends() {
            let up = || host.ip(&format!("link show {name}")).contains("state UP");
            assert!(eventually(Duration::from_secs(10), up), "{name} did not come up");
        }
    }
}
