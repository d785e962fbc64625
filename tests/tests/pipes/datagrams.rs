//! UDP sockets in several processes.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use sidelane_testbed::{Host, Network, Process, Signal, eventually};
use sidelane_tests::{AS_NOBODY, EAGER, Footprint, PATIENCE, Rig, Tracer, start_agent, stop_dump};

use crate::caller::{Caller, spoil_pipe};

const READER: u16 = 7000;

struct Talker {
    caller: Caller,
    host: Host,
    address: SocketAddr,
}

fn rig() -> Rig {
    Rig::on(Network::local).with_program("talker")
}

fn launcher() -> String {
    format!("./sidelane run {EAGER} --")
}

impl Talker {
    fn on(rig: &Rig, host: &Host, prefix: &str, port: u16) -> Self {
        Self::of(Caller::run(rig, host, &format!("{prefix} ./talker {port}")), host, port)
    }

    /// One with `SO_REUSEADDR`.
    fn sharing(rig: &Rig, prefix: &str, port: u16) -> Self {
        Self::of(Caller::run(rig, &rig.server, &format!("{prefix} ./talker {port} shared")), &rig.server, port)
    }

    fn of(mut caller: Caller, host: &Host, port: u16) -> Self {
        caller.does("rest");
        Self { caller, host: host.clone(), address: host.address(port) }
    }

    fn new(rig: &Rig, port: u16) -> Self {
        Self::on(rig, &rig.server, &launcher(), port)
    }

    #[track_caller]
    fn send(&mut self, to: &Self, count: u32) {
        self.caller.does(&format!("send {} {count}", to.address));
    }

    /// Sends a batch, which must arrive. Returns how many of its datagrams the reader's kernel saw.
    #[track_caller]
    fn reach(&mut self, to: &mut Self) -> u64 {
        let before = to.host.counters().kernel_packets();
        self.send(to, 100);
        assert_eq!(to.caller.ask("take 100"), format!("Ok([({}, 100)])", self.address.port()));
        to.host.counters().kernel_packets() - before
    }

    #[track_caller]
    fn await_bypass(&mut self, to: &mut Self) {
        assert!(eventually(PATIENCE, || self.reach(to) == 0), "the flow stays in the kernel");
    }
}

#[test]
fn either_profile_gives_pipes_that_status_and_dump_show() {
    for launcher in [launcher(), "./sidelane run --spin 20 --".into()] {
        let rig = rig();
        let [mut reader, mut writer] = [READER, 7001].map(|port| Talker::on(&rig, &rig.server, &launcher, port));
        writer.await_bypass(&mut reader);
        assert_eq!(rig.status("").matches("lane: lo").count(), 2, "{}", rig.status(""));
        let capture = rig.dump("-w all.pcapng");
        reader.await_bypass(&mut writer);
        assert_eq!(writer.reach(&mut reader), 0);
        assert!(stop_dump(capture).contains(" 0 dropped"));
        assert_eq!(rig.tshark("all.pcapng", &format!("udp.dstport=={READER}"), "udp.length"), vec![["12"]; 100]);
    }
}

/// What befalls the sockets while the datagrams wait.
type Meanwhile = fn(&mut Talker, &mut [Talker; 3], &mut Option<Process>);

#[test]
fn datagrams_of_several_pipes_and_a_plain_sender_keep_their_order() {
    let befalls: [Meanwhile; 5] = [
        |_, _, _| (),
        |reader, _, _| _ = reader.caller.does("leave"),
        |_, writers, _| writers.iter_mut().for_each(|writer| writer.caller.process.signal(Signal::KILL)),
        |_, _, agent| *agent = None,
        |reader, _, agent| {
            *agent = None;
            reader.caller.does("leave");
        },
    ];
    for (number, meanwhile) in befalls.into_iter().enumerate() {
        let rig = rig();
        let mut agent = Some(start_agent(&rig, &rig.server, "--allow-user nobody"));
        let mut reader = Talker::on(&rig, &rig.server, &format!("{AS_NOBODY} {}", launcher()), READER);
        let mut writers = [Talker::new(&rig, 7001), Talker::new(&rig, 7002), Talker::on(&rig, &rig.server, "", 7003)];
        let are_piped = || writers[..2].iter_mut().map(|writer| writer.reach(&mut reader)).sum::<u64>() == 0;
        assert!(eventually(PATIENCE, are_piped), "the flows stay in the kernel");
        let runs = [(7001, 3), (7002, 1), (7001, 1), (7002, 5), (7003, 2), (7001, 1), (7003, 1), (7002, 2)];
        runs.iter().for_each(|(port, count)| writers[port - 7001].send(&reader, *count));
        meanwhile(&mut reader, &mut writers, &mut agent);
        let before = rig.server.counters().kernel_packets();
        assert_eq!(reader.caller.ask("rest"), format!("Ok({runs:?})"), "{number}");
        if number == 0 {
            assert_eq!(rig.server.counters().kernel_packets() - before, 6);
            writers[0].await_bypass(&mut reader);
        }
    }
}

