//! The monotonic clock.

use std::time::Duration;

use sidelane_flow::Time;

/// The time, from the vDSO.
#[inline]
pub fn now() -> Time {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// How long it is until `deadline`, as the kernel takes it.
#[inline]
pub(crate) fn until(deadline: Time) -> libc::timespec {
    const A_YEAR: libc::timespec = libc::timespec { tv_sec: 365 * 86_400, tv_nsec: 0 };
    if deadline == Time::NEVER {
        return A_YEAR;
    }
    let left = deadline.since(now());
    libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ }
}

/// Sleeps for `span`, or until a signal comes.
pub(crate) fn sleep(span: Duration) {
    let _ = span.try_into().map(|span| rustix::thread::nanosleep(&span));
}
