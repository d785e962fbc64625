//! When a stream's unread bytes arrived.

use std::collections::VecDeque;

use sidelane_flow::Stamp;

/// The most arrivals that a stream tells apart.
const ARRIVALS: usize = 4096;

/// When something arrived, as far as that is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Times {
    /// By the host's clock.
    pub software: Option<Stamp>,
    /// By the NIC's.
    pub hardware: Option<Stamp>,
}

/// When the parts of a stream arrived, each by the count of bytes up to its end.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// Those of the frame that is being taken in.
    pub(crate) latest: Times,
    parts: VecDeque<(u64, Times)>,
}

impl Arrivals {
    /// Notes that the stream has grown to `received` bytes, of which `read` had been read before.
    pub(crate) fn note(&mut self, received: u64, read: u64) {
        self.parts.drain(..self.parts.partition_point(|(end, _)| *end <= read));
        if received > self.parts.back().map_or(read, |(end, _)| *end) {
            // As when the kernel merges segments, the later time stands for both.
            self.parts.truncate(ARRIVALS - 1);
            self.parts.push_back((received, self.latest));
        }
    }

    /// When the last of the first `count` bytes came.
    pub(crate) fn of(&self, count: u64) -> Option<Times> {
        self.parts
            .get(self.parts.partition_point(|(end, _)| *end < count))
            .filter(|_| count > 0)
            .map(|(_, times)| *times)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_has_the_time_of_its_last_byte() {
        let mut arrivals = Arrivals::default();
        for (second, received) in [(1, 10), (2, 10), (3, 30)] {
            arrivals.latest.software = Stamp::new(second, 0);
            arrivals.note(received, 0);
        }
        let seconds = [0, 1, 10, 11, 30].map(|count| Some(arrivals.of(count)?.software?.since_epoch().as_secs()));
        assert_eq!(seconds, [None, Some(1), Some(1), Some(3), Some(3)]);
    }
}