/// Kills the agent after so many calls from the making of a pipe on, leaving out the examination of sockets. Returns whether it
/// had answered both ends by then.
fn kill_while_piping(agent: &Process, calls: usize) -> bool {
    let (tracer, mut filters) = (Tracer::seize(agent.id()), 0);
    while tracer.step().0 != libc::SYS_memfd_create {}
    let steps = std::iter::repeat_with(|| tracer.step_to_change());
    let is_done = steps.take(calls).any(|(call, arguments)| {
        filters += usize::from(call == libc::SYS_setsockopt && arguments[2] == libc::SO_ATTACH_BPF as u64);
        filters == 2 && call == libc::SYS_epoll_pwait
    });
    agent.signal(Signal::KILL);
    is_done
}

#[test]
fn no_datagram_is_lost_whenever_the_agent_is_killed() {
    let rig = rig();
    let launcher = format!("{AS_NOBODY} {}", launcher());
    let last = (0..1000).find(|calls| {
        let agent = start_agent(&rig, &rig.server, "--allow-user nobody");
        let [mut reader, mut writer] = [READER, 7001].map(|port| Talker::on(&rig, &rig.server, &launcher, port));
        let is_done = thread::scope(|scope| {
            let killing = scope.spawn(|| kill_while_piping(&agent, *calls));
            while !killing.is_finished() {
                writer.reach(&mut reader);
            }
            killing.join().unwrap()
        });
        agent.wait();
        assert!(eventually(PATIENCE, || writer.reach(&mut reader) == 100), "after {calls} calls");
        if calls % 8 == 0 {
            let _next = start_agent(&rig, &rig.server, "--allow-user nobody");
            writer.await_bypass(&mut reader);
        }
        is_done
    });
    assert!(last > Some(20), "{last:?}");
}

#[test]
fn a_burst_at_an_idle_reader_keeps_what_the_kernel_would() {
    let rig = rig();
    let kept = |reader: &mut Talker, writer: &mut Talker| {
        writer.send(reader, 5000);
        let answer = reader.caller.ask("rest");
        answer.trim_end_matches([')', ']']).rsplit(' ').next().unwrap().parse::<u32>().unwrap()
    };
    let [mut reader, mut writer] = [7002, 7003].map(|port| Talker::on(&rig, &rig.server, "", port));
    let by_kernel = kept(&mut reader, &mut writer);
    let [mut reader, mut writer] = [READER, 7001].map(|port| Talker::new(&rig, port));
    writer.await_bypass(&mut reader);
    let piped = kept(&mut reader, &mut writer);
    assert!((by_kernel..5 * by_kernel).contains(&piped), "{piped} against {by_kernel}");
}

#[test]
fn the_next_socket_on_a_dead_readers_port_gets_its_datagrams() {
    let rig = rig();
    let _agent = start_agent(&rig, &rig.server, "");
    let (mut reader, mut writer) = (Talker::new(&rig, READER), Talker::new(&rig, 7001));
    for prefix in [launcher(), String::new()] {
        writer.await_bypass(&mut reader);
        drop(reader);
        reader = Talker::on(&rig, &rig.server, &prefix, READER);
        writer.reach(&mut reader);
    }
    assert!(eventually(PATIENCE, || writer.reach(&mut reader) == 100 && rig.status("").contains("PlainPeer")));
}

#[test]
fn a_socket_that_may_share_its_port_only_sends_by_its_pipe_and_yields_to_the_next_at_once() {
    let rig = rig();
    let (mut server, mut client) = (Talker::sharing(&rig, &launcher(), READER), Talker::new(&rig, 7001));
    server.await_bypass(&mut client);
    assert_eq!((client.reach(&mut server), server.reach(&mut client)), (100, 0));
    let mut next = Talker::sharing(&rig, "", READER);
    assert_eq!((client.reach(&mut next), server.caller.ask("rest")), (100, "Ok([])".into()));
}

