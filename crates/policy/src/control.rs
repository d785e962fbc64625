//! What acts on packets beside the firewall: queueing disciplines, tc filters, BPF programs and bonds.

use crate::rule::{Direction, Test};

/// The disciplines that hold a packet back only while the device is busy.
const WORK_CONSERVING: [&str; 16] = [
    "noqueue",
    "noop",
    "mq",
    "pfifo_fast",
    "pfifo",
    "bfifo",
    "pfifo_head_drop",
    "fq",
    "fq_codel",
    "codel",
    "fq_pie",
    "pie",
    "sfq",
    "prio",
    "ingress",
    "clsact",
];

/// An interface that a flow's packets pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// Its index.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// Whether it is a bridge.
    pub is_bridge: bool,
    /// What is attached to it.
    pub controls: Vec<Control>,
}

/// Something that is attached to a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control {
    /// A queueing discipline.
    Qdisc {
        /// Such as `tbf`.
        kind: String,
        /// The major number of its handle.
        handle: u16,
        /// Whether it is an `fq` with a `maxrate`.
        has_max_rate: bool,
    },
    /// A tc filter, which is taken to act on all that it matches.
    Filter {
        /// Such as `u32`.
        kind: String,
        /// Its `pref`.
        preference: u16,
        /// The packets that it sees.
        direction: Direction,
        /// Those that it matches.
        test: Test,
    },
    /// A tcx program that is not sidelane's, by its id.
    Program(Direction, u32),
    /// A bond's choice of port by IP headers. The kernel does not tell it that a frame from AF_XDP has any.
    HashPolicy,
}

impl Control {
    /// Its name and what it matches, if it can do anything to packets that go this way.
    pub(crate) fn threat(&self, way: Direction) -> Option<(impl Fn() -> String, Option<&Test>)> {
        let (direction, test) = match self {
            Self::Qdisc { kind, has_max_rate: false, .. } if WORK_CONSERVING.contains(&kind.as_str()) => return None,
            Self::Qdisc { .. } | Self::HashPolicy => (Direction::Out, None),
            Self::Filter { direction, test, .. } => (*direction, Some(test)),
            Self::Program(direction, _) => (*direction, None),
        };
        let name = move || match self {
            Self::Qdisc { kind, handle, .. } => format!("qdisc {kind} {handle:x}:"),
            Self::Filter { kind, preference, .. } => format!("tc filter {kind} pref {preference} at {}", side(way)),
            Self::Program(_, id) => format!("BPF program {id} at tcx {}", side(way)),
            Self::HashPolicy => "the xmit_hash_policy".into(),
        };
        (direction == way).then_some((name, test))
    }
}

/// The cgroup of a flow's socket.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cgroup {
    /// For people.
    pub name: String,
    /// The ids of the `cgroup_skb` programs that apply to it, with those of its ancestors.
    pub programs: Vec<(Direction, u32)>,
}

pub(crate) fn side(direction: Direction) -> &'static str {
    if direction == Direction::In { "ingress" } else { "egress" }
}
