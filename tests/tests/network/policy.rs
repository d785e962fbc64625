//! A flow is in a lane only while the host's policy would pass it untouched. A plain server beside the accelerated one
//! shows what the policy does on the kernel.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

use sidelane_testbed::{Process, eventually};
use sidelane_tests::{Cgroup, EAGER, Echoes, PATIENCE, PORT, Pair, Rig, attach_bpf, attach_to_netfilter, start_agent};

use crate::serve;

/// How long silence must last to count.
const SILENCE: Duration = Duration::from_millis(150);
const PORTS: [u16; 2] = [PORT, PORT + 1];

/// An accelerated server on the first of [`PORTS`], and a plain one on the second.
fn serve_both(rig: Rig) -> (Rig, [Process; 2]) {
    let (rig, accelerated) = serve(rig);
    let mut plain = rig.start(&rig.server, &format!("./mirror {}", PORTS[1]));
    plain.await_output("ready");
    (rig, [accelerated, plain])
}

fn connect_both(rig: &Rig) -> [Pair; 2] {
    [rig.bypassing(PORT), Pair::new(&rig.client, rig.server.address(PORTS[1]))]
}

/// An input chain with the rule once for each server and protocol, beside these declarations.
fn filter_each(rig: &Rig, declarations: &str, rule: &str) {
    let rules = PORTS.map(|port| format!("tcp dport {port} {rule}; udp dport {port} {rule};")).concat();
    rig.server
        .nft(&format!("table ip t {{ {declarations} chain c {{ type filter hook input priority 0; {rules} }}; }}"));
}

/// Asserts that `ban` stops the flows of both servers, and that after `lift` the accelerated ones are bypassed again.
#[track_caller]
fn assert_stops(rig: Rig, ban: impl FnOnce(&Rig), lift: impl FnOnce(&Rig)) {
    let (rig, _servers) = serve_both(rig);
    let mut pairs = connect_both(&rig);
    ban(&rig);
    thread::scope(|scope| {
        for Pair { tcp, udp } in &pairs {
            let (mut stream, socket) = (&tcp.stream, &udp.socket);
            stream.set_read_timeout(Some(SILENCE)).and_then(|()| socket.set_read_timeout(Some(SILENCE))).unwrap();
            let stream_stops = move || stream.write_all(&[1]).and_then(|()| stream.read_exact(&mut [0])).is_err();
            let datagrams_stop = || socket.send(&[1]).and_then(|_| socket.recv(&mut [0])).is_err();
            scope.spawn(move || assert!(eventually(PATIENCE, stream_stops), "{stream:?} goes on"));
            scope.spawn(move || assert!(eventually(PATIENCE, datagrams_stop), "{socket:?} goes on"));
        }
    });
    lift(&rig);
    let [pair, _] = &mut pairs;
    pair.tcp.stream.set_read_timeout(Some(PATIENCE)).and_then(|()| pair.tcp.stream.read_exact(&mut [0])).unwrap();
    pair.udp.recover();
    pair.await_bypass(&rig.server);
}

#[test]
fn an_address_that_is_added_to_an_ipset_is_stopped() {
    for iptables in ["iptables-nft", "iptables-legacy"] {
        let rig = Rig::new();
        rig.server.tool("ipset", "create banned hash:ip");
        rig.server.tool(iptables, "-A INPUT -m set --match-set banned src -j DROP");
        let ipset =
            |verb| move |rig: &Rig| _ = rig.server.tool("ipset", &format!("{verb} banned {}", rig.client.ipv4()));
        assert_stops(rig, ipset("add"), ipset("del"));
    }
}

#[test]
fn a_legacy_rule_that_is_replaced_by_one_of_the_same_size_is_obeyed() {
    let rig = Rig::new();
    rig.server.tool("iptables-legacy", "-A INPUT -j ACCEPT");
    let replace = |by| move |rig: &Rig| _ = rig.server.tool("iptables-legacy", &format!("-R INPUT 1 -j {by}"));
    assert_stops(rig, replace("DROP"), replace("ACCEPT"));
}

