//! The queueing disciplines, tc filters and tcx programs of an interface and of the devices below it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use libc::{RTM_GETQDISC, RTM_GETTFILTER, TCA_KIND, TCA_OPTIONS};
use linux_raw_sys::netlink::NLM_F_DUMP;
use rustix::io::{Errno, Result};
use sidelane_policy::Value::Field as Of;
use sidelane_policy::{Control, Device, Direction, Field, Test};

use crate::bpf::{self, TCX_EGRESS, TCX_INGRESS};
use crate::netdev::Program;
use crate::netlink::{Attributes, Netlink, Request, field, number, text};
use crate::routing::{Link, LinkKind};

/// The length of `struct tcmsg`: a family, an interface, a handle, a parent, and a filter's preference and protocol.
const HEADER: usize = 20;
// From `linux/pkt_sched.h` and `linux/pkt_cls.h`.
const CLSACT_INGRESS: u32 = 0xffff_fff2;
const CLSACT_EGRESS: u32 = 0xffff_fff3;
const FQ_FLOW_MAX_RATE: u16 = 7;
const U32_SELECTOR: u16 = 5;

type Programs = Vec<(Direction, u32)>;

#[derive(Default)]
pub struct Devices {
    stacks: HashMap<u32, Vec<Device>>,
    /// What each of those devices had at tcx when it was read.
    programs: HashMap<u32, Programs>,
    /// The agent's own. Without `CAP_SYS_ADMIN` it cannot tell them by their names.
    trusted: HashSet<u32>,
}

impl Devices {
    /// An interface, and then the devices below it.
    pub fn stack(&mut self, interface: u32) -> Result<&[Device]> {
        let unread = match self.stacks.entry(interface) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(unread) => unread,
        };
        let (socket, mut stack) = (&mut Netlink::open(None, &[])?, Vec::new());
        for link in links(socket, interface)? {
            let (mut controls, attached) = (traffic_control(socket, link.index)?, programs(link.index)?);
            let foreign =
                attached.iter().filter(|(_, id)| !self.trusted.contains(id) && !Program::of(Some(*id)).is_ours());
            controls.extend(foreign.map(|&(direction, id)| Control::Program(direction, id)));
            controls.extend(link.hashes_ip.then_some(Control::HashPolicy));
            // An earlier list stays, so that the next poll sees any change since another stack was read.
            self.programs.entry(link.index).or_insert(attached);
            stack.push(Device { index: link.index, name: link.name, is_bridge: link.is_bridge, controls });
        }
        Ok(unread.insert(stack))
    }

    pub fn trust(&mut self, ids: Vec<u32>) {
        self.trusted.extend(ids);
    }

    pub fn forget(&mut self) {
        self.stacks.clear();
        self.programs.clear();
    }

    /// Returns whether a program has come or gone.
    pub fn poll(&mut self) -> bool {
        let has_changed = self.programs.iter().any(|(index, known)| programs(*index).is_ok_and(|now| now != *known));
        if has_changed {
            self.forget();
        }
        has_changed
    }
}

fn links(socket: &mut Netlink, interface: u32) -> Result<Vec<Link>> {
    let mut stack = vec![Link::ask(socket, interface)?];
    let mut others =
        if matches!(stack[0].kind, LinkKind::Nic | LinkKind::Veth) { vec![] } else { Link::ask_all(socket)? };
    let mut next = 0;
    while let Some(&Link { index, parent, .. }) = stack.get(next) {
        stack.extend(others.extract_if(.., |other| other.master == Some(index) || parent == Some(other.index)));
        next += 1;
    }
    Ok(stack)
}

fn programs(interface: u32) -> Result<Programs> {
    bpf::attached_both_ways(interface, [TCX_INGRESS, TCX_EGRESS])
}

fn traffic_control(socket: &mut Netlink, interface: u32) -> Result<Vec<Control>> {
    let list = |kind, parent: u32| {
        Request::new(kind, NLM_F_DUMP, [0, interface, 0, parent, 0].map(u32::to_ne_bytes).as_flattened())
    };
    let (mut controls, mut parents) = (Vec::new(), Vec::new());
    // Older kernels list those of every interface.
    let qdiscs = socket.ask_all(list(RTM_GETQDISC, 0), |body| {
        let (attributes, handle) = (Attributes::after(HEADER, body), number(body, 8).unwrap_or(0));
        if number(body, 4) != Some(interface) {
            return;
        }
        let kind = text(attributes.get(TCA_KIND).unwrap_or_default());
        match kind.as_str() {
            "clsact" => parents.extend([(Direction::In, CLSACT_INGRESS), (Direction::Out, CLSACT_EGRESS)]),
            "ingress" => parents.push((Direction::In, handle)),
            _ => parents.push((Direction::Out, handle)),
        }
        let rate = attributes.nest(TCA_OPTIONS).and_then(|options| options.array(FQ_FLOW_MAX_RATE));
        let has_max_rate = kind == "fq" && rate.is_some_and(|rate| rate != [0xff; 4]);
        controls.push(Control::Qdisc { kind, handle: (handle >> 16) as u16, has_max_rate });
    });
    unless_absent(qdiscs)?;
    parents.dedup();
    for (direction, parent) in parents {
        unless_absent(socket.ask_all(list(RTM_GETTFILTER, parent), |body| controls.extend(filter(direction, body))))?;
    }
    Ok(controls)
}

/// A kernel that is built without a part of traffic control has nothing of it attached.
fn unless_absent(listed: Result<()>) -> Result<()> {
    listed.or_else(|errno| if errno == Errno::OPNOTSUPP { Ok(()) } else { Err(errno) })
}

/// `None` for the headings that the kernel lists between the filters.
fn filter(direction: Direction, body: &[u8]) -> Option<Control> {
    let (attributes, info) = (Attributes::after(HEADER, body), number(body, 16)?);
    number(body, 8).filter(|handle| *handle != 0)?;
    let (kind, protocol) = (text(attributes.get(TCA_KIND)?), (info as u16).to_ne_bytes());
    let mut tests = Vec::new();
    if protocol != (libc::ETH_P_ALL as u16).to_be_bytes() {
        tests.push(Of(Field::EtherType).is(&protocol));
    }
    if kind == "u32" {
        // In a linked table the offsets may be others, but only a filter that matches leads there.
        let keys = attributes.nest(TCA_OPTIONS)?.get(U32_SELECTOR)?.chunks_exact(16).skip(1);
        tests.extend(keys.map(|key| u32_key(key).unwrap_or(Test::Unknown)));
    }
    Some(Control::Filter { kind, preference: (info >> 16) as u16, direction, test: Test::All(tests) })
}

/// `struct tc_u32_key`: a mask, a value, an offset from the IP header, and a mask for a further offset.
fn u32_key(key: &[u8]) -> Option<Test> {
    let offset = usize::try_from(number(key, 8)?.cast_signed()).ok().filter(|_| number(key, 12) == Some(0))?;
    let value = number(key, 4)? & number(key, 0)?;
    Some(Of(Field::Network(offset, 4)).masked(&field::<4>(key, 0)?).is(&value.to_ne_bytes()))
}
