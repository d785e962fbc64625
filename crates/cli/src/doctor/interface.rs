//! What an interface and its driver offer.

use sidelane_linux::netdev::{Coalescing, Device, Program};
use sidelane_linux::routing::{Link, LinkKind};

use super::host::Access;
use super::report::{Check, Finding, counted};
use crate::is_our_program;

const LINK: Check = Check { name: "link", why: "a lane sends plain Ethernet frames straight to the device" };
const DRIVER: Check = Check {
    name: "driver",
    why: "without native XDP the kernel builds an skb for every frame before sidelane sees it",
};
const ZERO_COPY: Check = Check {
    name: "zero-copy",
    why: "without it the kernel copies every frame, and builds an skb for each one that is sent",
};
const QUEUES: Check =
    Check { name: "queues", why: "a wait polls a ring for every queue, and each queue takes locked memory" };
const MTU: Check =
    Check { name: "mtu", why: "zero-copy is used above 1,500 only if the driver can spread a packet over frames" };
const XDP: Check = Check { name: "xdp", why: "an interface takes one XDP program, and sidelane replaces none" };
const MEMLOCK: Check = Check { name: "memlock", why: "the agent locks each queue's frames in memory" };
const COALESCING: Check = Check {
    name: "coalescing",
    why: "a frame reaches its ring only after the NIC's interrupt, which coalescing holds back",
};

const MOST_QUEUES: u32 = 64;
/// Beyond this the rings shrink: see `docs/driver.md`.
const FEW_QUEUES: u32 = 4;
const USUAL_MTU: u32 = 1500;

pub fn findings(link: &Link, device: &Device, access: &Access) -> Vec<Finding> {
    let name = &link.name;
    let state = match link.kind {
        LinkKind::Other => {
            let found = "not a plain Ethernet interface, or a port of a bridge, bond or VRF";
            return vec![LINK.problem(found, "route the peers over a NIC or a veth that has its own address")];
        }
        _ if !link.up => LINK.problem("down, or without a carrier", format!("ip link set {name} up")),
        LinkKind::Nic => LINK.ok("Ethernet, up"),
        LinkKind::Veth => LINK.ok("veth, up"),
    };
    vec![
        state,
        driver(link, device),
        zero_copy(link, device),
        queues(name, device.queues),
        mtu(link, device),
        program(name, device.program.as_ref(), access),
        memlock(device.queues, access),
        coalescing(name, device.coalescing),
    ]
}

fn driver(link: &Link, device: &Device) -> Finding {
    let driver = device.driver.as_deref().unwrap_or("unnamed");
    match device.xdp {
        _ if link.kind == LinkKind::Veth => DRIVER.ok(format!("{driver}, used with generic XDP")),
        Some(features) if features.redirect => DRIVER.ok(format!("{driver}, with native XDP")),
        Some(_) => DRIVER.advice(
            format!("{driver} does not offer native XDP as it is set now"),
            "use a NIC whose driver does, such as ice, i40e, mlx5, bnxt or sfc",
        ),
        None => DRIVER.note(format!("{driver}; the kernel does not tell its XDP features")),
    }
}

fn zero_copy(link: &Link, device: &Device) -> Finding {
    match device.xdp {
        _ if link.kind == LinkKind::Veth => ZERO_COPY.note("a veth has none, so frames are copied"),
        Some(features) if features.zero_copy => ZERO_COPY.ok("offered by the driver"),
        Some(_) => ZERO_COPY.advice("not offered", "use a NIC whose driver offers it, such as ice, i40e or mlx5"),
        None => ZERO_COPY.note("unknown until the interface is attached"),
    }
}

fn queues(name: &str, queues: u32) -> Finding {
    let (found, fix) = (counted(queues as usize, "receive queue"), format!("ethtool -L {name} combined {FEW_QUEUES}"));
    match queues {
        ..=FEW_QUEUES => QUEUES.ok(found),
        _ if queues <= MOST_QUEUES => QUEUES.advice(found, fix),
        _ => QUEUES.problem(format!("{found}, and the limit is {MOST_QUEUES}"), fix),
    }
}

fn mtu(link: &Link, device: &Device) -> Finding {
    let (name, mtu) = (&link.name, link.mtu);
    if mtu > USUAL_MTU && device.xdp.is_some_and(|features| features.zero_copy && !features.zero_copy_chains) {
        MTU.advice(
            format!("{mtu}, too large for zero-copy on this driver"),
            format!("ip link set {name} mtu {USUAL_MTU}"),
        )
    } else {
        MTU.ok(mtu)
    }
}