#[test]
fn a_ban_that_a_packet_brings_about_is_obeyed() {
    let rig = Rig::new();
    filter_each(&rig, "set banned { type ipv4_addr; flags dynamic; };", "ip saddr @banned drop");
    rig.server.nft("add rule ip t c udp dport 9 add @banned { ip saddr }");
    let knock = |rig: &Rig| _ = sidelane_tests::UdpClient::new(&rig.client, rig.server.address(9)).socket.send(b"x");
    assert_stops(rig, knock, |rig| _ = rig.server.nft("flush set ip t banned"));
}

#[test]
fn an_allowance_that_times_out_is_obeyed() {
    let rig = Rig::new();
    filter_each(&rig, "set allowed { type ipv4_addr; flags timeout; };", "ip saddr != @allowed drop");
    let allow = |time| {
        move |rig: &Rig| {
            let element = format!("{} timeout {time}", rig.client.ipv4());
            rig.server.nft(&format!("flush set ip t allowed; add element ip t allowed {{ {element} }}"));
        }
    };
    allow("1h")(&rig);
    assert_stops(rig, allow("300ms"), allow("1h"));
}

#[test]
fn a_quota_runs_out() {
    let ration = |rig: &Rig| filter_each(rig, "", "quota over 500 bytes drop");
    assert_stops(Rig::new(), ration, |rig| _ = rig.server.nft("flush ruleset"));
}

#[test]
fn a_rate_limit_drops_the_excess_and_status_names_it() {
    let (rig, _servers) = serve_both(Rig::new());
    let mut pairs = connect_both(&rig);
    filter_each(&rig, "", "limit rate over 200/second counter drop");
    let all_have_dropped = eventually(PATIENCE, || {
        for Pair { tcp, udp } in &mut pairs {
            tcp.echo(7);
            (0..20).for_each(|_| _ = udp.socket.send(b"x").unwrap());
        }
        !rig.server.nft("list ruleset").contains("packets 0 ")
    });
    assert!(all_have_dropped, "{}", rig.server.nft("list ruleset"));
    let named = [1, 2].map(|at| format!("(rule {at} (handle {}) of chain c in nftables table ip t may drop", at + 1));
    assert!(eventually(PATIENCE, || named.iter().all(|rule| rig.status("").contains(rule))), "{}", rig.status(""));
}

#[test]
fn a_shaper_gets_every_packet_whether_it_comes_before_or_after() {
    let rig = Rig::new();
    let shape = |rig: &Rig, verb| {
        rig.server.tool("tc", &format!("qdisc {verb} dev server0 root tbf rate 1mbit burst 2k limit 9k"))
    };
    let is_shaped = |rig: &Rig, pair: &mut Pair| {
        let sent = || rig.server.tool("tc", "-s qdisc show dev server0").split(" bytes ").nth(1).unwrap().to_owned();
        let packets = || sent().split(' ').next().unwrap().parse::<u32>().unwrap();
        let before = packets();
        pair.echo(20);
        packets() >= before + 40
    };
    shape(&rig, "add");
    let (rig, _servers) = serve_both(rig);
    let mut pairs = PORTS.map(|port| Pair::new(&rig.client, rig.server.address(port)));
    assert!(eventually(PATIENCE, || is_shaped(&rig, &mut pairs[0]) && rig.status("").contains("qdisc tbf")));
    assert!(pairs.iter_mut().all(|pair| is_shaped(&rig, pair)));
    shape(&rig, "del");
    pairs[0].await_bypass(&rig.server);
    shape(&rig, "add");
    assert!(pairs.iter_mut().all(|pair| eventually(PATIENCE, || is_shaped(&rig, pair))));
}

#[test]
fn a_redirect_in_another_conntrack_zone_works() {
    let rig = Rig::new();
    let redirects = PORTS.map(|port| format!("meta l4proto {{ tcp, udp }} th dport {} redirect to :{port};", port + 2));
    rig.server.nft(&format!(
        "table ip t {{
            chain in {{ type filter hook prerouting priority raw; ct zone set 5; }}
            chain out {{ type filter hook output priority raw; ct zone set 5; }}
            chain nat {{ type nat hook prerouting priority dstnat; {} }}
        }}",
        redirects.concat()
    ));
    let (rig, _servers) = serve_both(rig);
    for port in PORTS {
        let mut pair = Pair::new(&rig.client, rig.server.address(port + 2));
        pair.assert_in_kernel(&rig.server);
        pair.tcp.finish();
    }
}

