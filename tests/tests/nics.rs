//! Hardware steering against a model of a driver's table, and what a veth makes of the settings for NICs.
//!
//! The model stores rules and steers nothing. Busy polling, huge pages and NUMA are tested in the QEMU guest.

use std::fs;
use std::net::SocketAddr;

use sidelane_testbed::{Link, Process, Signal, eventually};
use sidelane_tests::{EAGER, Echoes, LIMIT, PATIENCE, PORT, Pair, Rig, agent_pid, start_agent};

/// The size of `struct ethtool_rx_flow_spec`, and the offset of its location.
const SPEC: usize = 168;
const LOCATION: usize = 160;

const OPERATORS_RULE: &str = "flow-type udp4 dst-port 53 action 0";

/// A server with two queues and the model's table. Its agents have a `/run` of their own.
struct Nic(Rig);

impl Nic {
    fn new() -> Self {
        let rig = Rig::with(Link { queues: 2, mtu: 1500 }).with_program("mirror");
        let mut compile = rig.command(&rig.server, "cc -shared -fPIC -o table.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/rule_table.c");
        Process::spawn(compile.arg(source), LIMIT).wait().success();
        rig.write("agent.sh", "mount --bind run /run && LD_PRELOAD=./table.so exec ./sidelane agent \"$@\"");
        fs::create_dir(rig.path("run")).unwrap();
        Self(rig)
    }

    fn agent(&self, flags: &str, expected: &str) -> Process {
        let mut agent =
            self.0.start(&self.0.server, &format!("unshare --mount sh agent.sh --interface server0 {flags}"));
        agent.await_output(expected);
        agent
    }

    fn steering_agent(&self) -> Process {
        self.agent("--hardware-queue 1", "server0: steering connections to queue 1")
    }

    fn ethtool(&self, rule: &str) {
        self.0.start(&self.0.server, &format!("LD_PRELOAD=./table.so ethtool -N server0 {rule}")).wait().success();
    }

    /// The rules by location, without that field.
    fn table(&self) -> Vec<(usize, Vec<u8>)> {
        let bytes = fs::read(self.0.path("table")).unwrap_or_default();
        let slots = bytes.chunks(SPEC).map(|slot| slot[..LOCATION].to_vec()).enumerate();
        slots.filter(|(_, rule)| rule[..4] != [0; 4]).collect()
    }

    #[track_caller]
    fn await_locations(&self, expected: &[usize]) {
        let locations = || self.table().into_iter().map(|(location, _)| location).collect::<Vec<_>>();
        assert!(eventually(PATIENCE, || locations() == expected), "rules are at {:?}, not {expected:?}", locations());
    }

    fn journals(&self) -> usize {
        fs::read_dir(self.0.path("run/sidelane")).unwrap().count()
    }
}

/// What an operator would type for the server's end of this connection.
fn rule_for(pair: &Pair, queue: u32) -> String {
    let (from, to) = (pair.tcp.stream.local_addr().unwrap(), pair.tcp.stream.peer_addr().unwrap());
    let (kind, ips) = (if to.is_ipv4() { "tcp4" } else { "tcp6" }, format!("src-ip {} dst-ip {}", from.ip(), to.ip()));
    format!("flow-type {kind} {ips} src-port {} dst-port {} action {queue}", from.port(), to.port())
}

fn stop(agent: Process) -> String {
    agent.signal(Signal::TERM);
    agent.wait().success().stderr
}

#[test]
fn a_connection_has_the_rule_that_ethtool_would_make_until_it_is_handed_back() {
    let nic @ Nic(rig) = &Nic::new();
    let (_agent, _server) = (nic.steering_agent(), rig.mirror(EAGER, PORT, ""));
    for ip in [rig.server.ipv4().into(), rig.server.ipv6().into()] {
        let pair = Pair::bypassing(&rig.client, &rig.server, SocketAddr::new(ip, PORT));
        nic.await_locations(&[3]);
        nic.ethtool(&format!("{} loc 0", rule_for(&pair, 1)));
        let table = nic.table();
        assert_eq!(table[0].1, table[1].1);
        pair.tcp.finish();
        nic.await_locations(&[0]);
        nic.ethtool("delete 0");
    }
    assert!(eventually(PATIENCE, || nic.journals() == 0));
}

#[test]
fn a_full_table_costs_no_bypass_and_the_operators_rules_stay() {
    for (is_special, operators) in [(false, 3), (true, 0)] {
        let nic @ Nic(rig) = &Nic::new();
        if is_special {
            rig.write("special", "");
        }
        nic.ethtool(OPERATORS_RULE);
        nic.await_locations(&[operators]);
        let before = nic.table();
        let (mut agent, _server) = (nic.steering_agent(), rig.mirror(EAGER, PORT, ""));
        let _pairs = [(); 5].map(|()| rig.bypassing(PORT));
        agent.await_output("cannot steer a connection in server0: its table of rules is full");
        nic.await_locations(&[0, 1, 2, 3]);
        assert_eq!(stop(agent).matches("is full").count(), 1);
        assert_eq!((nic.table(), nic.journals()), (before, 0));
    }
}

