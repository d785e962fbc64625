//! Clients that die, stall or talk nonsense.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::mem::offset_of;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::net::{SendFlags, sockopt};
use sidelane_checkpoint::{Record, Ticket};
use sidelane_control::{Error, LaneId, Notice, Reply, Request};
use sidelane_flow::{Ending, Mode, Reason, Snapshot, WindowScales};
use sidelane_ring::shared::{Board, Gauges, LANES, Ledger, Ring, Shared};
use sidelane_testbed::{allow_files, eventually};

use crate::connection::InLane;
use crate::rig::*;
use crate::udp::{catch, rearm};

#[track_caller]
pub fn assert_reset(mut peer: &TcpStream) {
    assert_eq!(peer.read(&mut [0]).map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
}

#[track_caller]
fn assert_serves(rig: &Rig) {
    let (mut client, (ours, peer)) = (rig.client(), rig.tcp(V4));
    let frozen = client.freeze(&ours).unwrap();
    let mut lane = InLane::adopt(&mut client, frozen);
    lane.converse(&peer, 10);
    let frozen = lane.export();
    client.thaw(frozen);
    assert_talks(&ours, &peer);
}

#[track_caller]
fn assert_ends_with(mut peer: &TcpStream, expected: &[u8]) {
    let mut rest = Vec::new();
    peer.read_to_end(&mut rest).unwrap();
    assert!(rest == expected, "{} bytes came, for {}", rest.len(), expected.len());
}

/// A connection that has moved on in a lane.
fn in_lane<'a>(client: &'a mut Client, ours: &TcpStream, peer: &TcpStream) -> InLane<'a> {
    let frozen = client.freeze(ours).unwrap();
    let mut lane = InLane::adopt(client, frozen);
    lane.converse(peer, 10);
    lane
}

#[test]
fn another_holder_goes_on_where_a_dead_client_stopped() {
    let rig = Rig::new();
    for (family, len) in [(V4, 100), (V6, 100), (V4, 150_000), (V6, 150_000)] {
        let (mut client, (ours, peer)) = (rig.client(), rig.tcp(family));
        sockopt::set_socket_send_buffer_size_force(&ours, 1 << 20).unwrap();
        let (mut lane, mut bytes) = (in_lane(&mut client, &ours, &peer), vec![0; len]);
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        std::thread::scope(|scope| {
            scope.spawn(|| (&peer).write_all(&bytes).and_then(|()| peer.shutdown(Shutdown::Write)).unwrap());
            lane.drive_until(|lane| lane.connection.ending() == Ending::Closed);
        });
        assert_eq!((lane.receive(&mut [0; 10]), lane.send(&bytes)), (10, len));
        lane.die();

        assert!(read(&peer, len) == bytes);
        // The notices end once the agent has done with the client.
        assert!(matches!(client.notices.wait::<Notice>(PATIENCE), Err(Error::Closed)));
        assert_ends_with(&ours, &bytes[10..]);
        (&ours).write_all(b"and more").unwrap();
        drop(ours);
        assert_ends_with(&peer, b"and more");
    }
}

#[test]
fn a_connection_that_cannot_be_thawed_fails_at_both_ends() {
    let rig = Rig::new();
    let spoil = |client: &Client, at: usize, word: u64| {
        let record = size_of::<Record>();
        client.store.as_ref().unwrap().1.write_all_at(&word.to_ne_bytes(), (record + at) as u64).unwrap();
    };
    for (way, family) in [V4, V6, V4].into_iter().enumerate() {
        let (mut client, (ours, peer)) = (rig.client(), rig.tcp(family));
        let lane = in_lane(&mut client, &ours, &peer);
        match way {
            0 => spoil(lane.client, offset_of!(Record, ending), u64::MAX),
            // 100 MB of unread bytes, in a hole of the file.
            1 => [(0, 100 << 52), (8, (1 << 25 | 27) << 32)]
                .into_iter()
                .for_each(|(at, word)| spoil(lane.client, offset_of!(Record, incoming) + at, word)),
            _ => {}
        }
        if way < 2 {
            lane.die()
        } else {
            drop(lane)
        }
        drop(client);
        assert_reset(&peer);
        assert_eq!((&ours).read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionAborted);
    }
    assert_serves(&rig);
}

