//! The testbed's own promises: a working link, true counters, and nothing left behind.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use sidelane_testbed::{Bypass, Host, Link, Network, Process, Signal, eventually};

const LIMIT: Duration = Duration::from_secs(20);

fn is_alive(pid: u32) -> bool {
    // A zombie has no namespaces.
    fs::metadata(format!("/proc/{pid}/ns/net")).is_ok()
}

fn start_daemon(host: &Host) -> u32 {
    Process::spawn(host.command("setsid").args(["--fork", "sleep", "30"]), LIMIT).wait().success();
    let [daemon] = host.pids()[..] else { panic!("expected one process, not {:?}", host.pids()) };
    daemon
}

#[test]
fn the_kernel_is_seen_to_carry_plain_tcp_over_both_families() {
    let Network { client, server } = &Network::new();
    assert!(!server.has_port(7) && !server.is_attached());
    let listener = server.run(|| TcpListener::bind("[::]:7").unwrap());
    server.await_port(7);
    for address in [server.address(7), (server.ipv6(), 7).into()] {
        let bypass = Bypass::start(server, client);
        let mut near = client.run(|| TcpStream::connect(address).unwrap());
        let (mut far, _) = listener.accept().unwrap();
        for _ in 0..500 {
            near.write_all(b"x").unwrap();
            far.read_exact(&mut [0]).unwrap();
            far.write_all(b"y").unwrap();
            near.read_exact(&mut [0]).unwrap();
        }
        assert!(bypass.frames() >= 500 && bypass.share() < 0.05, "{} of {}", bypass.share(), bypass.frames());
    }
}

#[test]
fn frames_that_never_reach_the_stack_count_as_bypassed() {
    let Network { client, server } = &Network::new();
    server.nft("add table ip t; add chain ip t c { type filter hook input priority 0; policy drop; }");
    let _receiver = server.run(|| std::net::UdpSocket::bind("0.0.0.0:7").unwrap());
    let sender = client.run(|| std::net::UdpSocket::bind("0.0.0.0:0").unwrap());
    let bypass = Bypass::start(server, client);
    assert_eq!(sender.send_to(b"x", server.address(7)).unwrap(), 1);
    assert_eq!(bypass.share(), 1.0);
}

#[test]
fn threads_and_commands_see_the_link_as_asked() {
    let Network { client, server } = &Network::with(Link { queues: 4, mtu: 9000 });
    assert_eq!(client.run(|| fs::read_to_string("/sys/class/net/client0/mtu").unwrap()), "9000\n");
    assert_eq!(server.tool("ls", "/sys/class/net/server0/queues").lines().count(), 8);
    assert!(!fs::exists("/sys/class/net/client0").unwrap());
    let status = Process::spawn(server.pinned_command("cat").arg("/proc/self/status"), LIMIT).wait().stdout;
    assert!(status.contains(&format!("Cpus_allowed_list:\t{}\n", server.cpu())), "{status}");
}

#[test]
#[should_panic(expected = "`sleep 30` was still running after 50ms")]
fn a_process_is_killed_at_its_limit() {
    Process::spawn(Command::new("sleep").arg("30"), Duration::from_millis(50)).wait();
}

#[test]
fn a_daemon_ends_with_its_own_host_only() {
    let Network { client, server } = Network::new();
    let (doomed, spared) = (start_daemon(&client), start_daemon(&server));
    drop(client);
    assert!(!is_alive(doomed) && is_alive(spared));
}

#[test]
fn a_daemon_ends_when_the_owner_is_killed() {
    const ROLE: &str = "TESTBED_OWNER";
    if env::var_os(ROLE).is_some() {
        let network = Network::new();
        eprintln!("{} started", start_daemon(&network.server));
        return thread::sleep(LIMIT);
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--exact", "a_daemon_ends_when_the_owner_is_killed", "--nocapture"]).env(ROLE, "1");
    let mut owner = Process::spawn(&mut again, LIMIT);
    owner.await_output(" started");
    let daemon = owner.stderr().split(' ').next().unwrap().parse().unwrap();
    assert!(is_alive(daemon));
    owner.signal(Signal::KILL);
    assert!(eventually(Duration::from_secs(5), || !is_alive(daemon)));
}
