//! Accelerated subscribers: many, slow, stopped, and with many groups.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use sidelane::Mode;
use sidelane_testbed::{Process, eventually};
use sidelane_tests::{AUTO, LATENCY, LIMIT, PORT, Rig, agent_pid};

use crate::feed::{BURST, FIRST, Feed, PATIENCE, SECOND, await_members, groups, rig, subscribe};

fn each_gets_everything_from_its_lane(rig: &Rig, cases: &[(usize, usize, u64)]) {
    for &(family, ours, plain) in cases {
        let group = groups(1)[family];
        let profiles = [Some(AUTO), Some(LATENCY)].into_iter().cycle().take(ours).chain((0..plain).map(|_| None));
        let subscribers: Vec<_> = profiles.map(|flags| subscribe(rig, flags, &[(group, FIRST)])).collect();
        await_members(rig, ours);
        rig.assert_mode();
        let (mut feed, count) = (Feed::new(rig, 0, group, FIRST), 1000);
        let before = feed.counted(rig);
        (0..count).for_each(|_| feed.send());
        Feed::finish(&[&feed], subscribers);
        let [seen, read] = [0, 1].map(|which| feed.counted(rig)[which] - before[which]);
        assert!(read - plain * (count + 1) < count / 100, "{ours} and {plain} have read {read} from the kernel");
        assert!(plain > 0 || seen < count / 10, "the kernel has seen {seen} for {ours}");
    }
}

#[test]
fn any_mix_of_subscribers_gets_everything_once_and_ours_from_their_lanes() {
    each_gets_everything_from_its_lane(&rig(), &[(0, 1, 0), (1, 2, 0), (0, 8, 0), (1, 1, 1), (0, 2, 1), (1, 8, 2)]);
}

#[test]
fn so_it_does_beside_xdp() {
    each_gets_everything_from_its_lane(&rig().in_mode(Mode::Copy), &[(1, 1, 0), (0, 2, 1), (1, 8, 0)]);
}

/// Whether a BPF map that a process has mapped with these `permissions` has `bytes` in its first 128 KiB.
fn has_in_a_map(pid: u32, permissions: &str, bytes: &[u8]) -> bool {
    let (maps, memory) =
        (fs::read_to_string(format!("/proc/{pid}/maps")).unwrap(), File::open(format!("/proc/{pid}/mem")).unwrap());
    maps.lines().filter(|line| line.contains(permissions) && line.ends_with("bpf-map")).any(|line| {
        let (start, mut part) = (u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap(), vec![0; 128 << 10]);
        memory.read_exact_at(&mut part, start).is_ok() && part.windows(bytes.len()).any(|window| window == bytes)
    })
}

#[test]
fn several_processes_read_one_copy() {
    let (rig, [group, _]) = (rig(), groups(1));
    let subscribers = [AUTO, LATENCY].map(|flags| subscribe(&rig, Some(flags), &[(group, FIRST)]));
    await_members(&rig, 2);
    let mut feed = Feed::new(&rig, 77, group, FIRST);
    let is_written_once = || {
        let datagram = [&[feed.number][..], &feed.sent.to_be_bytes()].concat();
        feed.send();
        subscribers
            .iter()
            .all(|it| has_in_a_map(it.id(), "r--s", &datagram) && !has_in_a_map(it.id(), "rw-s", &datagram))
    };
    assert!(eventually(PATIENCE, is_written_once));
    Feed::finish(&[&feed], subscribers);
}

#[test]
fn the_first_datagram_is_bypassed_and_so_is_one_after_a_silence() {
    let rig = rig();
    let subscribers = groups(1).map(|group| subscribe(&rig, Some(AUTO), &[(group, FIRST)]));
    await_members(&rig, 2);
    let mut feeds = groups(1).map(|group| Feed::new(&rig, 0, group, FIRST));
    feeds.iter_mut().for_each(Feed::send);
    // Longer than any other flow may be idle in a lane under this profile.
    sleep(Duration::from_secs(3));
    for (mut feed, subscriber) in feeds.into_iter().zip(subscribers) {
        feed.send();
        Feed::finish(&[&feed], [subscriber]);
        assert_eq!(feed.counted(&rig)[1], 0, "{} was read from the kernel", feed.group);
    }
}

#[test]
fn a_stopped_subscriber_costs_the_others_nothing_and_loses_nothing() {
    let (rig, [group, _]) = (rig(), groups(1));
    let subscribers = [0; 2].map(|_| subscribe(&rig, Some(LATENCY), &[(group, FIRST)]));
    await_members(&rig, 2);
    let mut feed = Feed::new(&rig, 0, group, FIRST);
    subscribers[0].signal(Signal::STOP);
    // More than a ring holds.
    for _ in 0..500 {
        (0..99).for_each(|_| feed.send_at_once());
        feed.send();
    }
    assert_eq!(feed.counted(&rig)[1], 0, "the other has read from the kernel");
    subscribers[0].signal(Signal::CONT);
    feed.await_bypass(&rig);
    Feed::finish(&[&feed], subscribers);
}