#[test]
fn checkpoints_of_nonsense_cost_only_their_own_connections() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(5));
    let (mut bystander, (kept, kept_peer)) = (rig.client(), rig.tcp(V4));
    let mut lane = in_lane(&mut bystander, &kept, &kept_peer);
    let mut vandal = rig.client();
    let pairs: Vec<_> = (0..200).map(|_| rig.tcp(V4)).collect();
    for (ours, _) in &pairs {
        let Ticket { record, serial } = vandal.freeze(ours).unwrap().ticket;
        let words = [(); 14].map(|()| (random.u32(..) >> random.u32(..32) >> random.u32(..32)).to_ne_bytes());
        let (bytes, at) = ([&serial.to_ne_bytes(), words.as_flattened()].concat(), u64::from(record + 1) * 64);
        vandal.store.as_ref().unwrap().1.write_all_at(&bytes, at).unwrap();
    }
    assert!(vandal.store.as_ref().unwrap().1.set_len(0).is_err());
    rustix::net::shutdown(&vandal.requests, rustix::net::Shutdown::Both).unwrap();
    assert!(matches!(vandal.notices.wait::<Notice>(PATIENCE), Err(Error::Closed)));
    lane.converse(&kept_peer, 10);
    assert_serves(&rig);
}

#[test]
fn death_in_the_middle_of_a_switch_loses_nothing() {
    let rig = Rig::new();
    let prepared = || {
        let (mut client, (ours, peer)) = (rig.client(), rig.tcp(V4));
        let frozen = client.freeze(&ours).unwrap();
        (client, frozen, ours, peer)
    };
    let thaw = |Frozen { flow, snapshot, options, .. }| Request::Thaw { flow, snapshot, options };
    // The agent backs out of a switch if the client has gone already. This one goes just after.
    let die_next = |client: &Client| rustix::net::shutdown(&client.requests, rustix::net::Shutdown::Write).unwrap();

    let (mut client, frozen, ours, peer) = prepared();
    client.thaw(frozen);
    sockopt::set_tcp_cork(&ours, true).and(rustix::io::write(&ours, b"corked")).unwrap();
    client.requests.send(&Request::Freeze { lanes: client.lane_ids() }, &[ours.as_fd()]).unwrap();
    drop(ours);
    die_next(&client);
    assert_ends_with(&peer, b"corked");

    let (client, frozen, ours, peer) = prepared();
    let bytes = framed(&postcard::to_stdvec(&thaw(frozen)).unwrap());
    rustix::io::write(&client.requests, &bytes[..bytes.len() - 1]).unwrap();
    drop((client, ours));
    assert_ends_with(&peer, b"");

    let (mut client, mut frozen, ours, peer) = prepared();
    frozen.snapshot.unsent = b"last words".into();
    client.requests.send(&thaw(frozen), &[]).unwrap();
    drop(ours);
    die_next(&client);
    assert_ends_with(&peer, b"last words");
}

#[test]
fn a_dead_clients_lanes_and_steering_are_reclaimed() {
    let rig = Rig::new();
    let (mut client, (ours, peer)) = (rig.client(), rig.udp(V4));
    let latch = client.steer(&ours, peer.local_addr().unwrap(), true, None).unwrap().latch;
    rearm(&client, latch);
    let interface = client.lane_ids()[0].interface;
    allow_files(8 * LANES as usize);
    // The other half is kept for processes that have no lane.
    (1..LANES / 2).for_each(|_| assert!(client.open_lane(interface).is_ok()));
    assert_eq!(client.open_lane(interface).unwrap_err().reason, Reason::TooManyLanes);
    let mut others: Vec<_> = (0..LANES / 2).map(|_| rig.client()).collect();
    others.iter_mut().for_each(|other| assert!(other.open_lane(interface).is_ok()));
    let mut heir = rig.client();
    assert_eq!(heir.open_lane(interface).unwrap_err().reason, Reason::TooManyLanes);
    (0..2000).for_each(|_| assert!(peer.send(b"unread").is_ok()));
    drop((client, others));

    for _ in 0..LANES / 2 {
        assert!(eventually(PATIENCE, || heir.open_lane(interface).is_ok()));
    }
    ours.set_nonblocking(true).unwrap();
    while ours.recv(&mut [0]).is_ok() {}
    ours.set_nonblocking(false).unwrap();
    peer.send(b"plain").unwrap();
    assert_eq!(datagram(&ours), b"plain");
    assert_eq!(heir.caught().len(), 0);
}

