//! The time of arrival that the ingress program writes over a frame's destination address, or in its note.

use rustix::time::{ClockId, DynamicClockId, Timespec, clock_gettime, clock_gettime_dynamic};
use sidelane_flow::note::{Note, is_stamped};
use sidelane_lane::Stamp;

const SECOND: i64 = 1_000_000_000;
/// The bits of TAI nanoseconds above the three that mark a stamped frame. They tell the time within 4.8 hours either way.
const BITS: u32 = 45;

/// When a frame arrived. For one without a stamp, that is now.
pub(super) fn of(frame: &[u8]) -> Option<Stamp> {
    let nanoseconds = |time: Timespec| time.tv_sec * SECOND + time.tv_nsec;
    let now = nanoseconds(clock_gettime(ClockId::Realtime));
    let stamp = match (Note::of(frame), frame.first_chunk()) {
        (Some(note), _) if note.time != 0 => note.time.cast_signed(),
        (None, Some(&[a, b, c, d, e, f])) if is_stamped(frame) => i64::from_le_bytes([a, b, c, d, e, f, 0, 0]) >> 3,
        _ => return Stamp::new(0, now),
    };
    Stamp::new(0, time_of_day(stamp, clock_gettime_dynamic(DynamicClockId::Tai).map_or(now, nanoseconds), now))
}

/// The two clocks are whole seconds apart, so rounding takes out the time between their readings.
fn time_of_day(stamp: i64, tai: i64, now: i64) -> i64 {
    let age = ((tai - stamp) << (64 - BITS)) >> (64 - BITS);
    tai - age - (tai - now + SECOND / 2).div_euclid(SECOND) * SECOND
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_read_across_its_wrap_and_the_leap_seconds() {
        let (arrival, leap) = ((50_000 << BITS) - 5, 37 * SECOND);
        for age in [-1000, 0, 50_000_000, 3600 * SECOND] {
            let (stamp, tai) = (arrival % (1 << BITS), arrival + age);
            assert_eq!(time_of_day(stamp, tai, tai - leap - 900_000), arrival - leap);
        }
    }
}
