//! What acceleration needs of the kernel and of the user.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use sidelane_agent::needs;
use sidelane_control::Attached;
use sidelane_control::launch;
use sidelane_flow::Reason;
use sidelane_linux::netdev::has_tcx;
use sidelane_linux::routing::{LOOPBACK, Link};
use sidelane_linux::topology::Root;

use super::report::{Check, Finding};
use crate::inquiry;

const KERNEL: Check =
    Check { name: "kernel", why: "sidelane needs AF_XDP to send, and tcx for programs that end with the agent" };
const PRIVILEGE: Check =
    Check { name: "privilege", why: "attaching BPF programs and moving a connection out of the kernel are privileged" };
const LOOPBACK_UP: Check =
    Check { name: "loopback", why: "a connection's unread bytes are handed back through the loopback interface" };
const ECN: Check = Check { name: "ecn", why: "a connection that has negotiated ECN stays in the kernel" };
const INTERFACES: Check = Check {
    name: "interfaces",
    why: "only flows that leave by a NIC, veth, VLAN, bond, bridge or macvlan are accelerated",
};

/// How this user gets an agent.
pub struct Access {
    /// What the agent that runs has attached, or why it does not tell this user.
    pub agent: Option<Result<Vec<Attached>, Reason>>,
    /// The capabilities that an agent of this user's would lack.
    pub missing: Vec<&'static str>,
    /// How many bytes such an agent could lock, if there is a limit.
    pub memlock: Option<u64>,
}

impl Access {
    pub fn read() -> Self {
        let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        // The first lifts the limit, and with the second the agent raises it.
        let is_exempt = held.intersects(CapabilitySet::IPC_LOCK | CapabilitySet::SYS_RESOURCE);
        Self {
            agent: Some(inquiry::attached())
                .filter(|answer| *answer != Err(Reason::AgentGone) || launch::connect().is_ok()),
            missing: needs::missing_capabilities(held).collect(),
            memlock: getrlimit(Resource::Memlock).maximum.filter(|_| !is_exempt),
        }
    }
}

pub fn findings(root: &Root, access: &Access, links: &[Link], has_interface: bool) -> Vec<Finding> {
    let mut findings = vec![kernel(root), privilege(access)];
    findings.extend(root.number("proc/sys/net/ipv4/tcp_ecn").map(ecn));
    if !links.iter().any(|link| link.index == LOOPBACK && link.up) {
        findings.push(LOOPBACK_UP.problem("lo is down", "ip link set lo up"));
    }
    if !has_interface {
        findings.push(INTERFACES.problem("no Ethernet interface is up", "ip link set IFACE up"));
    }
    findings
}

fn kernel(root: &Root) -> Finding {
    let uname = || rustix::system::uname().release().to_string_lossy().into_owned();
    let release = root.text("proc/sys/kernel/osrelease").unwrap_or_else(uname);
    match (needs::missing_feature(&needs::probe()), has_tcx()) {
        (Some(feature), _) => KERNEL.problem(
            format!("Linux {release}, without {feature}"),
            "use Linux 6.6 or later, or RHEL 9.4 or later, built with CONFIG_XDP_SOCKETS and CONFIG_NET_XGRESS",
        ),
        (None, Some(_)) => KERNEL.ok(format!("Linux {release}, with AF_XDP and tcx")),
        (None, None) => KERNEL.note(format!("Linux {release}, with AF_XDP; only root can tell whether it has tcx")),
    }
}

/// With 1 and 3 the host asks for ECN on the connections that it opens, and with 2, 4 and 5 it agrees to it.
fn ecn(setting: u32) -> Finding {
    match setting {
        0 => ECN.ok("off"),
        1 | 3 => ECN.advice("this host asks for it on every connection", "sysctl net.ipv4.tcp_ecn=0"),
        _ => ECN.note("used if a client asks for it, as Apple's do; `sysctl net.ipv4.tcp_ecn=0` declines"),
    }
}

fn privilege(access: &Access) -> Finding {
    let remedy = |reason: Reason| reason.remedy().unwrap_or("restart `sidelane agent`");
    match &access.agent {
        Some(Ok(_)) => PRIVILEGE.ok("an agent is running and admits this user"),
        &Some(Err(reason)) => PRIVILEGE.problem(reason.cause(), remedy(reason)),
        None if access.missing.is_empty() => PRIVILEGE.ok("this user may start an agent"),
        None => PRIVILEGE.problem(
            format!("no agent is running, and this user lacks {}", access.missing.join(", ")),
            remedy(Reason::NoPrivilege),
        ),
    }
}