#[test]
fn a_client_that_reads_nothing_stalls_nobody_and_loses_nothing() {
    let rig = Rig::new();
    let mut stalled = rig.client();
    let mut asked = 0;
    // The agent stops reading once its replies have no room.
    while stalled.requests.backlog() == 0
        || eventually(Duration::from_millis(200), || stalled.requests.flush().unwrap())
    {
        stalled.requests.send(&Request::Reinject(Vec::new()), &[]).unwrap();
        asked += 1;
        assert!(asked < 100_000, "the agent queues replies without limit");
    }
    let _silent = rig.dial();
    assert_serves(&rig);
    for _ in 0..asked {
        assert!(matches!(stalled.requests.wait(PATIENCE).unwrap().0, Reply::Done));
    }
}

#[test]
fn the_last_close_of_a_lingering_socket_does_not_hold_the_agent() {
    let rig = Rig::new();
    let (mut client, (ours, _peer)) = (rig.client(), rig.tcp(V4));
    sockopt::set_socket_linger(&ours, Some(2 * PATIENCE)).unwrap();
    let mut frozen = client.freeze(ours).unwrap();
    frozen.snapshot.unsent = vec![0; 8 << 20];
    client.thaw(frozen);
    assert_serves(&rig);
}

#[test]
fn one_client_cannot_touch_what_is_anothers() {
    let rig = Rig::new();
    let (mut owner, mut other, (ours, peer), (second, _peer)) = (rig.client(), rig.client(), rig.tcp(V4), rig.tcp(V4));
    let frozen = owner.freeze(&ours).unwrap();
    let (flow, lanes) = (frozen.flow, owner.lane_ids());
    let thaw = Request::Thaw { flow, snapshot: frozen.snapshot.clone(), options: frozen.options };
    assert!(other.ask(&thaw, &[]).is_err() && other.ask(&Request::Abandon(flow), &[]).is_err());
    assert!(other.freeze(&ours).is_err());
    other.order(&Request::CloseLane(lanes[0]));
    assert!(matches!(other.ask(&Request::Freeze { lanes }, &[second.as_fd()]), Ok(Reply::NeedLane { .. })));
    drop(other);
    InLane::adopt(&mut owner, frozen).converse(&peer, 10);
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_le_bytes(), &[0; 4], body].concat()
}

fn random_snapshot(random: &mut fastrand::Rng) -> Snapshot {
    let mut number = || random.u32(..) >> random.u32(..32);
    let [snd_una, snd_wnd, rcv_nxt, rcv_wnd, mss, send, receive, time, a, b, c] = [(); _].map(|()| number());
    let [unacknowledged, unsent, unread] = [a, b, c].map(|length| vec![1; length as usize % 5000]);
    let endings = [Ending::Open, Ending::Closed, Ending::Reset { closed: false }, Ending::Reset { closed: true }];
    Snapshot {
        snd_una,
        snd_wnd,
        unacknowledged,
        unsent,
        rcv_nxt,
        rcv_wnd,
        unread,
        mss: mss as u16,
        scales: WindowScales { send: send as u8 % 40, receive: receive as u8 % 20 },
        sack: random.bool(),
        timestamp: random.bool().then_some(time),
        ending: random.choice(endings).unwrap(),
        ..Snapshot::default()
    }
}

#[test]
fn a_snapshot_of_nonsense_costs_only_its_own_connection() {
    let rig = Rig::new();
    let (mut client, mut random) = (rig.client(), fastrand::Rng::with_seed(2));
    let refused = (0..200).filter(|_| {
        let (ours, _peer) = rig.tcp(random.choice([V4, V6]).unwrap());
        let Frozen { flow, options, .. } = client.freeze(&ours).unwrap();
        let outcome = client.ask(&Request::Thaw { flow, snapshot: random_snapshot(&mut random), options }, &[]);
        client.caught();
        outcome.is_err()
    });
    assert!((1..200).contains(&refused.count()));
    client.close_lanes();
    assert_serves(&rig);
}

