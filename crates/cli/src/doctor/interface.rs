//! What an interface and its driver offer.

use sidelane_agent::modes::{Choice, Driver, Wish, choose};
use sidelane_agent::needs::locked_bytes;
use sidelane_flow::{Mode, ModeReason};
use sidelane_linux::netdev::{Coalescing, Device, Program};
use sidelane_linux::routing::{Link, LinkKind};

use super::host::Access;
use super::report::{Check, Finding, counted};

const LINK: Check = Check { name: "link", why: "a lane sends Ethernet frames by the interface that has the address" };
const DRIVER: Check =
    Check { name: "driver", why: "native XDP is used only with a driver that is known to bear it, or by `--mode`" };
const MODE: Check = Check {
    name: "mode",
    why: "in tc mode the kernel builds an skb for every frame before sidelane sees it, but no driver is touched",
};
const ZERO_COPY: Check = Check {
    name: "zero-copy",
    why: "without it the kernel copies every frame, and builds an skb for each one that is sent",
};
const QUEUES: Check =
    Check { name: "queues", why: "under native XDP each queue takes locked memory, and a descriptor for each lane" };
const MTU: Check = Check { name: "mtu", why: "native XDP is used only where a packet fits in one frame" };
const XDP: Check =
    Check { name: "xdp", why: "an interface takes one agent and one XDP program, and sidelane replaces neither" };
const MEMLOCK: Check = Check { name: "memlock", why: "the agent locks its frames in memory" };
const COALESCING: Check = Check {
    name: "coalescing",
    why: "a frame reaches its ring only after the NIC's interrupt, which coalescing holds back",
};

/// Beyond this the rings of native XDP shrink: see `docs/contributing/driver.md`.
const FEW_QUEUES: u32 = 4;
const USUAL_MTU: u32 = 1500;

pub fn findings(link: &Link, links: &[Link], device: &Device, access: &Access) -> Vec<Finding> {
    let name = &link.name;
    let kind = match (link.kind, links.iter().find(|other| Some(other.index) == link.master)) {
        (LinkKind::Other, Some(Link { name: master, .. })) => {
            return vec![LINK.problem(format!("a port of {master}"), format!("sidelane doctor {master}"))];
        }
        (LinkKind::Other, None) => {
            let fix = "route the peers over a NIC, veth, VLAN, bond, bridge or macvlan";
            return vec![LINK.problem("not an Ethernet interface that sidelane can use", fix)];
        }
        (LinkKind::Nic, _) => "Ethernet",
        (LinkKind::Veth, _) => "veth",
        (LinkKind::Vlan, _) => "VLAN",
        (LinkKind::Bond, _) => "bond",
        (LinkKind::Bridge, _) => "bridge",
        (LinkKind::Macvlan, _) => "macvlan",
    };
    let named = choose(Wish { mode: None, is_named: true }, link, device);
    let mut findings = vec![
        match link.up {
            true => LINK.ok(format!("{kind}, up")),
            false => LINK.problem("down, or without a carrier", format!("ip link set {name} up")),
        },
        mode(link, device, named, access),
        holders(device, access),
        memlock(link, device, named.0, access),
    ];
    if link.kind == LinkKind::Nic {
        findings.extend([
            driver(device),
            zero_copy(device),
            queues(name, device.queues, named),
            mtu(link, named),
            coalescing(name, device.coalescing),
        ]);
    }
    findings
}

fn mebibytes(mode: Mode, link: &Link, device: &Device) -> u64 {
    let rounds_frames = Driver::of(device).is_none_or(|driver| driver.rounds_frames);
    locked_bytes(mode, device.queues, link.mtu, rounds_frames).div_ceil(1 << 20)
}

