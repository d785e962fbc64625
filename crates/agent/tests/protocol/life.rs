//! Starting, admitting and stopping.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::thread::{
    CapabilitySet, CapabilitySets, Gid, Uid, set_capabilities, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};
use sidelane_agent::{Agent, Config, spawn_private};
use sidelane_control::{Channel, Notice, Reply, Request, VERSION};
use sidelane_flow::Reason;
use sidelane_flow::settings::Tuning;
use sidelane_testbed::{Network, eventually};

use crate::rig::*;

/// Makes the calling thread, and no other, a plain user's.
fn become_user(user: u32, group: u32, others: &[u32]) {
    let (user, group) = (Uid::from_raw(user), Gid::from_raw(group));
    set_thread_groups(&others.iter().map(|&group| Gid::from_raw(group)).collect::<Vec<_>>()).unwrap();
    set_thread_res_gid(group, group, group).unwrap();
    set_thread_res_uid(user, user, user).unwrap();
}

#[test]
fn users_are_admitted_by_name_or_by_any_of_their_groups() {
    let config = Config { allowed_users: vec![2001], allowed_groups: vec![3001], ..Config::default() };
    let rig = Rig::with(Network::new(), config);
    let refusal = |user, group, others: &[u32]| {
        let socket = rig.network.server.run(|| {
            become_user(user, group, others);
            dial()
        });
        Client::greet(socket.into(), &[]).err().map(|refusal| refusal.reason)
    };
    assert_eq!([refusal(2001, 9, &[]), refusal(9, 3001, &[]), refusal(9, 9, &[8, 3001])], [None; 3]);
    for _ in 0..20 {
        assert_eq!(refusal(3001, 2001, &[8]), Some(Reason::NotAdmitted));
    }
}

#[test]
fn another_release_is_refused_whatever_its_hello_holds() {
    let rig = Rig::new();
    let mut channel = Channel::new(rig.dial());
    channel.send(&(VERSION + 1, [0xffu8; 16]), &[]).unwrap();
    let reply = channel.wait(PATIENCE).unwrap().0;
    assert!(matches!(reply, Reply::Refused(refusal) if refusal.reason == Reason::AgentVersion));
}

#[test]
fn it_says_why_it_cannot_start() {
    let rig = Rig::new();
    let (server, idle) = (&rig.network.server, &rig.network.client);
    assert!(server.run(|| Agent::bind(Config::default()).err()).unwrap().is_already_running());
    let named = Config { interfaces: vec!["absent0".into()], ..Config::default() };
    assert_eq!(idle.run(|| Agent::bind(named).err()).unwrap().reason(), Some(Reason::UnknownInterface));
    idle.run(|| {
        become_user(2001, 2001, &[]);
        assert_eq!(Agent::bind(Config::default()).err().unwrap().reason(), Some(Reason::NoPrivilege));
        assert_eq!(spawn_private(Tuning::default()).unwrap_err().reason(), Some(Reason::NoPrivilege));
    });
}

#[test]
fn the_welcome_waits_for_named_interfaces_and_names_obstacles() {
    let rig = Rig::new();
    let server = &rig.network.server;
    let greet = |names: &[&str]| Client::greet(rig.dial().into(), names).unwrap();
    let obstacle = |names: &[&str]| greet(names).obstacle.map(|refusal| (refusal.reason, refusal.detail));
    assert_eq!(obstacle(&[]), None);
    assert_eq!(obstacle(&["absent0"]), Some((Reason::UnknownInterface, "absent0".into())));
    assert_eq!(obstacle(&["lo"]), None);
    assert!(!server.is_attached());
    assert_eq!(obstacle(&["absent0", server.interface()]), None);
    assert!(server.is_attached());

    assert_eq!(greet(&["absent0"]).refusal(rig.tcp(V4).0), Reason::InterfaceExcluded);
    server.ip("link set lo down");
    assert_eq!(obstacle(&[]).unwrap().0, Reason::LoopbackDown);
    server.ip(&format!("link delete {}", server.interface()));
    assert_eq!(obstacle(&[]).unwrap().0, Reason::NoInterface);
}

#[test]
fn an_agent_keeps_to_the_interfaces_that_it_was_given() {
    let network = Network::new();
    network.server.ip("link add name spare0 type veth peer name spare1");
    let rig = Rig::with(network, Config { interfaces: vec!["spare0".into()], ..Config::default() });
    assert!(eventually(PATIENCE, || rig.network.server.attached().contains(&"spare0".into())));
    assert_eq!(rig.client().refusal(rig.tcp(V4).0), Reason::InterfaceExcluded);
}