#[test]
fn a_socket_whose_datagrams_are_mostly_plain_leaves_its_pipes() {
    let rig = rig();
    let (mut reader, mut writer) = (Talker::new(&rig, READER), Talker::new(&rig, 7001));
    let mut plain = Talker::on(&rig, &rig.server, "", 7002);
    writer.await_bypass(&mut reader);
    assert!(eventually(PATIENCE, || plain.reach(&mut reader) == 100 && !rig.status("").contains("lane: lo")));
    writer.await_bypass(&mut reader);
}

/// By then the writer asks only every two seconds, and the reader gets many datagrams by the kernel before it has.
#[test]
fn a_flood_gets_its_pipe_when_a_plain_reader_is_replaced() {
    let rig = rig();
    let (mut plain, mut writer) = (Talker::on(&rig, &rig.server, "", READER), Talker::new(&rig, 7001));
    let end = Instant::now() + Duration::from_millis(1500);
    while Instant::now() < end {
        assert_eq!(writer.reach(&mut plain), 100);
    }
    drop(plain);
    writer.await_bypass(&mut Talker::new(&rig, READER));
}

#[test]
fn the_firewall_is_obeyed() {
    let rig = rig();
    let (mut reader, mut writer) = (Talker::new(&rig, READER), Talker::new(&rig, 7001));
    writer.await_bypass(&mut reader);
    rig.server
        .nft(&format!("table inet t {{ chain c {{ type filter hook input priority 0; udp dport {READER} drop; }}; }}"));
    assert!(eventually(PATIENCE, || !rig.status("").contains("lane: lo")), "{}", rig.status(""));
    writer.send(&reader, 100);
    assert_eq!(reader.caller.ask("rest"), "Ok([])");
}

#[test]
fn a_peer_on_a_wire_takes_the_socket_from_its_pipes() {
    let rig = Rig::new().with_program("talker");
    let (mut reader, mut near) = (Talker::new(&rig, READER), Talker::new(&rig, 7001));
    let mut far = Talker::on(&rig, &rig.client, "", 7002);
    near.await_bypass(&mut reader);
    far.await_bypass(&mut reader);
    assert!((0..5).all(|_| (near.reach(&mut reader), far.reach(&mut reader)) == (100, 0)));
}

/// `cargo xtask soak` sets `SOAK_SECONDS`.
#[test]
fn writers_that_die_leave_or_spoil_their_pipes_harm_no_other_and_leave_nothing() {
    let seconds = env::var("SOAK_SECONDS").map_or(3, |seconds| seconds.parse().expect("SOAK_SECONDS"));
    let rig = rig().with_limit(Duration::from_secs(seconds) + 6 * PATIENCE);
    let agent = start_agent(&rig, &rig.server, "");
    let (mut reader, mut steady) = (Talker::new(&rig, READER), Talker::new(&rig, 7001));
    steady.await_bypass(&mut reader);
    let ids = [agent.id(), reader.caller.process.id()];
    let (fds, mut rng) = (|| ids.map(|id| Footprint::of(id).fds), Rng::with_seed(1));
    let (before, end) = (fds(), Instant::now() + Duration::from_secs(seconds));
    for port in (8000..30_000).take_while(|_| Instant::now() < end) {
        let mut writer = Talker::new(&rig, port);
        writer.await_bypass(&mut reader);
        writer.send(&reader, 10);
        match port % 3 {
            0 => assert_eq!(reader.caller.ask("take 10"), format!("Ok([({port}, 10)])")),
            1 => _ = writer.caller.does("leave"),
            _ => thread::sleep(Duration::from_micros(rng.u64(..2000))),
        }
        (port % 3 == 0).then(|| spoil_pipe(&writer.caller.process, port.into(), rng.bool()));
        drop(writer);
        let rest = if port % 3 == 0 { "Ok([])".into() } else { format!("Ok([({port}, 10)])") };
        assert_eq!(reader.caller.ask("rest"), rest);
        steady.await_bypass(&mut reader);
    }
    let has_not_grown = || fds().into_iter().zip(before).all(|(now, then)| now <= then);
    assert!(eventually(PATIENCE, has_not_grown), "grown from {before:?} to {:?}", fds());
}
