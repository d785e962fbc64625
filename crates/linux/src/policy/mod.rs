//! Reads the host's policy for sidelane-policy to judge, keeps what it has read, and notices when that is outdated.
//!
//! nftables and traffic control announce their changes. Legacy iptables, sets and BPF programs do not, and are polled.

mod cgroups;
mod devices;
mod expressions;
mod firewall;
mod ipset;
mod legacy;
mod nfnetlink;
mod nftables;
mod opaque;
mod sets;
mod xtables;

use std::io;
use std::os::fd::BorrowedFd;

use sidelane_flow::Flow;
use sidelane_policy::{Hook, Setup, Subject};

use self::cgroups::Cgroups;
use self::devices::Devices;
use self::firewall::Firewall;
use crate::netlink;

/// The policy of the opening thread's namespace.
pub struct Policy {
    firewall: Firewall,
    devices: Devices,
    cgroups: Cgroups,
    has_changed: bool,
}

impl Policy {
    /// Starts to follow it. Nothing is read until a flow is judged.
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            firewall: Firewall::open()?,
            devices: Devices::default(),
            cgroups: Cgroups::open(),
            has_changed: false,
        })
    }

    /// The id of the cgroup of a flow's socket, if that can be found out. A UDP socket is told by its inode.
    pub fn cgroup_of(&mut self, flow: &Flow, inode: Option<u64>) -> Option<u64> {
        self.cgroups.of_socket(flow, inode)
    }

    /// Passes a flow on an interface if its packets would all be accepted untouched, and else names what is in the way.
    pub fn judge(&mut self, subject: &Subject, interface: u32, cgroup: Option<u64>) -> Result<(), String> {
        let unread = |what: &'static str| move |errno| format!("{what} cannot be read: {errno}");
        let bases = self.firewall.bases().map_err(unread("the firewall"))?;
        let devices = self.devices.stack(interface).map_err(unread("the interface's traffic control"))?;
        let cgroup = self.cgroups.get(cgroup).map_err(unread("the socket's cgroup under /sys/fs/cgroup"))?;
        let (family, is_bridged) = (netlink::family(subject.flow.local().ip()), devices.iter().any(|it| it.is_bridge));
        self.firewall.opaque().map_or(Ok(()), |opaque| opaque.check(family, is_bridged))?;
        sidelane_policy::judge(subject, Setup { bases: &bases, devices, cgroup }, &mut self.firewall)
    }

    /// Whether no chain of the firewall is at any device's ingress hook.
    pub fn leaves_ingress_alone(&mut self) -> bool {
        self.firewall.bases().is_ok_and(|bases| bases.iter().all(|base| base.hook != Hook::Ingress))
    }

    /// Whether a flow may be judged otherwise than before the last call.
    pub fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Readable when [`Policy::follow_nftables`] should be called.
    pub fn events(&self) -> Option<BorrowedFd<'_>> {
        self.firewall.events()
    }

    /// Reads the events that wait. If they are of elements only, [`Policy::poll`] finds out whether those matter.
    pub fn follow_nftables(&mut self) {
        self.has_changed |= self.firewall.follow();
    }

    /// Notes that a link, a queueing discipline or a tc filter has changed.
    pub fn forget_devices(&mut self) {
        self.devices.forget();
        self.has_changed = true;
    }

    /// Notes the ids of the programs that sidelane attaches.
    pub fn trust(&mut self, programs: Vec<u32>) {
        self.devices.trust(programs);
        self.forget_devices();
    }

    /// Looks at what announces no change, for so many promoted flows. Sets are asked for only about a millisecond.
    /// Returns whether the round is over.
    pub fn poll(&mut self, flows: usize) -> bool {
        if self.firewall.is_between_rounds() || flows == 0 {
            self.has_changed |= self.firewall.begin_round(flows) | self.devices.poll() | self.cgroups.poll(flows);
        }
        self.has_changed |= self.firewall.continue_round();
        self.firewall.is_between_rounds()
    }
}