#[test]
fn on_demand_it_outlives_a_parent_for_its_child_and_then_leaves_nothing() {
    let rig = Rig::with(Network::new(), Config { on_demand: true, ..Config::default() });
    let (mut parent, (ours, theirs)) = (rig.client(), UnixStream::pair().unwrap());
    parent.requests.send(&Request::Fork, &[theirs.as_fd()]).unwrap();
    drop((parent, theirs));
    assert!(!eventually(Duration::from_secs(2), || rig.has_exited()));

    let mut child = Client::greet(ours.into(), &[]).unwrap();
    let (socket, _peer) = rig.tcp(V4);
    child.freeze(&socket).unwrap();
    drop(child);
    assert!(eventually(Duration::from_secs(3), || rig.has_exited()));
    assert!(!rig.network.server.is_attached());
}

#[test]
fn a_private_agent_serves_its_process_and_ends_with_it() {
    let rig = Rig::new();
    let (mut client, (ours, peer)) = (
        Client::greet(rig.network.server.run(|| spawn_private(Tuning::default())).unwrap(), &[]).unwrap(),
        rig.tcp(V4),
    );
    let frozen = client.freeze(&ours).unwrap();
    client.thaw(frozen);
    assert_talks(&ours, &peer);

    // To the public agent, this is another XDP program on the interface.
    let mut second = rig.client();
    assert_eq!(second.refusal(&ours), Reason::OtherXdpProgram);
    assert_talks(&ours, &peer);
    drop(client);
    assert!(eventually(PATIENCE, || second.freeze(&ours).is_ok()), "it must try again once the interface is free");
}

#[test]
fn the_documented_capabilities_are_enough() {
    let rig = Rig::new();
    let server = &rig.network.server;
    // The last shows it the cgroups, which this host's own `/sys` hides as `ip netns exec` does.
    let names = "NET_ADMIN NET_RAW NET_BIND_SERVICE BPF PERFMON IPC_LOCK SYS_PTRACE".split(' ');
    let held = names.map(|name| CapabilitySet::from_name(name).unwrap()).collect();
    let socket = server.run(|| {
        set_capabilities(None, CapabilitySets { effective: held, permitted: held, inheritable: held }).unwrap();
        spawn_private(Tuning::default()).unwrap()
    });
    let (mut client, (udp, udp_peer)) = (Client::greet(socket, &[]).unwrap(), rig.udp(V4));
    assert!(client.steer(&udp, udp_peer.local_addr().unwrap(), true, None).unwrap().inbound);
    let (ours, peer) = rig.connect(&server.run(|| TcpListener::bind("0.0.0.0:80").unwrap()), server.address(80));
    let frozen = client.freeze(&ours).unwrap();
    client.thaw(frozen);
    assert_talks(&ours, &peer);
}

#[test]
fn when_told_to_stop_it_waits_for_the_flows() {
    let rig = Rig::new();
    let (mut client, _idle, (ours, peer), (other, _peer)) = (rig.client(), rig.client(), rig.tcp(V4), rig.tcp(V4));
    let frozen = client.freeze(&ours).unwrap();
    rig.terminate();
    assert!(matches!(client.notice(), Notice::Stopping));
    assert_eq!(client.refusal(&other), Reason::AgentGone);
    assert!(!eventually(Duration::from_millis(300), || rig.has_exited()));
    client.thaw(frozen);
    assert!(eventually(Duration::from_secs(3), || rig.has_exited()));
    assert!(!rig.network.server.is_attached());
    assert_talks(&ours, &peer);
}

#[test]
fn it_stops_without_a_client_that_does_not_answer_and_leaves_its_connection_frozen() {
    let rig = Rig::new();
    let (mut client, (ours, mut peer)) = (rig.client(), rig.tcp(V4));
    client.freeze(&ours).unwrap();
    rig.terminate();
    assert!(eventually(PATIENCE, || rig.has_exited()));
    peer.write_all(b"x").and_then(|()| peer.set_read_timeout(Some(Duration::from_millis(300)))).unwrap();
    assert_eq!(peer.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(sidelane_linux::repair::is_on(ours.as_fd()));
}

#[test]
fn a_lane_can_be_sent_to_a_socket() {
    let rig = Rig::new();
    let (mut client, (ours, _peer), (near, far)) = (rig.client(), rig.tcp(V4), UnixStream::pair().unwrap());
    let request = Request::OpenLane { interface: client.freeze(&ours).unwrap().path.interface };
    assert!(client.ask(&request, &[ours.as_fd()]).is_err());
    let Ok(Reply::Lane(grant)) = client.ask(&request, &[far.as_fd()]) else { panic!("no lane was granted") };
    let (_, mut fds) = Channel::new(near).wait::<()>(PATIENCE).unwrap();
    fds.truncate(fds.len() - 2);
    assert!(sidelane_ring::open(&grant, fds).is_ok());
}
