//! The judgement, on rules that are written out here. sidelane-linux's tests compare it with the kernel's.

use std::collections::HashMap;
use std::sync::Arc;

use sidelane_flow::{Flow, Protocol};
use sidelane_policy::Direction::{In, Out};
use sidelane_policy::Value::Field as Of;
use sidelane_policy::Verdict::{Accept, Drop, Goto, Jump, Return};
use sidelane_policy::*;

const ESTABLISHED: u32 = 2;
const NEW: u32 = 8;
const UNTRACKED: u32 = 64;

struct Host {
    subject: Subject,
    bases: Vec<Base>,
    devices: Vec<Device>,
    cgroup: Cgroup,
    rules: Rules,
}

#[derive(Default)]
struct Rules {
    chains: HashMap<Arc<Chain>, Arc<[Rule]>>,
    elements: HashMap<Vec<u8>, Element>,
}

impl Facts for Rules {
    fn rules(&mut self, chain: &Arc<Chain>) -> Option<Arc<[Rule]>> {
        self.chains.get(chain).cloned()
    }

    fn element(&mut self, _: &Arc<Set>, key: &[u8]) -> Element {
        self.elements.get(key).cloned().unwrap_or(Element::Absent)
    }
}

impl Host {
    /// One with a connection that 192.0.2.1 has opened to port 80.
    fn new() -> Self {
        let subject = Subject {
            flow: Flow::new(Protocol::Tcp, "192.0.2.2:80".parse().unwrap(), "192.0.2.1:999".parse().unwrap()),
            directions: &[In, Out],
            owner: 0,
            mark: 0,
            traffic_class: 0,
            is_symmetric: true,
            connection: Some(Connection { original: In, status: 0xe, mark: 0, has_helper: false }),
        };
        Self {
            subject,
            bases: vec![],
            devices: vec![device("eth0")],
            cgroup: Cgroup::default(),
            rules: Rules::default(),
        }
    }

    fn with_chain<const N: usize>(mut self, name: &str, rules: [Vec<Step>; N]) -> Self {
        self.rules.chains.insert(chain(name), rules.map(|steps| Rule { handle: None, steps }).into());
        self
    }

    /// Adds a base chain that is named by its priority.
    fn with_base<const N: usize>(mut self, hook: Hook, priority: i32, drops: bool, rules: [Vec<Step>; N]) -> Self {
        let (name, devices) = (priority.to_string(), vec![b"eth1\0".into()]);
        self.bases.push(Base { chain: chain(&name), hook, priority, devices, is_nat: false, drops });
        self.with_chain(&name, rules)
    }

    fn input<const N: usize>(drops: bool, rules: [Vec<Step>; N]) -> Self {
        Self::new().with_base(Hook::Input, 0, drops, rules)
    }

    fn judge(&mut self) -> Result<(), String> {
        let setup = Setup { bases: &self.bases, devices: &self.devices, cgroup: &self.cgroup };
        judge(&self.subject, setup, &mut self.rules).map_err(|text| text.replace(" in nftables table inet t", ""))
    }
}

fn table() -> Table {
    Table { tool: Tool::Nftables(1), name: "t".into() }
}

fn chain(name: &str) -> Arc<Chain> {
    Chain { table: table(), name: name.into() }.into()
}

fn device(name: &str) -> Device {
    Device { index: 2, name: name.into(), is_bridge: false, controls: Vec::new() }
}

fn rule(test: Test, verdict: Verdict) -> Vec<Step> {
    vec![Step::If(test), Step::Verdict(verdict)]
}

fn always(verdict: Verdict) -> Vec<Step> {
    rule(Test::ALWAYS, verdict)
}

fn to_port(port: u16) -> Test {
    Of(Field::port(End::Destination)).is(&port.to_be_bytes())
}

fn state(bits: u32) -> Test {
    Of(Field::State).has_any(&bits.to_ne_bytes())
}

