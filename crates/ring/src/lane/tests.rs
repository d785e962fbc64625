//! A lane in plain memory, with the test in the place of the kernel.

use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::shared::pool::tests::{LAYOUT, board};
use crate::shared::{FRAME, Gauge};
use crate::{MAX_TRANSMIT, Mode};

const RING: u32 = 64;

fn grant(queues: u32) -> Grant {
    Grant {
        lane: 0,
        queues,
        mode: Mode::Generic,
        unfinished_checksums: true,
        busy_polls: false,
        ring: RING,
        layout: LAYOUT,
        tenancy: 0,
    }
}

fn null() -> OwnedFd {
    File::open("/dev/null").unwrap().into()
}

/// A lane whose RX rings' indices start at `start`.
fn plain(count: u32, start: u32) -> (Rings<OwnedFd>, Arc<Lane<OwnedFd>>) {
    let board = board();
    let queue = |number| {
        let pool = Pool::plain(board.clone(), number as usize, LAYOUT, 2);
        pool.grow(LAYOUT.rx_frames);
        Queue::new(Ring::plain(RING, start), Mapping::plain(LAYOUT.bytes()), pool)
    };
    let (queues, sockets) = ((0..count).map(queue).collect(), (0..count).map(|_| null()).collect());
    let rings = Rings::new(
        Lane { queues, board, sockets, grant: grant(count), read_at_last_look: 0.into() },
        Ring::plain(TX_FRAMES, start),
    );
    let lane = rings.watch.0.clone();
    (rings, lane)
}

fn arrive(queue: &Queue, packet: &[u8]) {
    let mut index = queue.rx.producer().load(SeqCst);
    let mut pieces = packet.chunks(FRAME - 256).peekable();
    while let Some(piece) = pieces.next() {
        let address = queue.pool.allocate().unwrap() + 256;
        // SAFETY: the frame came from the fill ring, so nothing else uses it.
        unsafe { queue.umem.bytes(address, piece.len()).unwrap().as_mut() }.copy_from_slice(piece);
        let descriptor = queue.rx.slot(index);
        descriptor.address.store(address, SeqCst);
        descriptor.len.store(piece.len() as u32, SeqCst);
        descriptor.options.store(pieces.peek().is_some().into(), SeqCst);
        index = index.wrapping_add(1);
    }
    queue.rx.producer().store(index, SeqCst);
}

#[test]
fn packets_of_every_size_come_out_whole_across_a_wrap() {
    let (Rings { mut rx, watch, .. }, lane) = plain(3, u32::MAX - 500);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let most = 65_536 >> random.u8(..10);
        let mut packet = vec![0; random.usize(1..most)];
        random.fill(&mut packet);
        arrive(&lane.queues[random.usize(..3)], &packet);
        assert!(watch.pending());
        assert!(rx.receive() == Some(&packet));
        assert!(!watch.pending() && rx.receive().is_none());
        rx.recycle();
    }
    assert!(lane.queues.iter().all(|queue| queue.pool.level() == LAYOUT.rx_frames));
}

#[test]
fn a_flooded_queue_neither_runs_dry_nor_hides_another() {
    let (Rings { mut rx, .. }, lane) = plain(2, 0);
    arrive(&lane.queues[1], b"quiet");
    let mut receive = |_| {
        arrive(&lane.queues[0], b"flood");
        rx.receive().unwrap() == b"quiet"
    };
    assert_eq!((0..1000).map(&mut receive).enumerate().filter(|(_, quiet)| *quiet).collect::<Vec<_>>(), [(16, true)]);
}

#[test]
fn the_limit_recovers_from_packets_that_the_kernel_dropped() {
    let (Rings { mut rx, .. }, lane) = plain(1, 0);
    let gauge = &lane.board.gauges[0][0];
    let room = || gauge.limit.load(SeqCst).wrapping_sub(gauge.redirected.load(SeqCst));
    gauge.redirected.store(1000, SeqCst);
    lane.words().refused.store(1, SeqCst);
    rx.recycle();
    assert_eq!(room(), Gauge::room(RING));

    // Eight of those were only late.
    (0..8).for_each(|_| arrive(&lane.queues[0], b"late"));
    while rx.receive().is_some() {}
    rx.recycle();
    assert_eq!(room(), Gauge::room(RING));
}

#[test]
fn a_frame_is_reused_only_after_its_completion() {
    let (Rings { mut tx, .. }, lane) = plain(1, u32::MAX - 50);
    assert!(!tx.push(0, |_| ()) && !tx.push(MAX_TRANSMIT + 1, |_| ()));
    let mut push = || {
        let mut place = None;
        assert_eq!(tx.push(MAX_TRANSMIT, |frame| place = Some(frame.as_ptr())), place.is_some());
        place
    };
    let places: Vec<_> = std::iter::from_fn(&mut push).collect();
    assert_eq!(places.len(), TX_FRAMES as usize);
    [77, 5].iter().for_each(|frame| lane.queues[0].pool.finish(frame * FRAME as u64));
    assert_eq!([push(), push(), push()], [Some(places[5]), Some(places[77]), None]);
}

#[test]
fn damaged_memory_costs_frames_but_never_leads_outside() {
    let mut random = fastrand::Rng::with_seed(2);
    let (Rings { mut rx, mut tx, .. }, lane) = plain(1, 0);
    let queue = &lane.queues[0];
    let umem = queue.umem.bytes(0, LAYOUT.bytes()).unwrap().addr().get();
    let mut delivered = 0;
    for _ in 0..20_000 {
        let descriptor = queue.rx.slot(random.u32(..));
        descriptor.address.store(random.u64(..) >> random.u8(..64), SeqCst);
        descriptor.len.store(random.u32(..) >> random.u8(..32), SeqCst);
        descriptor.options.store(random.u32(..), SeqCst);
        match random.u8(..50) {
            0 => queue.rx.producer().store(random.u32(..), SeqCst),
            1 => queue.rx.consumer().store(random.u32(..), SeqCst),
            2..5 => queue.rx.consumer().store(queue.cursor.load(SeqCst), SeqCst),
            _ => queue.pool.scribble(&mut random),
        }
        let before = queue.cursor.load(SeqCst);
        if let Some(frame) = rx.receive() {
            let offset = frame.as_ptr().addr().wrapping_sub(umem);
            let joined = queue.cursor.load(SeqCst).wrapping_sub(before) > 1;
            assert!(joined || offset + frame.len() <= LAYOUT.bytes());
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
    let refusal =
        |grant: Grant, fds| open(&grant, (0..fds).map(|_| null()).collect(), |fd| fd).err().unwrap().to_string();
    assert!(refusal(Grant { lane: LANES, ..grant(1) }, 3).contains("out of range"));
    assert!(refusal(grant(0), 1).contains("out of range"));
    assert!(refusal(grant(QUEUES + 1), 3).contains("out of range"));
    assert!(refusal(grant(2), 3).contains("number of descriptors"));
    assert!(refusal(grant(1), 3).contains("cannot map the board"));
}

#[test]
fn vacant_rings_are_inert_and_hold_nothing_of_their_lane() {
    let (old, lane) = plain(2, 0);
    arrive(&lane.queues[1], b"unread");
    let Rings { mut rx, mut tx, watch } = old.watch.vacant().unwrap();
    drop(old);
    assert!(Arc::into_inner(lane).is_some());

    assert!(!watch.pending() && watch.sockets().is_empty() && !rx.has_frame() && rx.receive().is_none());
    assert!(!tx.push(60, |_| unreachable!()));
    tx.kick();
    tx.reap();
    rx.recycle();
    assert!(!tx.unsent());
}
