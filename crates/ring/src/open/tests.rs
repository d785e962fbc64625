//! A lane of AF_XDP sockets in plain memory, with the test in the place of the kernel.

use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::MAX_TRANSMIT;
use crate::shared::pool::tests::LAYOUT;
use crate::shared::{FRAME, Gauge, HEADROOM, XDP_LANES};

const RING: u32 = 64;

fn grant(queues: u32) -> Grant {
    Grant {
        lane: 0,
        queues,
        mode: Mode::Copy,
        why: None,
        unfinished_checksums: true,
        busy_polls: false,
        ring: RING,
        layout: LAYOUT,
        tenancy: 0,
        is_unguarded: false,
    }
}

fn null() -> OwnedFd {
    File::open("/dev/null").unwrap().into()
}

/// A lane whose RX rings' indices start at `start`.
fn plain(count: u32, start: u32) -> (Rings<OwnedFd>, Arc<Lane<OwnedFd>>) {
    let port = |_| {
        let pool = Pool::plain(LAYOUT, 2);
        pool.grow(LAYOUT.rx_frames);
        Port { socket: null(), umem: Mapping::plain(LAYOUT.bytes()), pool }
    };
    let ports: Box<_> = (0..count).map(port).collect();
    let queues = ports.iter().map(|port| Queue::new(Ring::plain(RING, start), &port.pool)).collect();
    let (source, board) = (Source::Queues(queues, Shared::plain()), Arc::new(Shared::plain()));
    let lane = Lane {
        source,
        beside: None,
        ports,
        tx_port: 0,
        waker: None,
        wakeups: None,
        board,
        grant: grant(count),
        has_read: false.into(),
    };
    let rings = Rings::new(lane, Ring::plain(TX_FRAMES, start));
    let lane = rings.watch.0.clone();
    (rings, lane)
}

impl Lane<OwnedFd> {
    fn queue(&self, number: usize) -> (&Queue, &Gauge) {
        let Source::Queues(queues, gauges) = &self.source else { unreachable!() };
        (&queues[number], &gauges.0[number])
    }

    fn arrive(&self, number: usize, packet: &[u8]) {
        let (rx, port) = (&self.queue(number).0.rx, &self.ports[number]);
        let (index, address) = (rx.producer().load(SeqCst), port.pool.allocate().unwrap() + HEADROOM as u64);
        // SAFETY: the frame came from the fill ring, so nothing else uses it.
        unsafe { port.umem.bytes(address, packet.len()).unwrap().as_mut() }.copy_from_slice(packet);
        rx.slot(index).address.store(address, SeqCst);
        rx.slot(index).len.store(packet.len() as u32, SeqCst);
        self.words().busy[number / 64].fetch_or(1 << (number % 64), SeqCst);
        rx.producer().store(index.wrapping_add(1), SeqCst);
    }
}

#[test]
fn packets_of_every_size_come_out_whole_from_any_queue_across_a_wrap() {
    let (Rings { mut rx, watch, .. }, lane) = plain(130, u32::MAX - 5);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3000 {
        let mut packet = vec![0; random.usize(1..=FRAME - HEADROOM)];
        random.fill(&mut packet);
        lane.arrive(random.usize(..130), &packet);
        assert!(watch.pending());
        assert!(rx.receive().unwrap().bytes == packet);
        assert!(!watch.pending() && rx.receive().is_none());
        if random.bool() {
            rx.recycle();
        }
    }
    rx.recycle();
    assert!(lane.ports.iter().all(|port| port.pool.level() == LAYOUT.rx_frames));
}

#[test]
fn a_spin_leaves_out_a_queue_only_once_it_is_idle_and_read() {
    let (Rings { mut rx, .. }, lane) = plain(70, 0);
    let look = || {
        lane.words().forget_idle(|number| number < 70 && lane.queue(number).0.unread() != 0);
        [0, 1].map(|word| lane.words().watched(word))
    };
    lane.arrive(3, b"read");
    assert!(rx.receive().is_some());
    lane.arrive(69, b"unread");
    assert_eq!([look(), look(), look()], [[1 << 3, 1 << 5], [0, 1 << 5], [0, 1 << 5]]);
    assert_eq!(rx.receive().unwrap().bytes, b"unread");
    assert_eq!(look(), [0, 0]);
}

#[test]
fn a_flooded_queue_neither_runs_dry_nor_hides_another() {
    let (Rings { mut rx, .. }, lane) = plain(2, 0);
    lane.arrive(1, b"quiet");
    let mut receive = |_| {
        lane.arrive(0, b"flood");
        rx.receive().unwrap().bytes == b"quiet"
    };
    assert_eq!((0..1000).map(&mut receive).enumerate().filter(|(_, quiet)| *quiet).collect::<Vec<_>>(), [(16, true)]);
}