#[test]
fn bursts_at_a_busy_reader_lose_nothing() {
    let rig = rig();
    for (group, profile) in groups(1).into_iter().zip([AUTO, LATENCY]) {
        let subscribers = [Some(profile), None].map(|flags| subscribe(&rig, flags, &[(group, FIRST)]));
        await_members(&rig, 1);
        let mut feed = Feed::new(&rig, 0, group, FIRST);
        feed.order(b'w');
        (0..50_000).for_each(|_| feed.send_at_once());
        Feed::finish(&[&feed], subscribers);
    }
}

#[test]
fn starting_processes_amid_a_feed_loses_and_doubles_nothing() {
    let rig = rig();
    for group in groups(1) {
        let subscribers = [Some(LATENCY), Some(AUTO)].map(|flags| subscribe(&rig, flags, &[(group, FIRST)]));
        await_members(&rig, 2);
        let mut feed = Feed::new(&rig, 0, group, FIRST);
        for round in 0..10 {
            feed.order(b's');
            (0..round * 20).for_each(|_| feed.send_at_once());
            (0..BURST).for_each(|_| feed.send());
        }
        feed.await_bypass(&rig);
        Feed::finish(&[&feed], subscribers);
    }
}

#[test]
fn the_agents_death_amid_a_feed_loses_and_doubles_nothing() {
    let (rig, [group, _]) = (rig(), groups(1));
    let subscribers = [Some(LATENCY), Some(AUTO), None].map(|flags| subscribe(&rig, flags, &[(group, FIRST)]));
    await_members(&rig, 2);
    let mut feed = Feed::new(&rig, 0, group, FIRST);
    subscribers[1].signal(Signal::STOP);
    (0..BURST).for_each(|_| feed.send());
    kill_process(Pid::from_raw(agent_pid(&rig.server).unwrap() as i32).unwrap(), Signal::KILL).unwrap();
    (0..20 * BURST).for_each(|_| feed.send());
    subscribers[1].signal(Signal::CONT);
    (0..20 * BURST).for_each(|_| feed.send());
    Feed::finish(&[&feed], subscribers);
}

#[test]
fn one_socket_takes_thousands_of_groups_from_two_interfaces() {
    const COUNT: u32 = 1500;
    let rig = rig();
    rig.add_second_link();
    rig.server.sysctl("net.ipv4.igmp_max_memberships", "4000");
    rig.server.sysctl("net.core.optmem_max", "1000000");
    let (first, links) = (Ipv4Addr::new(239, 18, 1, 1), [FIRST, SECOND]);
    let subscriber = subscribe(&rig, Some(AUTO), &links.map(|link| (format!("{first}+{COUNT}"), link)));
    await_members(&rig, 1);
    // Both links have the same groups. Each link's datagrams are numbered as one feed.
    let mut feeds = [0, 1].map(|number| Feed::new(&rig, number, first.into(), links[usize::from(number)]));
    feeds.iter_mut().for_each(|feed| feed.await_bypass(&rig));
    let [_, before] = feeds[0].counted(&rig);
    for step in 0..COUNT {
        for feed in &mut feeds {
            feed.group.set_ip(Ipv4Addr::from_bits(first.to_bits() + step).into());
            feed.send();
        }
    }
    Feed::finish(&feeds.each_ref(), [subscriber]);
    assert_eq!(feeds[0].counted(&rig)[1], before, "some were read from the kernel");
}

#[test]
fn an_event_loop_reads_on_while_the_agent_keeps_a_new_member_waiting() {
    const LOOP: &str = "
import select, socket, sys
def open_for(group):
    s = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    s.bind((group, PORT))
    poller.register(s, select.EPOLLIN)
    s.setsockopt(0, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(group) + socket.inet_aton('198.18.0.2'))
    return s
poller = select.epoll()
first = open_for('239.18.1.1')
poller.register(sys.stdin, select.EPOLLIN)
poller.poll()
poller.unregister(sys.stdin)
second = open_for('239.18.2.1')
print('joined', flush=True)
while poller.poll():
    print(int.from_bytes(second.recv(9), 'big'), 'has come', flush=True)
";
    let rig = rig();
    rig.write("loop.py", LOOP.replace("PORT", &PORT.to_string()));
    let mut command = rig.command(&rig.server, "./sidelane run python3 loop.py");
    let mut program = Process::spawn(command.stdin(Stdio::piped()), LIMIT);
    await_members(&rig, 1);
    let agent = Pid::from_raw(agent_pid(&rig.server).unwrap() as i32).unwrap();
    kill_process(agent, Signal::STOP).unwrap();
    drop(program.take_stdin());
    program.await_output("joined");
    let mut feed = Feed::new(&rig, 0, groups(2)[0], FIRST);
    for number in 0..10 {
        sleep(Duration::from_millis(10));
        feed.send();
        program.await_output(&format!("{number} has come"));
    }
    kill_process(agent, Signal::CONT).unwrap();
    // A program that had waited for the agent would have given it up, and the first member with it.
    let is_served = eventually(PATIENCE, || feed.is_bypassed(&rig));
    let report: Value = serde_json::from_str(&rig.status("--json")).unwrap();
    let first = &report["processes"][0]["sockets"][0];
    assert!(is_served && first["accelerated"] == true && first["counters"]["promotions"] == 1, "{report}");
}
