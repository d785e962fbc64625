//! When a stream's unread bytes arrived.

use std::collections::VecDeque;

use sidelane_flow::Stamp;

/// The most arrivals that a stream tells apart.
const ARRIVALS: usize = 4096;

/// When the parts of a stream arrived, each by the count of bytes up to its end.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// The stamp of the frame that is being taken in.
    pub(crate) latest: Option<Stamp>,
    parts: VecDeque<(u64, Option<Stamp>)>,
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
    pub(crate) fn of(&self, count: u64) -> Option<Stamp> {
        self.parts.get(self.parts.partition_point(|(end, _)| *end < count)).filter(|_| count > 0)?.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_has_the_time_of_its_last_byte() {
        let mut arrivals = Arrivals::default();
        for (second, received) in [(1, 10), (2, 10), (3, 30)] {
            arrivals.latest = Stamp::new(second, 0);
            arrivals.note(received, 0);
        }
        let seconds = [0, 1, 10, 11, 30].map(|count| arrivals.of(count).map(|stamp| stamp.since_epoch().as_secs()));
        assert_eq!(seconds, [None, Some(1), Some(1), Some(3), Some(3)]);
    }
}
