//! The time of arrival that the ingress program writes over a frame's destination address.

use std::net::IpAddr;

use rustix::time::{ClockId, DynamicClockId, Timespec, clock_gettime, clock_gettime_dynamic};
use sidelane_flow::group_address;
use sidelane_lane::Stamp;

const SECOND: i64 = 1_000_000_000;
/// The low bits of a stamped frame's first byte. No address of a steered frame has them all.
const MARK: u8 = 0b111;
/// The bits of TAI nanoseconds above the mark. They tell the time within 4.8 hours either way.
const BITS: u32 = 45;

/// When a frame arrived. For one without a stamp, that is now.
pub(super) fn of(frame: &[u8]) -> Option<Stamp> {
    let nanoseconds = |time: Timespec| time.tv_sec * SECOND + time.tv_nsec;
    let now = nanoseconds(clock_gettime(ClockId::Realtime));
    let Some(&[a, b, c, d, e, f]) = frame.first_chunk().filter(|_| is_stamped(frame)) else {
        return Stamp::new(0, now);
    };
    let stamp = i64::from_le_bytes([a, b, c, d, e, f, 0, 0]) >> MARK.count_ones();
    Stamp::new(0, time_of_day(stamp, clock_gettime_dynamic(DynamicClockId::Tai).map_or(now, nanoseconds), now))
}

/// The two clocks are whole seconds apart, so rounding takes out the time between their readings.
fn time_of_day(stamp: i64, tai: i64, now: i64) -> i64 {
    let age = ((tai - stamp) << (64 - BITS)) >> (64 - BITS);
    tai - age - (tai - now + SECOND / 2).div_euclid(SECOND) * SECOND
}

pub(super) fn is_stamped(frame: &[u8]) -> bool {
    frame.first().is_some_and(|byte| byte & MARK == MARK)
}

/// A stamped frame as it was on the link, whose own address is `ours`.
pub(super) fn restore(frame: &[u8], ours: [u8; 6]) -> Vec<u8> {
    let to = match frame.get(12..14) {
        Some([0x08, 0x00]) => frame.get(30..).and_then(<[u8]>::first_chunk::<4>).map(|ip| IpAddr::from(*ip)),
        _ => frame.get(38..).and_then(<[u8]>::first_chunk::<16>).map(|ip| IpAddr::from(*ip)),
    };
    [&to.and_then(group_address).unwrap_or(ours), frame.get(6..).unwrap_or_default()].concat()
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

    #[test]
    fn a_restored_frame_has_its_address_back() {
        let mut frame = [0xff; 34];
        frame[12..14].copy_from_slice(&[0x08, 0x00]);
        assert_eq!(restore(&frame, [2; 6]), [&[2; 6], &frame[6..]].concat());
        frame[30..].copy_from_slice(&[239, 129, 2, 3]);
        assert_eq!(restore(&frame, [2; 6])[..6], [0x01, 0x00, 0x5e, 1, 2, 3]);
    }
}