#[test]
fn an_objection_names_its_rule_and_says_how_sure_it_is() {
    let objection = |drops, test, verdict| Host::input(drops, [rule(to_port(22), Drop), rule(test, verdict)]).judge();
    assert_eq!(objection(false, to_port(81), Drop), Ok(()));
    assert_eq!(objection(false, to_port(80), Drop).unwrap_err(), "rule 2 of chain 0 would drop its packets");
    assert_eq!(objection(false, Test::Unknown, Drop).unwrap_err(), "rule 2 of chain 0 may drop its packets");
    assert_eq!(objection(true, to_port(81), Accept).unwrap_err(), "the policy of chain 0 would drop its packets");
    assert_eq!(
        objection(true, Test::Unknown, Accept).unwrap_err(),
        "the policy of chain 0 may drop its packets, depending on rule 2 of chain 0"
    );
}

#[test]
fn what_cannot_be_told_is_harmless_if_every_outcome_is() {
    for verdict in [Accept, Return, Jump(chain("open")), Goto(chain("open"))] {
        let host = Host::input(false, [rule(Test::Unknown, verdict)]);
        assert_eq!(host.with_chain("open", [rule(Test::Unknown, Accept)]).judge(), Ok(()));
    }
    assert_eq!(Host::input(false, [rule(Test::All(vec![Test::Unknown, to_port(22)]), Drop)]).judge(), Ok(()));
    assert_eq!(Host::input(true, [rule(Test::Unknown, Accept), always(Accept), always(Drop)]).judge(), Ok(()));
}

#[test]
fn a_jump_comes_back_and_a_goto_does_not() {
    let passes = |drops, way: fn(Arc<Chain>) -> Verdict, there, after| {
        Host::input(drops, [always(way(chain("c"))), always(after)]).with_chain("c", [there]).judge().is_ok()
    };
    assert!(passes(true, Jump, always(Accept), Drop) && passes(true, Jump, always(Return), Accept));
    assert!(!passes(false, Jump, always(Return), Drop) && !passes(false, Jump, rule(Test::Unknown, Accept), Drop));
    assert!(passes(false, Goto, always(Return), Drop) && !passes(true, Goto, always(Return), Accept));
}

#[test]
fn an_accept_ends_only_its_own_base_chain() {
    assert!(Host::input(true, [always(Accept)]).with_base(Hook::Input, 1, true, []).judge().is_err());
}

#[test]
fn only_the_directions_that_a_flow_has_count() {
    let mut host = Host::input(true, []);
    host.cgroup.programs.push((In, 7));
    host.devices[0].controls.push(Control::Program(In, 8));
    host.subject.directions = &[Out];
    assert_eq!(host.judge(), Ok(()));
    host.cgroup.programs.push((Out, 9));
    assert!(host.judge().unwrap_err().starts_with("BPF program 9 at the egress"));
}

#[test]
fn a_stateful_firewall_passes_only_a_flow_that_conntrack_has_seen_answered() {
    let mut host = Host::input(true, [rule(state(ESTABLISHED), Accept)]);
    assert_eq!(host.judge(), Ok(()));
    host.subject.connection.as_mut().unwrap().status = 8;
    assert!(host.judge().is_err());
    host.subject.connection.as_mut().unwrap().original = Out;
    assert_eq!(host.judge(), Ok(()));
    host.subject.connection = None;
    assert!(host.judge().is_err());
}

#[test]
fn the_state_is_what_conntrack_has_made_of_the_packet_by_then() {
    let early = |priority| Host::new().with_base(Hook::Prerouting, priority, true, [rule(state(ESTABLISHED), Accept)]);
    assert!(early(-300).judge().is_err() && early(-150).judge().is_ok());
    let passes = |priority, test, accepted| {
        let host = Host::new().with_base(Hook::Prerouting, priority, false, [vec![Step::If(test), Step::Untrack]]);
        host.with_base(Hook::Input, 0, true, [rule(state(accepted), Accept)]).judge().is_ok()
    };
    assert!(passes(-300, Test::ALWAYS, UNTRACKED) && !passes(-300, Test::ALWAYS, ESTABLISHED | NEW));
    assert!(!passes(-300, Test::Unknown, UNTRACKED) && !passes(-300, Test::Unknown, ESTABLISHED));
    assert!(passes(-150, Test::ALWAYS, ESTABLISHED));
}