#[test]
fn the_limit_recovers_from_packets_that_the_kernel_dropped() {
    let (Rings { mut rx, .. }, lane) = plain(1, 0);
    let gauge = lane.queue(0).1;
    let room = || gauge.limit.load(SeqCst).wrapping_sub(gauge.redirected.load(SeqCst));
    gauge.redirected.store(1000, SeqCst);
    lane.words().refused.store(1, SeqCst);
    rx.recycle();
    assert_eq!(room(), Gauge::room(RING));

    // Eight of those were only late.
    (0..8).for_each(|_| lane.arrive(0, b"late"));
    while rx.receive().is_some() {}
    rx.recycle();
    assert_eq!(room(), Gauge::room(RING));
}

#[test]
fn a_frame_is_reused_only_after_its_completion() {
    let (Rings { mut tx, .. }, lane) = plain(1, u32::MAX - 50);
    assert!(!tx.push(0, |_| ()) && !tx.push(MAX_TRANSMIT + 1, |_| ()));
    let push = |tx: &mut Transmitter<_>| {
        let mut place = None;
        assert_eq!(tx.push(MAX_TRANSMIT, |frame| place = Some(frame.as_ptr())), place.is_some());
        place
    };
    let places: Vec<_> = std::iter::from_fn(|| push(&mut tx)).collect();
    assert_eq!(places.len(), TX_FRAMES as usize);
    [77, 5].iter().for_each(|frame| lane.ports[0].pool.finish(frame * FRAME as u64));
    assert_eq!(push(&mut tx), None, "a frame that is still in the ring is not free, whatever completes");
    tx.take_all();
    assert_eq!([(); 3].map(|()| push(&mut tx)), [Some(places[5]), Some(places[77]), None]);
}

#[test]
fn frames_whose_completions_were_lost_come_back() {
    let (Rings { mut tx, .. }, _lane) = plain(1, 0);
    for _ in 0..2 {
        assert_eq!((0..).take_while(|_| tx.push(60, |_| ())).count(), TX_FRAMES as usize);
        tx.take_all();
        assert!(!tx.push(60, |_| ()));
        std::thread::sleep(std::time::Duration::from_millis(110));
    }
}

#[test]
fn damaged_memory_costs_frames_but_never_leads_outside() {
    let mut random = fastrand::Rng::with_seed(2);
    let (Rings { mut rx, mut tx, .. }, lane) = plain(1, 0);
    let (queue, port) = (lane.queue(0).0, &lane.ports[0]);
    let umem = port.umem.bytes(0, LAYOUT.bytes()).unwrap().addr().get();
    let mut delivered = 0;
    for _ in 0..20_000 {
        let descriptor = queue.rx.slot(random.u32(..));
        descriptor.address.store(random.u64(..) >> random.u8(..64), SeqCst);
        descriptor.len.store(random.u32(..) >> random.u8(..32), SeqCst);
        match random.u8(..50) {
            0 => queue.rx.producer().store(random.u32(..), SeqCst),
            1 => queue.rx.consumer().store(random.u32(..), SeqCst),
            2..5 => queue.rx.consumer().store(queue.cursor.load(SeqCst), SeqCst),
            _ => port.pool.scribble(&mut random),
        }
        if let Some(frame) = rx.receive().map(|frame| frame.bytes).filter(|bytes| !bytes.is_empty()) {
            assert!(frame.as_ptr().addr() - umem + frame.len() <= LAYOUT.bytes());
            delivered += 1;
        }
        rx.recycle();
        tx.push(60, |frame| frame.fill(0));
        tx.reap();
    }
    assert!(delivered > 100, "the damage was too thorough to test anything");
}

#[test]
fn a_bad_grant_is_refused() {
    let refusal = |grant: Grant, fds| open(&grant, (0..fds).map(|_| null()).collect()).err().unwrap().to_string();
    assert!(refusal(Grant { lane: XDP_LANES, ..grant(1) }, 3).contains("out of range"));
    assert!(refusal(grant(0), 1).contains("out of range"));
    assert!(refusal(grant(QUEUES + 1), 3).contains("out of range"));
    assert!(refusal(grant(2), 1).contains("too few descriptors"));
    assert!(refusal(grant(1), 3).contains("cannot map the board"));
}

#[test]
fn vacant_rings_are_inert_and_hold_nothing_of_their_lane() {
    let (old, lane) = plain(2, 0);
    lane.arrive(1, b"unread");
    let Rings { mut rx, mut tx, watch } = Rings::vacant(&old.watch).unwrap();
    drop(old);
    assert!(Arc::into_inner(lane).is_some());

    assert!(!watch.pending() && watch.is_vacant() && !rx.has_frame() && rx.receive().is_none());
    assert!(!tx.push(60, |_| unreachable!()));
    tx.kick();
    tx.reap();
    rx.recycle();
    assert!(!tx.unsent());
}