/// The mode that it has or would get, and what naming it would gain and cost.
fn mode(link: &Link, device: &Device, (named, why): Choice, access: &Access) -> Finding {
    let attached = access.agent.iter().flatten().flatten().find(|attached| attached.interface == link.index);
    let because = |why: Option<ModeReason>| why.map_or(String::new(), |why| format!(", as {why}"));
    if let Some(now) = attached.filter(|now| now.why != Some(ModeReason::NotNamed)) {
        return MODE.ok(format!("attached in {} mode{}", now.mode, because(now.why)));
    }
    if named == Mode::Tc {
        return MODE.ok(format!("tc, named or not{}", because(why)));
    }
    let pause = match Driver::of(device).is_none_or(|driver| driver.resets_link) {
        true => "takes the link down, for up to some seconds, when the agent attaches and again when it exits",
        false => "pauses its queues when the agent attaches and exits",
    };
    let (name, memory) = (&link.name, mebibytes(named, link, device));
    MODE.advice(
        format!("tc, unless it is named; {named} is faster, but locks over {memory} MiB and {pause}"),
        format!("sidelane agent --interface {name}"),
    )
}

fn driver(device: &Device) -> Finding {
    let driver = device.driver.as_deref().unwrap_or("unnamed");
    match (device.xdp, Driver::of(device)) {
        (Some(features), _) if !features.redirect => DRIVER.advice(
            format!("{driver} does not offer native XDP as it is set now"),
            "use a NIC whose driver does, such as ice, i40e, mlx5, bnxt or sfc",
        ),
        (_, Some(Driver { best: Mode::Tc, .. })) => {
            DRIVER.note(format!("{driver}, which loses frames under native XDP"))
        }
        (_, Some(_)) => DRIVER.ok(format!("{driver}, with native XDP")),
        (_, None) => DRIVER.note(format!("{driver}, which is not known to bear native XDP")),
    }
}

fn zero_copy(device: &Device) -> Finding {
    match device.xdp {
        Some(features) if features.zero_copy => ZERO_COPY.ok("offered by the driver"),
        Some(_) => ZERO_COPY.advice("not offered", "use a NIC whose driver offers it, such as ice, i40e or mlx5"),
        None => ZERO_COPY.note("unknown until the interface is attached"),
    }
}

fn queues(name: &str, queues: u32, (named, why): Choice) -> Finding {
    let found = counted(queues as usize, "receive queue");
    match queues > FEW_QUEUES && (named != Mode::Tc || why == Some(ModeReason::ManyQueues)) {
        true => QUEUES.advice(found, format!("ethtool -L {name} combined {FEW_QUEUES}")),
        false => QUEUES.ok(found),
    }
}

fn mtu(Link { name, mtu, .. }: &Link, (_, why): Choice) -> Finding {
    match why {
        Some(ModeReason::JumboMtu) => {
            MTU.advice(format!("{mtu}, too large for native XDP"), format!("ip link set {name} mtu {USUAL_MTU}"))
        }
        _ => MTU.ok(mtu),
    }
}

/// Who else has the interface.
fn holders(device: &Device, access: &Access) -> Finding {
    if device.is_attached && access.agent.is_none() {
        return XDP.problem(
            "one process's private agent holds the interface",
            "run `sidelane agent` and restart that process, so that they share it",
        );
    }
    let Some(program @ Program { id, name }) = &device.program else { return XDP.ok("no program is attached") };
    let id = id.map_or(String::new(), |id| format!(" (id {id})"));
    match name.as_deref() {
        _ if program.is_ours() => XDP.ok(format!("the agent's program is attached{id}")),
        None => XDP.note(format!("a program is attached{id}; only root can tell whether it is the agent's")),
        Some(name) => XDP.note(format!("{name} is attached{id}; sidelane gets what it passes, in tc mode")),
    }
}