#[test]
fn malformed_messages_and_odd_descriptors_get_a_refusal_or_a_hang_up() {
    let rig = Rig::new();
    let (mut bystander, (kept, kept_peer)) = (rig.client(), rig.tcp(V4));
    let frozen = bystander.freeze(&kept).unwrap();
    let (flow, options, interface) = (frozen.flow, frozen.options, frozen.path.interface);
    let ((udp, udp_peer), (pipe, _writer), (unix, _end)) =
        (rig.udp(V4), std::io::pipe().unwrap(), UnixStream::pair().unwrap());
    let (file, remote) = (File::open("/dev/null").unwrap(), udp_peer.local_addr().unwrap());
    let odd = [udp.as_fd(), udp_peer.as_fd(), kept_peer.as_fd(), pipe.as_fd(), file.as_fd(), unix.as_fd()];

    let (mut client, mut random, mut hang_ups) = (rig.client(), fastrand::Rng::with_seed(3), 0);
    for _ in 0..3000 {
        let lane = LaneId { interface, number: random.u32(..) >> random.u32(..32) };
        let packet = sidelane_stack::udp_packet(flow, 0, b"payload").into();
        let request = match random.u8(..10) {
            0 => Request::OpenLane { interface: random.u32(..20) },
            1 => Request::CloseLane(lane),
            2 => Request::Freeze { lanes: vec![lane] },
            3 => Request::Thaw { flow, snapshot: random_snapshot(&mut random), options },
            4 => Request::Abandon(flow),
            5 => Request::Steer { remote, inbound: true, latch: random.bool().then_some(0), lanes: vec![lane] },
            6 => Request::Unsteer(vec![flow]),
            8 => Request::Prepend(vec![(interface, None, packet)]),
            7 => Request::Reinject(vec![packet]),
            _ => Request::Watch { ticket: random.u64(..), was_passed: false },
        };
        if random.bool() {
            let fds: Vec<BorrowedFd<'_>> = (0..random.usize(..3)).map(|_| random.choice(odd).unwrap()).collect();
            let _ = client.ask(&request, &fds);
            continue;
        }
        let mut body = postcard::to_stdvec(&request).unwrap();
        for _ in 0..random.usize(..3) {
            let at = random.usize(..body.len().min(100));
            body[at] = random.u8(..);
        }
        body.truncate(random.usize(..4 * body.len()));
        rustix::net::send(&client.requests, &framed(&body), SendFlags::NOSIGNAL).unwrap();
        match postcard::from_bytes(&body) {
            Ok(Request::Fork) => {}
            Ok(_) => drop(client.requests.wait::<Reply>(PATIENCE).unwrap()),
            Err(_) => {
                assert!(matches!(client.requests.wait(PATIENCE).unwrap().0, Reply::Refused(_)));
                assert_eq!(client.requests.wait::<Reply>(PATIENCE).unwrap_err(), Error::Closed);
                (client, hang_ups) = (rig.client(), hang_ups + 1);
            }
        }
    }
    assert!(hang_ups > 100, "{hang_ups} messages were malformed");

    for _ in 0..200 {
        let mut socket = rig.dial();
        socket.write_all(&(0..random.usize(..40)).map(|_| random.u8(..4)).collect::<Vec<_>>()).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let end = socket.read_to_end(&mut Vec::new());
        assert!(end.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::ConnectionReset), "{end:?}");
    }
    InLane::adopt(&mut bystander, frozen).converse(&kept_peer, 10);
}

#[test]
fn damaged_shared_memory_costs_at_most_an_attachment() {
    [Rig::new, Rig::native].into_iter().for_each(|rig| damage_shared_memory(&rig()));
}

