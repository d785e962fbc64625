//! Devices that are stacked on a NIC. All of them get `tc` mode, even by name.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use sidelane_testbed::{Host, PATIENCE, eventually};
use sidelane_tests::{PORT, Pair, Rig, attach_to_netfilter};

use crate::agent::Agent;
use crate::machine::{self, plug, rig_of};
use crate::run::{Attach, Run};

const NICS: [&str; 2] = ["nic0", "nic1"];
const VLAN: &str = "vlan id 7";
const ACTIVE_BACKUP: &str = "mode active-backup";

/// A rig whose interfaces are devices of `kind` on a NIC.
fn rig_on_nic(kind: &str) -> Rig {
    rig_of(|host| {
        plug(host, 0, "nic0");
        // Or the NIC would answer ARP for a macvlan's address, and take its traffic.
        host.sysctl("net.ipv4.conf.nic0.arp_ignore", "1");
        host.ip("link set nic0 up");
        host.ip(&format!("link add {} link nic0 type {kind}", host.interface()));
    })
}

fn add_bond(host: &Host, name: &str, options: &str) {
    host.ip(&format!("link add {name} type bond miimon 100 {options}"));
    for (cable, nic) in (0..).zip(NICS) {
        plug(host, cable, nic);
        host.ip(&format!("link set {nic} master {name}"));
    }
    host.ip(&format!("link set {name} up"));
}

/// Waits until `ip` says `words` of every port of both hosts' bonds.
#[track_caller]
fn await_ports(rig: &Rig, words: &str, times: usize) {
    for host in [&rig.client, &rig.server] {
        let ports = || host.ip("-details link show type bond_slave");
        assert!(eventually(PATIENCE, || ports().matches(words).count() == times * NICS.len()), "{}", ports());
    }
}

/// Has both hosts' bonds use the first cable: each began with whichever link came up first.
fn choose_first_cable(rig: &Rig, bond: impl Fn(&Host) -> &str) {
    await_ports(rig, "mii_status UP", 1);
    for host in [&rig.client, &rig.server] {
        host.ip(&format!("link set {} type bond active_slave nic0", bond(host)));
    }
}

/// A hub does not pass the loss of a carrier on, so both ends go down.
fn pull_first_cable(rig: &Rig) {
    for host in [&rig.server, &rig.client] {
        host.ip("link set nic0 down");
    }
    for host in [&rig.server, &rig.client] {
        let bond = || host.ip("-details link show type bond");
        assert!(eventually(PATIENCE, || bond().contains("active_slave nic1")), "{}", bond());
    }
}

/// The whole run on demand, with `more` before the exit, and then an attach by name.
#[track_caller]
fn assert_runs(rig: &Rig, more: impl FnOnce(&mut Run)) {
    let mut run = Run::start(rig, Attach::OnDemand, "tc");
    run.check();
    more(&mut run);
    run.finish();
    assert_eq!(Agent::start(rig, &rig.server, "", &[]).mode(&rig.server), "tc");
}

fn assert_fails_over(rig: &Rig) {
    assert_runs(rig, |run| {
        run.survive(|| pull_first_cable(rig));
        run.check();
    });
}

#[test]
fn vlan() {
    assert_runs(&rig_on_nic(VLAN), |_| ());
}

#[test]
fn macvlan() {
    assert_runs(&rig_on_nic("macvlan mode bridge"), |_| ());
}

fn rig_on_bridge() -> Rig {
    rig_of(|host| {
        plug(host, 0, "nic0");
        host.ip(&format!("link add {} type bridge", host.interface()));
        host.ip(&format!("link set nic0 master {} up", host.interface()));
    })
}

#[test]
fn bridge() {
    assert_runs(&rig_on_bridge(), |_| ());
}

#[track_caller]
fn shell(line: &str) {
    assert!(Command::new("sh").args(["-ec", line]).status().unwrap().success(), "{line}");
}

/// Loads a module that many kernels lack.
fn load(name: &str) {
    shell(&format!("for module in /spare/{name}/*.ko; do insmod $module; done"));
}

#[track_caller]
fn await_objection(rig: &Rig, words: &str) {
    assert!(eventually(PATIENCE, || rig.status("").contains(words)), "{}", rig.status(""));
}

#[test]
fn netfilter() {
    const ACCEPT: i32 = 1;
    let rig = rig_on_bridge();
    load("nfnetlink_hook");
    let _elsewhere = rig.client.run(|| attach_to_netfilter(ACCEPT));
    assert_runs(&rig, |run| {
        let program = rig.server.run(|| attach_to_netfilter(ACCEPT));
        await_objection(&rig, "at a netfilter hook");
        drop(program);
        run.check();
    });
}

#[test]
fn ebtables() {
    let rig = rig_on_bridge();
    assert_runs(&rig, |run| {
        load("ebtable_filter");
        await_objection(&rig, "legacy ebtables");
        shell("rmmod ebtable_filter");
        run.check();
    });
}

#[test]
fn active_backup() {
    let rig = rig_of(|host| add_bond(host, host.interface(), ACTIVE_BACKUP));
    choose_first_cable(&rig, |host| host.interface());
    assert_fails_over(&rig);
}

#[test]
fn vlan_on_bond() {
    let rig = rig_of(|host| {
        add_bond(host, "bond", ACTIVE_BACKUP);
        host.ip(&format!("link add {} link bond type {VLAN}", host.interface()));
    });
    choose_first_cable(&rig, |_| "bond");
    assert_fails_over(&rig);
}

#[test]
fn lacp() {
    let rig = rig_of(|host| add_bond(host, host.interface(), "mode 802.3ad"));
    // As the port itself sees it, and as its partner does.
    await_ports(&rig, "collecting,distributing", 2);
    assert_runs(&rig, |run| {
        let hash_by =
            |layers| rig.server.ip(&format!("link set {} type bond xmit_hash_policy {layers}", rig.server.interface()));
        hash_by("layer3+4");
        assert!(eventually(PATIENCE, || rig.status("").contains("the xmit_hash_policy on")), "{}", rig.status(""));
        hash_by("layer2");
        run.check();
    });
}

/// The NIC strips the tag, so XDP would take the VLAN's frames for the NIC's own.
#[test]
fn under_vlan() {
    let rig = &machine::rig();
    let tagged = |host: &Host| Ipv4Addr::new(198, 18, 7, host.ipv4().octets()[3]);
    for host in [&rig.client, &rig.server] {
        host.ip(&format!("link add tagged link {} up type {VLAN}", host.interface()));
        host.ip(&format!("address add {}/24 dev tagged", tagged(host)));
    }
    let mut run = Run::start(rig, Attach::Named(""), "tc");
    run.assert_explained();
    run.check();
    Pair::new(&rig.client, SocketAddr::from((tagged(&rig.server), PORT))).assert_in_kernel(&rig.server);
    run.check();
    run.finish();
}
