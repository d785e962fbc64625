//! Takes each kind of a flow's packets past all that would see it.

use crate::control::{Cgroup, Device, side};
use crate::packet::{Packet, Subject};
use crate::rule::{Base, Direction, Hook, Tool};
use crate::truth::Truth;
use crate::walk::{Facts, Walk};

/// Conntrack's priority, at prerouting and at output.
const CONNTRACK: i32 = -200;

/// What a flow's packets would meet in the kernel.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// Every base chain, in the order of hooks and priorities.
    pub bases: &'a [Base],
    /// The flow's interface, and then the devices below it.
    pub devices: &'a [Device],
    /// Its socket's cgroup.
    pub cgroup: &'a Cgroup,
}

/// Passes a flow whose packets would all be accepted untouched. The error names what stands in the way, for people.
pub fn judge(subject: &Subject, setup: Setup<'_>, facts: &mut dyn Facts) -> Result<(), String> {
    if subject.connection.is_some_and(|connection| connection.has_helper) {
        return Err("a conntrack helper reads its packets".into());
    }
    for &direction in subject.directions {
        if let Some((_, id)) = setup.cgroup.programs.iter().find(|(way, _)| *way == direction) {
            let (side, cgroup) = (side(direction), &setup.cgroup.name);
            return Err(format!("BPF program {id} at the {side} of {cgroup} may act on its packets"));
        }
        for &state in subject.states(direction) {
            let mut state_matters = false;
            for &flags in subject.flags(direction) {
                let mut walk = Walk::new(Packet::new(subject, direction, state, flags), facts);
                pass_controls(&mut walk, setup.devices)?;
                pass_firewall(&mut walk, setup)?;
                state_matters |= walk.packet.state_was_read.get();
                if !walk.packet.flags_were_read.get() {
                    break;
                }
            }
            if !state_matters {
                break;
            }
        }
    }
    Ok(())
}

/// Arriving frames have passed the devices below before a lane takes them, so those count only on the way out.
fn pass_controls<'a>(walk: &mut Walk<'a>, devices: &'a [Device]) -> Result<(), String> {
    let direction = walk.packet.direction;
    for (depth, device) in devices.iter().enumerate().filter(|(depth, _)| *depth == 0 || direction == Direction::Out) {
        walk.packet.device = (depth == 0).then_some(device);
        for (name, test) in device.controls.iter().filter_map(|control| control.threat(direction)) {
            if test.is_none_or(|test| walk.test(test) != Truth::No) {
                return Err(format!("{} on {} may act on its packets", name(), device.name));
            }
        }
    }
    Ok(())
}

fn pass_firewall<'a>(walk: &mut Walk<'a>, Setup { bases, devices, .. }: Setup<'a>) -> Result<(), String> {
    let (is_ipv4, is_in) = (walk.packet.subject.flow.local().is_ipv4(), walk.packet.direction == Direction::In);
    for base in bases.iter().filter(|base| (base.hook <= Hook::Input) == is_in) {
        let is_of_family = match base.chain.table.tool {
            Tool::Nftables(2) | Tool::Iptables => is_ipv4,
            Tool::Nftables(10) | Tool::Ip6tables => !is_ipv4,
            Tool::Nftables(_) => true,
        };
        if !is_of_family || (base.is_nat && !walk.packet.makes_entry()) {
            continue;
        }
        walk.packet.is_past_conntrack = match base.hook {
            Hook::Ingress => false,
            Hook::Prerouting | Hook::Output => base.priority > CONNTRACK,
            _ => true,
        };
        for (depth, device) in devices.iter().enumerate() {
            let is_named =
                || base.devices.iter().any(|start| [device.name.as_bytes(), &[0]].concat().starts_with(start));
            let is_hooked = match base.hook {
                Hook::Ingress => depth == 0 && is_named(),
                Hook::Egress => is_named(),
                Hook::Bridge => device.is_bridge,
                _ => depth == 0,
            };
            if is_hooked {
                walk.packet.device = (depth == 0 && base.hook != Hook::Bridge).then_some(device);
                walk.base(base)?;
            }
        }
    }
    Ok(())
}
