//! What acceleration needs of the kernel and of the user.

use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use sidelane_agent::needs;
use sidelane_control::{Channel, Hello, Reply, VERSION};
use sidelane_flow::Reason;
use sidelane_linux::routing::{LOOPBACK, Link};
use sidelane_linux::topology::Root;
use sidelane_runtime::launch;

use super::report::{Check, Finding};

const KERNEL: Check = Check {
    name: "kernel",
    why: "sidelane needs AF_XDP, and Linux 6.6 for a tcx egress program that ends with the agent",
};
const BTF: Check = Check {
    name: "btf",
    why: "without the kernel's BTF, arriving UDP stays in the kernel on an interface that has only generic XDP",
};
const PRIVILEGE: Check = Check {
    name: "privilege",
    why: "attaching an XDP program and moving a connection out of the kernel are privileged",
};
const LOOPBACK_UP: Check =
    Check { name: "loopback", why: "a connection's unread bytes are handed back through the loopback interface" };
const INTERFACES: Check = Check { name: "interfaces", why: "only flows that leave by plain Ethernet are accelerated" };

/// How this user gets an agent.
pub struct Access {
    /// What the agent that runs says to this user, if one does.
    pub agent: Option<Result<(), Reason>>,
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
            agent: Some(greet()).filter(|answer| *answer != Err(Reason::AgentGone) || launch::connect().is_ok()),
            missing: needs::missing_capabilities(held).collect(),
            memlock: getrlimit(Resource::Memlock).maximum.filter(|_| !is_exempt),
        }
    }
}

/// A hello that names no interface attaches none.
fn greet() -> Result<(), Reason> {
    let mut channel = Channel::new(launch::connect().map_err(|refusal| refusal.reason)?);
    // An agent that refuses may hang up before it has read, and its refusal is still there to be read.
    let _ = channel.send(&Hello { version: VERSION, interfaces: Vec::new(), excluded: Vec::new() }, &[]);
    match channel.wait(Duration::from_secs(2)) {
        Ok((Reply::Welcome { .. }, _)) => Ok(()),
        Ok((Reply::Refused(refusal), _)) => Err(refusal.reason),
        Ok(_) | Err(sidelane_control::Error::Malformed) => Err(Reason::AgentVersion),
        Err(_) => Err(Reason::AgentGone),
    }
}

pub fn findings(root: &Root, access: &Access, links: &[Link], has_interface: bool) -> Vec<Finding> {
    let mut findings = vec![kernel(root), btf(root), privilege(access)];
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
    if needs::is_too_old(&release) {
        return KERNEL.problem(format!("Linux {release}"), "upgrade to Linux 6.6 or later");
    }
    // Without privilege the call fails too, but only after the family has been found.
    match socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None) {
        Err(Errno::AFNOSUPPORT) => {
            KERNEL.problem(format!("Linux {release}, without AF_XDP"), "use a kernel built with CONFIG_XDP_SOCKETS")
        }
        _ => KERNEL.ok(format!("Linux {release}, with AF_XDP")),
    }
}

fn btf(root: &Root) -> Finding {
    match root.0.join("sys/kernel/btf/vmlinux").exists() {
        true => BTF.ok("present"),
        false => BTF.advice("absent", "use a kernel built with CONFIG_DEBUG_INFO_BTF"),
    }
}

fn privilege(access: &Access) -> Finding {
    let remedy = |reason: Reason| reason.remedy().unwrap_or("restart `sidelane agent`");
    match access.agent {
        Some(Ok(())) => PRIVILEGE.ok("an agent is running and admits this user"),
        Some(Err(reason)) => PRIVILEGE.problem(reason.cause(), remedy(reason)),
        None if access.missing.is_empty() => PRIVILEGE.ok("this user may start an agent"),
        None => PRIVILEGE.problem(
            format!("no agent is running, and this user lacks {}", access.missing.join(", ")),
            remedy(Reason::NoPrivilege),
        ),
    }
}
