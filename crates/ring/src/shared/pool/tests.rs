//! The pool in plain memory, with threads for the processes and for the kernel.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::*;
use crate::shared::XDP_LANES;

pub const LAYOUT: Layout = Layout { frame: FRAME as u32, lanes: XDP_LANES, tx_queues: 1, rx_frames: 64 };
const PATIENCE: Duration = Duration::from_secs(20);

/// Miri is slower by thousands, and makes up for it by preempting anywhere.
fn rounds(native: usize) -> usize {
    if cfg!(miri) { native.div_ceil(1500).min(8) } else { native }
}

/// The kernel's side.
impl Pool {
    /// A pool whose indices wrap after `laps` of the fill ring.
    pub(crate) fn plain(layout: Layout, laps: u32) -> Self {
        let start = (laps * layout.fill_slots()).wrapping_neg();
        let (fill, completion) = (Ring::plain(layout.fill_slots(), start), Ring::plain(16, start));
        let pool = Self { fill, completion, ledger: Shared::plain(), shift: layout.frame.ilog2(), rx: layout.rx() };
        (0..pool.fill.size()).for_each(|index| pool.fill.slot(index).store(pool.lap(start.wrapping_sub(1)), SeqCst));
        pool.reset();
        pool
    }

    pub(crate) fn allocate(&self) -> Option<u64> {
        let index = self.fill.entries().next()?;
        let address = self.fill.slot(index).load(SeqCst) & !LAP;
        self.fill.consumer().store(index.wrapping_add(1), SeqCst);
        Some(address)
    }

    pub(crate) fn finish(&self, address: u64) {
        while self.completion.entries().len() == self.completion.size() as usize {
            thread::yield_now();
        }
        let index = self.completion.producer().load(SeqCst);
        self.completion.slot(index).store(address, SeqCst);
        self.completion.producer().store(index.wrapping_add(1), SeqCst);
    }

    pub(crate) fn scribble(&self, random: &mut fastrand::Rng) {
        let ring = if random.bool() { &self.fill } else { &self.completion };
        match random.u8(..4) {
            0 => ring.producer().store(random.u32(..), SeqCst),
            1 => ring.consumer().store(random.u32(..), SeqCst),
            2 => ring.slot(random.u32(..)).store(random.u64(..) >> random.u8(..64), SeqCst),
            _ => self.ledger.surplus.store(random.u32(..) >> random.u8(..32), SeqCst),
        }
    }
}

fn drain(pool: &Pool) -> Vec<u32> {
    let mut frames: Vec<_> =
        std::iter::from_fn(|| pool.allocate().and_then(|address| pool.frame_of(address))).collect();
    frames.sort_unstable();
    frames
}

#[test]
fn racing_producers_enter_each_frame_once() {
    let pool = &Pool::plain(LAYOUT, 1000);
    pool.grow(LAYOUT.rx_frames);
    let held = &[const { AtomicBool::new(false) }; LAYOUT.rx_frames as usize];
    let flag = move |address| &held[(pool.frame_of(address).unwrap() - LAYOUT.rx().start) as usize];
    let kernel = &std::sync::Mutex::new(());
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(move || {
                for _ in 0..rounds(15_000) {
                    let lock = kernel.lock().unwrap();
                    let batch: Vec<_> = (0..8).map(|_| pool.allocate().expect("frames were lost")).collect();
                    drop(lock);
                    assert!(
                        batch.iter().all(|&address| !flag(address).swap(true, SeqCst)),
                        "a frame was entered twice"
                    );
                    for address in batch {
                        flag(address).store(false, SeqCst);
                        pool.give_back(address + 256);
                    }
                }
            });
        }
    });
    assert_eq!(drain(pool), LAYOUT.rx().collect::<Vec<_>>());
}

#[test]
fn a_producer_that_dies_after_claiming_a_slot_is_helped() {
    let pool = Pool::plain(LAYOUT, 0);
    let first = LAYOUT.rx().start;
    pool.fill.slot(0).store((u64::from(first) * FRAME as u64) | pool.lap(0), SeqCst);
    pool.enter(first + 1);
    assert_eq!(drain(&pool), [first, first + 1]);
}

#[test]
fn circulation_follows_growing_and_shrinking() {
    let (pool, mut random, mut wanted) = (Pool::plain(LAYOUT, 3), fastrand::Rng::with_seed(1), 0);
    for _ in 0..rounds(500) {
        for _ in 0..3 {
            let next = random.u32(..=LAYOUT.rx_frames);
            if next > wanted {
                pool.grow(next - wanted)
            } else {
                pool.shrink(wanted - next)
            }
            wanted = next;
            assert!(pool.level() >= wanted);
        }
        (0..pool.level()).for_each(|_| pool.give_back(pool.allocate().unwrap()));
        assert_eq!((pool.level(), pool.parked()), (wanted, LAYOUT.rx_frames - wanted));
    }
}

#[test]
fn racing_consumers_never_free_a_frame_in_flight() {
    let pool = &Pool::plain(LAYOUT, 100);
    let with_kernel = &[const { AtomicBool::new(false) }; 16];
    let (send, sent) = mpsc::channel::<u32>();
    thread::scope(|scope| {
        for lane in 0..4 {
            let send = send.clone();
            scope.spawn(move || {
                let mut frames: VecDeque<u32> = (lane * 4..lane * 4 + 4).collect();
                for _ in 0..rounds(10_000) {
                    let (frame, start) = (frames[0], std::time::Instant::now());
                    frames.rotate_left(1);
                    while pool.reap(frame, 1) != 0 {
                        assert!(start.elapsed() < PATIENCE, "a completion was lost");
                        thread::yield_now();
                    }
                    assert!(!with_kernel[frame as usize].swap(true, SeqCst), "a frame was freed early");
                    pool.launch(frame);
                    send.send(frame).unwrap();
                    pool.complete();
                }
            });
        }
        drop(send);
        for frame in sent {
            with_kernel[frame as usize].store(false, SeqCst);
            pool.complete();
            pool.finish(u64::from(frame) * FRAME as u64);
        }
    });
}

#[test]
fn a_consumer_that_stalls_does_not_free_a_later_flight() {
    let pool = Pool::plain(LAYOUT, 0);
    let state = &pool.ledger.states[3];
    pool.launch(3);
    pool.finish(3 * FRAME as u64);
    let stale = state.load(SeqCst);
    assert_eq!(pool.reap(3, 1), 0);
    pool.launch(3);
    land(state, stale);
    assert_eq!(pool.reap(3, 1), 1);
}

#[test]
fn a_consumer_that_dies_before_moving_the_index_is_helped() {
    let pool = Pool::plain(LAYOUT, 0);
    pool.launch(3);
    pool.finish(3 * FRAME as u64);
    pool.write_off(3);
    assert_eq!(pool.reap(3, 1), 0);
    pool.launch(3);
    assert_eq!(pool.reap(3, 1), 1, "the entry of the first flight ended the second");
}