fn damage_shared_memory(rig: &Rig) {
    let (mut vandal, (ours, peer)) = (rig.client(), rig.tcp(V4));
    let interface = vandal.freeze(&ours).unwrap().path.interface;
    vandal.requests.send(&Request::OpenLane { interface }, &[]).unwrap();
    let (Reply::Lane(grant), fds) = vandal.requests.wait(PATIENCE).unwrap() else { panic!("no lane was granted") };
    let mut random = fastrand::Rng::with_seed(4);
    let rings = [libc::XDP_PGOFF_TX_RING as u64, libc::XDP_UMEM_PGOFF_FILL_RING, libc::XDP_UMEM_PGOFF_COMPLETION_RING];
    scribble(fds[0].as_fd(), 0, size_of::<Board>(), &mut random);
    // The ledgers, the mapped ring, and the gauges of a lane that has sockets.
    scribble(fds[1].as_fd(), 0, size_of::<Ledger>(), &mut random);
    scribble(fds[2].as_fd(), 0, size_of::<Gauges>(), &mut random);
    let (umem, socket) = match (grant.mode, &fds[4..]) {
        (Mode::Tc, [umem, socket, _wakeups, _groups, _checkpoints, _standby]) => (umem, socket),
        (Mode::Copy, [gauges, umem, socket, _groups, _checkpoints, _standby]) => {
            scribble(gauges.as_fd(), 0, size_of::<Gauges>(), &mut random);
            (umem, socket)
        }
        other => panic!("{other:?}"),
    };
    rings.into_iter().for_each(|offset| scribble(socket.as_fd(), offset, 4096, &mut random));
    let umem = File::from(umem.try_clone().unwrap());
    assert!(umem.write_all_at(&[0xff; 4096], 0).is_ok() && umem.set_len(0).is_err());
    drop(umem);
    (&peer).write_all(b"into the wreck").unwrap();
    // Let the agent's next look at the fill ring find it so.
    std::thread::sleep(Duration::from_millis(300));
    drop((vandal, fds, ours));
    // The kernel ends it in order, or by a reset if the peer has sent its bytes again by then.
    assert!(matches!((&peer).read(&mut [0]).map_err(|error| error.kind()), Ok(0) | Err(ErrorKind::ConnectionReset)));

    let (mut client, (ours, peer)) = (rig.client(), rig.udp(V4));
    let is_steered = || {
        let Ok(steered) = client.steer(&ours, peer.local_addr().unwrap(), true, None) else { return false };
        rearm(&client, steered.latch);
        peer.send(b"again").unwrap();
        let caught = !client.caught().is_empty();
        client.order(&Request::Unsteer(vec![steered.flow]));
        client.close_lanes();
        std::thread::sleep(Duration::from_millis(50));
        caught
    };
    assert!(eventually(PATIENCE, is_steered), "the interface never recovered");
}

#[test]
fn an_interface_whose_frames_are_lost_is_attached_anew() {
    let rig = Rig::native();
    let (mut client, (ours, peer)) = (rig.client(), rig.udp(V4));
    let remote = peer.local_addr().unwrap();
    let flow = client.steer(&ours, remote, false, None).unwrap().flow;
    let interface = client.lane_ids()[0].interface;
    client.requests.send(&Request::OpenLane { interface }, &[]).unwrap();
    let (Reply::Lane(grant), fds) = client.requests.wait(PATIENCE).unwrap() else { panic!("no lane was granted") };
    let lanes = vec![LaneId { interface, number: grant.lane }];
    let steered = client.ask(&Request::Steer { remote, inbound: true, latch: None, lanes }, &[ours.as_fd()]);
    let Ok(Reply::Steered { latch, .. }) = steered else { panic!("{steered:?}") };

    // Lose the reserve, and then every frame that arrives.
    let gauges = Shared::<Gauges>::map(fds[4].as_fd(), grant.lane, "the gauges").unwrap();
    let rx = Ring::rx(fds[6].as_fd(), grant.ring).unwrap();
    File::from(fds[1].try_clone().unwrap()).write_all_at(&[0; size_of::<Ledger>()], 0).unwrap();
    gauges.0[0].limit.store(1 << 20, SeqCst);
    rearm(&client, latch);
    for _ in 0..3 * grant.ring {
        peer.send(b"lost").unwrap();
        assert!(rx.entries().all(|index| rx.take(index).is_some()));
        rx.consumer().store(rx.producer().load(SeqCst), SeqCst);
    }

    assert!(matches!(client.notice(), Notice::Detach { interface: named } if named == interface));
    client.order(&Request::Unsteer(vec![flow]));
    client.order(&Request::CloseLane(LaneId { interface, number: grant.lane }));
    client.close_lanes();
    drop((gauges, rx, fds));
    let latch = client.steer(&ours, remote, true, None).unwrap().latch;
    rearm(&client, latch);
    catch(&mut client, &peer, b"afresh");
}

fn scribble(fd: BorrowedFd<'_>, offset: u64, length: usize, random: &mut fastrand::Rng) {
    use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
    // SAFETY: the mapping is new, is only written within its length, and is not used after it is unmapped.
    unsafe {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = mmap(std::ptr::null_mut(), length, access, MapFlags::SHARED, fd, offset).unwrap();
        (0..length / 8).for_each(|word| start.cast::<u64>().add(word).write_volatile(random.u64(..)));
        munmap(start, length).unwrap();
    }
}