#[test]
fn nat_chains_count_only_for_a_flow_without_an_entry() {
    let mut host = Host::input(false, [vec![Step::act("masq")]]);
    host.bases[0].is_nat = true;
    assert_eq!(host.judge(), Ok(()));
    host.subject.connection = None;
    assert_eq!(host.judge().unwrap_err(), "rule 1 of chain 0 would apply `masq` to its packets");
}

#[test]
fn every_flag_that_a_lane_may_meet_is_tried() {
    let drops = |mask, flags| {
        Host::input(false, [rule(Of(Field::Transport(13, 1)).masked(&[mask]).is(&[flags]), Drop)]).judge().is_err()
    };
    let (fin, syn, rst, ack) = (1, 2, 4, 16);
    assert!(drops(fin, fin) && drops(rst, rst) && drops(ack, 0));
    assert!(!drops(syn, syn) && !drops(fin | ack, fin) && !drops(fin | rst, fin | rst) && !drops(0xff, 0));
}

#[test]
fn a_set_is_asked_only_for_a_key_that_is_known() {
    let set = Arc::new(Set::Nftables { table: table(), name: "s".into(), is_constant: false });
    let judge = |step: &Step, element| {
        let mut host = Host::input(false, [vec![step.clone(), Step::Verdict(Drop)]]);
        host.rules.elements.insert(vec![192, 0, 2, 1], element);
        host.judge().is_ok()
    };
    let source = Of(Field::address(End::Source, 4));
    for (step, expected) in [
        (Step::If(Test::Member(set.clone(), source.clone(), false)), [true, false, false]),
        (Step::If(Test::Member(set.clone(), source.clone(), true)), [false, true, false]),
        (Step::Map(set.clone(), source), [true, true, false]),
        (Step::Map(set, Value::Unknown(4)), [false; 3]),
    ] {
        assert_eq!([Element::Absent, Element::Present(Accept), Element::Unknown].map(|it| judge(&step, it)), expected);
    }
}

#[test]
fn endless_or_unreadable_rules_are_an_objection() {
    assert!(Host::input(false, [always(Jump(chain("0")))]).judge().unwrap_err().contains("too many"));
    assert_eq!(Host::input(false, [always(Jump(chain("c")))]).judge().unwrap_err(), "chain c cannot be read");
    let twice = |to: i32| [(); 2].map(|()| always(Jump(chain(&to.to_string()))));
    let doubling =
        (1..30).fold(Host::input(false, twice(1)), |host, at| host.with_chain(&at.to_string(), twice(at + 1)));
    assert!(doubling.with_chain("30", []).judge().unwrap_err().contains("too many"));
}

#[test]
fn only_a_discipline_that_never_holds_packets_back_is_harmless() {
    let judge = |kind: &str, has_max_rate| {
        let mut host = Host::new();
        host.devices[0].controls.push(Control::Qdisc { kind: kind.into(), handle: 0x10, has_max_rate });
        host.judge()
    };
    assert!(["fq_codel", "fq", "mq", "noqueue", "pfifo_fast", "clsact"].iter().all(|kind| judge(kind, false).is_ok()));
    assert!(["htb", "netem", "cake", "taprio", "mqprio", "unheard_of"].iter().all(|kind| judge(kind, false).is_err()));
    assert_eq!(judge("fq", true).unwrap_err(), "qdisc fq 10: on eth0 may act on its packets");
}

#[test]
fn a_device_below_counts_on_the_way_out() {
    let below = |mut host: Host, controls| {
        host.devices.push(Device { controls, ..device("eth1") });
        host.judge().is_ok()
    };
    assert!(below(Host::new().with_base(Hook::Ingress, 0, true, []), vec![Control::Program(In, 7)]));
    assert!(!below(Host::new(), vec![Control::Program(Out, 7)]) && !below(Host::new(), vec![Control::HashPolicy]));
    let egress = || Host::new().with_base(Hook::Egress, 0, true, []);
    assert!(egress().judge().is_ok() && !below(egress(), vec![]));
}