#[test]
fn the_rulesets_of_docker_ufw_and_firewalld_leave_flows_accelerated() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/rulesets");
    let (rig, _server) = serve(Rig::new());
    // All together, and ufw's under both kinds of iptables.
    for (tool, flags, file) in [
        ("iptables-nft-restore", "", "docker.iptables"),
        ("iptables-legacy-restore", "", "ufw.iptables"),
        ("ip6tables-legacy-restore", "", "ufw.ip6tables"),
        ("iptables-nft-restore", "--noflush", "ufw.iptables"),
        ("ip6tables-nft-restore", "", "ufw.ip6tables"),
        ("nft", "--file", "firewalld.nft"),
    ] {
        let mut command = rig.server.command(tool);
        Process::spawn(command.args(flags.split_whitespace()).arg(file).current_dir(folder), PATIENCE).wait().success();
    }
    for ip in [rig.server.ipv4().into(), rig.server.ipv6().into()] {
        Pair::bypassing(&rig.client, &rig.server, SocketAddr::new(ip, PORT));
    }
}

#[test]
fn only_the_agents_own_setting_skips_the_policy() {
    for (agents, programs) in [("--ignore-policy", ""), ("", "--ignore-policy")] {
        let rig = Rig::new().with_program("mirror");
        filter_each(&rig, "", "quota over 1000 mbytes drop");
        let agent = start_agent(&rig, &rig.server, agents);
        let _server = rig.mirror(&format!("{EAGER} {programs}"), PORT, "");
        let mut pair = Pair::new(&rig.client, rig.server.address(PORT));
        let outcome = if agents.is_empty() { "stays in the kernel: rule 1" } else { "skips the policy: rule 1" };
        assert!(eventually(PATIENCE, || agent.stderr().contains(outcome)), "{}", agent.stderr());
        if agents.is_empty() { pair.assert_in_kernel(&rig.server) } else { pair.await_bypass(&rig.server) }
    }
}

#[test]
fn a_bpf_program_at_the_cgroup_or_the_interface_gets_every_packet() {
    let cgroup = Cgroup::new();
    let rig = Rig::new().with_program("mirror");
    // As the service runs, which cannot read the names of programs.
    let mut agent = rig.start(&rig.server, "setpriv --bounding-set=-sys_admin ./sidelane agent --interface server0");
    assert!(eventually(PATIENCE, || agent.stderr().contains("attached") || !agent.is_running()));
    let enter = cgroup.entry("inner");
    rig.write("enter", format!("{enter} && exec ./sidelane run {EAGER} -- ./mirror {PORT}"));
    let mut inside = rig.start(&rig.server, "sh enter");
    inside.await_output("ready");
    let _outside = rig.mirror(EAGER, PORT + 1, "");
    let [mut pair, mut bystander] = PORTS.map(|port| rig.bypassing(port));
    let await_kernel = |pair: &mut Pair, name| {
        assert!(eventually(PATIENCE, || agent.stderr().contains(name)), "{}", agent.stderr());
        assert!(eventually(PATIENCE, || pair.tcp.kernel_shares(&rig.server)[0] > 0.9));
        assert!(eventually(PATIENCE, || pair.udp.kernel_shares(&rig.server)[0] > 0.9));
        pair.assert_in_kernel(&rig.server);
    };

    let (cgroup_skb, ingress, folder) = (8, 0, File::open(&cgroup.0).unwrap());
    let program = attach_bpf(cgroup_skb, 1, folder.as_raw_fd().cast_unsigned(), ingress, &[]);
    await_kernel(&mut pair, "at the ingress of cgroup /sidelane-test-");
    bystander.await_bypass(&rig.server);
    drop(program);
    pair.await_bypass(&rig.server);

    let (classifier, next, server0, tcx_egress) = (3, -1, 12, 47);
    let program = rig.server.run(|| attach_bpf(classifier, next, server0, tcx_egress, &[]));
    await_kernel(&mut bystander, "at tcx egress on server0");
    drop(program);
    bystander.await_bypass(&rig.server);
}

#[test]
fn a_bpf_program_at_a_netfilter_hook_is_obeyed() {
    let (program, drop_it) = (Cell::new(None), || attach_to_netfilter(0));
    assert_stops(Rig::new(), |rig| program.set(Some(rig.server.run(drop_it))), |_| program.set(None));
}
