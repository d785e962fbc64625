//! The mapped ring in plain memory, with threads for the CPUs that write it.

use std::sync::atomic::Ordering::Release;
use std::thread;

use super::*;

const USED: u64 = Sleep::InEpoll as u64 - 1;

impl MappedRing {
    /// A ring that is some way before the end of all positions.
    fn plain() -> Self {
        let bell = Bell::over([Mapping::plain(8), Mapping::plain(8)]).unwrap();
        let ring = Self::over(Mapping::plain(MAPPED_RING_BYTES), bell).unwrap();
        let start = POSITIONS + 1 - 3 * LINES;
        ring.control().state.store(start << HEAD_SHIFT, SeqCst);
        [&ring.cursor, &ring.freed].iter().for_each(|position| position.store(start, SeqCst));
        ring
    }

    /// The state from before, unless the ring is full.
    fn reserve(&self, len: usize) -> Option<u64> {
        let lines = Self::lines(len) as u64;
        let take = |state: u64| {
            ((state & USED) + lines <= LINES).then(|| (state & !ASLEEP).wrapping_add(lines << HEAD_SHIFT | lines))
        };
        self.control().state.fetch_update(AcqRel, Acquire, take).ok()
    }

    fn publish(&self, state: u64, frame: &[u8]) {
        let position = state >> HEAD_SHIFT;
        // SAFETY: the lines are reserved for this frame.
        unsafe { self.record(position).add(1).cast().copy_from(NonNull::from(frame).cast::<u8>(), frame.len()) };
        self.header(position).len.store(frame.len() as u32, Relaxed);
        self.header(position).tag.store(position ^ self.salt, Release);
    }

    fn write(&self, frame: &[u8]) -> bool {
        self.reserve(frame.len()).map(|state| self.publish(state, frame)).is_some()
    }

    fn read(&self) -> Option<Vec<u8>> {
        // SAFETY: this thread alone reads, and the lines are not freed before the step.
        let frame = self.awaits_frame().then(|| unsafe { self.frame().0.as_ref() }.to_vec())?;
        self.step(frame.len());
        Some(frame)
    }
}

#[test]
fn each_writers_frames_come_out_whole_and_in_order() {
    const FRAMES: u32 = 20_000;
    let frame = |writer: u8, number: u32| {
        let mut random = fastrand::Rng::with_seed(number.into());
        let most = MAX_RECEIVE >> random.u8(..12);
        let mut frame = vec![number as u8; random.usize(1..=most)];
        frame[0] = writer;
        frame
    };
    let ring = &MappedRing::plain();
    thread::scope(|scope| {
        for writer in 0..3 {
            scope.spawn(move || {
                for frame in (0..FRAMES).map(|number| frame(writer, number)) {
                    while !ring.write(&frame) {
                        thread::yield_now();
                    }
                }
            });
        }
        let mut counts = [0; 3];
        while counts != [FRAMES; 3] {
            let Some(got) = ring.read() else {
                ring.recycle();
                thread::yield_now();
                continue;
            };
            assert!(got == frame(got[0], counts[usize::from(got[0])]));
            counts[usize::from(got[0])] += 1;
        }
    });
    assert!(!ring.has_backlog());
}

#[test]
fn a_reader_that_keeps_up_stays_in_the_first_lines() {
    let ring = MappedRing::plain();
    for number in 0..100_000u32 {
        assert!(ring.write(&number.to_be_bytes().repeat(25)));
        assert_eq!(ring.read().unwrap()[..4], number.to_be_bytes());
        ring.recycle();
        assert!(ring.cursor.load(SeqCst) % LINES < WARM_LINES);
    }
}

#[test]
fn a_full_ring_refuses_and_overwrites_nothing() {
    let ring = MappedRing::plain();
    let written = (0u32..).take_while(|number| ring.write(&number.to_be_bytes())).count();
    assert_eq!(written as u64, LINES);
    assert!((0..LINES as u32).all(|number| ring.read().unwrap() == number.to_be_bytes()) && ring.read().is_none());
}

#[test]
fn nobody_sleeps_on_a_record_that_has_been_begun() {
    let ring = MappedRing::plain();
    assert!(ring.arm(Sleep::InEpoll) && ring.arm(Sleep::InPoll));
    let first = ring.reserve(1).unwrap();
    let second = ring.reserve(1).unwrap();
    assert_eq!((first & ASLEEP, second & ASLEEP), (ASLEEP, 0), "only one writer rings");
    ring.publish(second, b"2");
    assert!(!ring.has_frame() && !ring.arm(Sleep::InPoll));
    ring.publish(first, b"1");
    assert!(ring.has_backlog() && !ring.arm(Sleep::InPoll));
    assert_eq!([ring.read(), ring.read()], [Some(b"1".to_vec()), Some(b"2".to_vec())]);
    assert!(ring.arm(Sleep::InPoll));
}