fn program(interface: &str, program: Option<&Program>, access: &Access) -> Finding {
    let Some(Program { id, name }) = program else { return XDP.ok("no program is attached") };
    let id = id.map_or(String::new(), |id| format!(" (id {id})"));
    match (name.as_deref().map(is_our_program), access.agent.is_some()) {
        (Some(true), true) => XDP.ok(format!("the agent's program is attached{id}")),
        (Some(true), false) => XDP.problem(
            format!("one process's private agent holds the interface{id}"),
            "run `sidelane agent` and restart that process, so that they share it",
        ),
        (None, true) => XDP.note(format!("a program is attached{id}; only root can tell whether it is the agent's")),
        _ => XDP.problem(
            format!("{} is attached{id}", name.as_deref().filter(|name| !name.is_empty()).unwrap_or("another program")),
            format!("stop its owner, or: ip link set {interface} xdp off; ip link set {interface} xdpgeneric off"),
        ),
    }
}

fn memlock(queues: u32, access: &Access) -> Finding {
    let needed = sidelane_agent::needs::locked_bytes(queues).div_ceil(1 << 20);
    match access.memlock.map(|bytes| bytes >> 20) {
        _ if access.agent.is_some() || !access.missing.is_empty() => {
            MEMLOCK.note(format!("about {needed} MiB, against the agent's limit and not this user's"))
        }
        None => MEMLOCK.ok(format!("about {needed} MiB needed, and no limit")),
        Some(limit) if limit >= needed => MEMLOCK.ok(format!("about {needed} MiB needed, of {limit} MiB")),
        Some(limit) => MEMLOCK.problem(
            format!("about {needed} MiB needed, and the limit is {limit} MiB"),
            "grant CAP_IPC_LOCK, or lift the limit: LimitMEMLOCK=infinity in systemd, --ulimit memlock=-1 in Docker",
        ),
    }
}

fn coalescing(name: &str, coalescing: Option<Coalescing>) -> Finding {
    match coalescing {
        None => COALESCING.note("the driver has no such setting"),
        Some(Coalescing { microseconds: 0, adaptive: false }) => COALESCING.ok("off"),
        Some(Coalescing { microseconds, adaptive: false }) => {
            COALESCING.advice(format!("{microseconds} µs"), format!("ethtool -C {name} rx-usecs 0"))
        }
        Some(_) => COALESCING.advice("adaptive", format!("ethtool -C {name} adaptive-rx off rx-usecs 0")),
    }
}

#[cfg(test)]
mod tests {
    use sidelane_linux::netdev::XdpFeatures;
    use sidelane_linux::routing::Routing;

    use super::*;
    use crate::doctor::report::Level;

    /// The checks that call for action on a NIC with this MTU, and their fixes.
    fn actions(mtu: u32, device: &Device, memlock: Option<u64>) -> Vec<(&'static str, Level, String)> {
        let network = sidelane_testbed::Network::new();
        let mut link = network.client.run(|| Routing::open().unwrap().links().unwrap().pop().unwrap());
        (link.name, link.kind, link.mtu) = ("eth1".into(), LinkKind::Nic, mtu);
        let found = findings(&link, device, &Access { agent: None, missing: Vec::new(), memlock });
        found.into_iter().filter_map(|finding| Some((finding.check, finding.level, finding.fix?))).collect()
    }

    fn nic() -> Device {
        let xdp = Some(XdpFeatures { redirect: true, zero_copy: true, zero_copy_chains: false });
        Device {
            queues: 2,
            xdp,
            coalescing: Some(Coalescing { microseconds: 0, adaptive: false }),
            ..Device::default()
        }
    }

    #[test]
    fn a_tuned_nic_needs_nothing() {
        assert_eq!(actions(1500, &nic(), Some(82 << 20)), []);
    }

    #[test]
    fn a_nic_at_its_defaults_gets_a_command_for_each() {
        let device = Device { queues: 63, coalescing: Some(Coalescing { microseconds: 8, adaptive: true }), ..nic() };
        let expected = [
            ("queues", "ethtool -L eth1 combined 4"),
            ("mtu", "ip link set eth1 mtu 1500"),
            ("coalescing", "ethtool -C eth1 adaptive-rx off rx-usecs 0"),
        ];
        assert_eq!(actions(9000, &device, None), expected.map(|(check, fix)| (check, Level::Advice, fix.into())));
    }

    #[test]
    fn a_driver_without_xdp_is_advice_and_a_low_limit_is_a_problem() {
        let found = actions(1500, &Device { xdp: Some(XdpFeatures::default()), ..nic() }, Some(8 << 20));
        let found: Vec<_> = found.into_iter().map(|(check, level, _)| (check, level)).collect();
        assert_eq!(found, [("driver", Level::Advice), ("zero-copy", Level::Advice), ("memlock", Level::Problem)]);
    }
}