#[test]
fn a_slow_nic_holds_up_no_promotion_and_a_replaced_rule_is_not_removed() {
    let nic @ Nic(rig) = &Nic::new();
    rig.write("stall", "");
    let (agent, _server) = (nic.steering_agent(), rig.mirror(EAGER, PORT, ""));
    let _pairs = [(); 2].map(|()| rig.bypassing(PORT));
    assert_eq!(nic.table(), []);
    fs::remove_file(rig.path("stall")).unwrap();
    nic.await_locations(&[2, 3]);
    nic.ethtool(&format!("{OPERATORS_RULE} loc 3"));
    stop(agent);
    nic.await_locations(&[3]);
}

#[test]
fn a_connection_that_the_operator_steers_gets_no_second_rule() {
    let nic @ Nic(rig) = &Nic::new();
    let (agent, server) = (nic.steering_agent(), rig.mirror(EAGER, PORT, ""));
    server.signal(Signal::STOP);
    let mut steered = Pair::new(&rig.client, rig.server.address(PORT));
    nic.ethtool(&format!("{} loc 0", rule_for(&steered, 0)));
    server.signal(Signal::CONT);
    steered.await_bypass(&rig.server);
    let other = rig.bypassing(PORT);
    nic.await_locations(&[0, 3]);
    other.tcp.finish();
    nic.await_locations(&[0]);
    stop(agent);
    nic.await_locations(&[0]);
}

#[test]
fn the_rules_of_a_killed_client_go_at_once_and_those_of_a_killed_agent_with_the_next() {
    let nic @ Nic(rig) = &Nic::new();
    nic.ethtool("flow-type tcp4 src-ip 198.18.0.1 dst-ip 198.18.0.2 src-port 9 dst-port 7000 action 1 loc 1");
    let agent = nic.steering_agent();
    let [first, second] = [PORT, PORT + 1].map(|port| rig.mirror(EAGER, port, ""));
    let _pairs = [PORT, PORT + 1].map(|port| rig.bypassing(port));
    nic.await_locations(&[1, 2, 3]);
    first.signal(Signal::KILL);
    nic.await_locations(&[1, 2]);

    agent.signal(Signal::KILL);
    agent.wait();
    // Its lane would keep the queues bound.
    drop(second);
    assert_eq!((nic.table().len(), nic.journals()), (2, 1));
    let _next = nic.agent("", "server0: removed the rules that a killed agent left: 1");
    nic.await_locations(&[1]);
    assert_eq!(nic.journals(), 0);
}

#[test]
fn each_obstacle_to_steering_is_named() {
    let nic @ Nic(rig) = &Nic::new();
    stop(nic.agent("--hardware-queue 2", "no hardware steering: it has no queue 2"));
    rig.write("off", "");
    stop(nic.agent("--hardware-queue 1", "no hardware steering: its n-tuple rules are off"));
    fs::remove_file(rig.path("off")).unwrap();

    rig.write("run/sidelane", "not a folder");
    let (mut agent, _server) = (nic.steering_agent(), rig.mirror(EAGER, PORT, ""));
    let _pair = rig.bypassing(PORT);
    agent.await_output("cannot record rules in /run/sidelane");
    assert_eq!(nic.table(), []);
}

#[test]
fn a_veth_is_bypassed_without_either_and_the_agent_says_why() {
    let rig = Rig::new().with_program("mirror");
    let mut agent = start_agent(&rig, &rig.server, "--busy-poll 64 --hardware-queue 0");
    let _server = rig.mirror(EAGER, PORT, "");
    rig.bypassing(PORT).tcp.echo(10);
    agent.await_output("server0: no busy polling: only the `zero-copy` and `copy` modes");
    agent.await_output("server0: no hardware steering: its driver has no n-tuple rules");
}

#[test]
fn an_agent_on_demand_gets_these_settings_and_no_others() {
    let rig = Rig::new().with_program("mirror");
    let _server = rig.mirror(&format!("{EAGER} --busy-poll 8 --no-huge-pages"), PORT, "");
    let environment = fs::read_to_string(format!("/proc/{}/environ", agent_pid(&rig.server).unwrap())).unwrap();
    assert_eq!(environment, "SIDELANE_BUSY_POLL=8\0SIDELANE_NO_HUGE_PAGES=1\0");
}