fn memlock(link: &Link, device: &Device, named: Mode, access: &Access) -> Finding {
    let (least, most) = (mebibytes(Mode::Tc, link, device), mebibytes(named, link, device));
    let needed =
        format!("about {least} MiB{}", if most == least { String::new() } else { format!(", or {most} if named") });
    let fix = "grant CAP_IPC_LOCK, or lift the limit: LimitMEMLOCK=infinity in systemd, --ulimit memlock=-1 in Docker";
    match access.memlock.map(|bytes| bytes >> 20) {
        _ if access.agent.is_some() || !access.missing.is_empty() => {
            MEMLOCK.note(format!("{needed}, against the agent's limit and not this user's"))
        }
        None => MEMLOCK.ok(format!("{needed}, and no limit")),
        Some(limit) if limit < least => MEMLOCK.problem(format!("{needed}, and the limit is {limit} MiB"), fix),
        Some(limit) if limit < most => MEMLOCK.advice(format!("{needed}, and the limit is {limit} MiB"), fix),
        Some(limit) => MEMLOCK.ok(format!("{needed}, of {limit} MiB")),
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

    use super::*;
    use crate::doctor::report::Level;

    fn examine(kind: LinkKind, mtu: u32, device: &Device, memlock: Option<u64>) -> Vec<Finding> {
        let mut link = Link::example(kind);
        link.mtu = mtu;
        findings(&link, &[], device, &Access { agent: None, missing: Vec::new(), memlock })
    }

    /// The checks that call for action on a NIC with this MTU, and their fixes.
    fn actions(mtu: u32, device: &Device, memlock: Option<u64>) -> Vec<(&'static str, Level, String)> {
        let found = examine(LinkKind::Nic, mtu, device, memlock);
        found.into_iter().filter_map(|finding| Some((finding.check, finding.level, finding.fix?))).collect()
    }

    fn nic() -> Device {
        Device {
            driver: Some("ice".into()),
            queues: 2,
            xdp: Some(XdpFeatures { redirect: true, zero_copy: true, timestamps: false }),
            coalescing: Some(Coalescing { microseconds: 0, adaptive: false }),
            ..Device::default()
        }
    }

    #[test]
    fn a_tuned_nic_needs_only_naming_and_the_price_is_given() {
        let naming = ("mode", Level::Advice, "sidelane agent --interface eth1".into());
        assert_eq!(actions(1500, &nic(), Some(82 << 20)), [naming]);
        let found = &examine(LinkKind::Nic, 1500, &nic(), None)[1].found;
        assert!(found.contains("zero-copy is faster, but locks over 74 MiB and takes the link down"), "{found}");
    }

    #[test]
    fn a_stacked_device_needs_nothing() {
        for kind in [LinkKind::Vlan, LinkKind::Bond, LinkKind::Bridge, LinkKind::Macvlan] {
            let found = examine(kind, 9000, &Device { queues: 1, ..Device::default() }, None);
            assert!(found.iter().all(|finding| finding.level == Level::Ok) && found[1].found.starts_with("tc"));
        }
    }

    #[test]
    fn a_nic_at_its_defaults_gets_a_command_for_each() {
        let device = Device { queues: 63, coalescing: Some(Coalescing { microseconds: 8, adaptive: true }), ..nic() };
        let fixes = |mtu| actions(mtu, &device, None).into_iter().map(|(.., fix)| fix).collect::<Vec<_>>();
        let coalescing = "ethtool -C eth1 adaptive-rx off rx-usecs 0";
        assert_eq!(fixes(9000), ["ip link set eth1 mtu 1500", coalescing]);
        assert_eq!(fixes(1500), ["sidelane agent --interface eth1", "ethtool -L eth1 combined 4", coalescing]);
    }

    #[test]
    fn a_driver_without_xdp_is_advice_and_a_low_limit_is_a_problem() {
        let found = actions(1500, &Device { xdp: Some(XdpFeatures::default()), ..nic() }, Some(8 << 20));
        let found: Vec<_> = found.into_iter().map(|(check, level, _)| (check, level)).collect();
        assert_eq!(found, [("memlock", Level::Problem), ("driver", Level::Advice), ("zero-copy", Level::Advice)]);
    }
}
