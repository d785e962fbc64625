//! A link between two ends, in virtual time.

use std::collections::BTreeMap;

use fastrand::Rng;
use sidelane_flow::Time;

use super::pick;

/// What a link does to frames, each way. Chances are in thousandths, and times in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quality {
    pub loss: u32,
    pub duplication: u32,
    pub reordering: u32,
    /// The most by which a reordered frame is late.
    pub lateness: u64,
    pub delay: u64,
    /// The time that a byte takes at the bottleneck.
    pub byte_time: u64,
    /// The longest wait before the bottleneck. A frame that would wait longer is dropped.
    pub queue: u64,
}

impl Quality {
    pub fn any(random: &mut Rng) -> Self {
        let delay = pick(random, &[2_000, 100_000, 10_000_000]);
        Self {
            loss: pick(random, &[0, 0, 10, 50, 200]),
            duplication: pick(random, &[0, 0, 20, 200]),
            reordering: pick(random, &[0, 0, 20, 300]),
            lateness: 4 * delay,
            delay,
            byte_time: pick(random, &[0, 0, 8]),
            queue: 200_000,
        }
    }
}

pub struct Link {
    pub quality: Quality,
    /// The frames that were lost on the way to each end.
    pub lost: [u32; 2],
    random: Rng,
    /// Frames on their way, by arrival time and serial number, with the end that they go to.
    frames: BTreeMap<(Time, usize), (usize, Vec<u8>)>,
    serial: usize,
    /// When the bottleneck towards each end is free.
    free_at: [u64; 2],
}

impl Link {
    pub fn new(seed: u64, quality: Quality) -> Self {
        Self {
            quality,
            lost: [0; 2],
            random: Rng::with_seed(seed),
            frames: BTreeMap::new(),
            serial: 0,
            free_at: [0; 2],
        }
    }

    pub fn send(&mut self, to: usize, frame: Vec<u8>, now: Time) {
        let Quality { loss, duplication, reordering, lateness, delay, byte_time, queue } = self.quality;
        if self.free_at[to] > now.0 + queue {
            self.lost[to] += 1;
            return;
        }
        self.free_at[to] = self.free_at[to].max(now.0) + frame.len() as u64 * byte_time;
        for _ in 0..1 + u8::from(self.chance(duplication)) {
            let late = if self.chance(reordering) { self.random.u64(..lateness) } else { 0 };
            self.serial += 1;
            if self.chance(loss) {
                self.lost[to] += 1;
            } else {
                self.frames.insert((Time(self.free_at[to] + delay + late), self.serial), (to, frame.clone()));
            }
        }
    }

    pub fn next_arrival(&self) -> Time {
        self.frames.first_key_value().map_or(Time::NEVER, |(key, _)| key.0)
    }

    /// A frame that has arrived, and the end that it is for.
    pub fn receive(&mut self, now: Time) -> Option<(usize, Vec<u8>)> {
        self.frames.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }

    fn chance(&mut self, thousandths: u32) -> bool {
        self.random.u32(..1000) < thousandths
    }
}
