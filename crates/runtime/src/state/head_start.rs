//! Timers that were running at a hand-back.
//!
//! The kernel starts a rebuilt socket's user timeout and keep-alive from zero. So their options are lowered by the time
//! that has passed, until the peer is heard from.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{IPPROTO_TCP, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_USER_TIMEOUT};
use sidelane_flow::{KeepAlive, Options, Time};
use sidelane_linux::socket::progress;

use crate::os::sys;

/// A lowered user timeout must be raised before the next wait has run out, which takes 200 ms at least.
const LOOK_EVERY: Duration = Duration::from_millis(10);

/// The options of a socket that are lowered.
pub(crate) struct HeadStart {
    /// Each one's name, the program's value and the lowered one.
    options: Vec<(i32, i32, i32)>,
    pause: Duration,
    /// What the thaw itself has added to the kernel's counts.
    lead: u32,
    /// When to look for the peer next.
    pub(crate) due: Time,
}

impl HeadStart {
    /// For the connection in `fd`, which had `waited` for an ACK, or else had heard nothing for `silence`.
    pub(crate) fn of(
        fd: RawFd,
        options: &Options,
        waited: Option<Duration>,
        (silence, lead): (Duration, u32),
        now: Time,
    ) -> Option<Self> {
        let (options, pause) = if let Some(waited) = waited {
            let timeout = options.user_timeout.filter(|timeout| !timeout.is_zero())?;
            // The kernel counts from its first retransmission.
            let first = Duration::from_micros(progress(sys::borrow(fd)).ok()?.info.tcpi_rto.into());
            let left = timeout.saturating_sub(waited + first);
            (vec![(TCP_USER_TIMEOUT, timeout.as_millis() as i32, left.as_millis().max(1) as i32)], LOOK_EVERY)
        } else {
            let KeepAlive { idle, interval, probes, .. } = Some(options.keep_alive).filter(|it| it.enabled)?;
            let left = idle.saturating_sub(Duration::from_secs(silence.as_secs())).max(Duration::from_secs(1));
            let spent = silence.saturating_sub(idle).as_secs().checked_div(interval.as_secs())?;
            let fewer = u64::from(probes).saturating_sub(spent).max(1) as i32;
            let idle = (TCP_KEEPIDLE, idle.as_secs() as i32, left.as_secs() as i32);
            (vec![idle, (TCP_KEEPCNT, probes.into(), fewer)], left / 4)
        };
        options.iter().any(|(_, own, lowered)| lowered != own).then(|| Self { options, pause, lead, due: now + pause })
    }

    pub(crate) fn begin(&self, fd: RawFd) {
        self.options.iter().for_each(|&(name, _, lowered)| set(fd, name, lowered));
    }

    pub(crate) fn end(self, fd: RawFd) {
        for (name, own, lowered) in self.options {
            // Another process that holds the socket may have set it since.
            let mut value = [0; 4];
            if sys::option(fd, IPPROTO_TCP, name, &mut value).is_ok() && value == lowered.to_ne_bytes() {
                set(fd, name, own);
            }
        }
    }

    /// Whether the wait that it shortens is over. A thaw has started the kernel's counts anew.
    pub(crate) fn is_over(&mut self, fd: RawFd, now: Time) -> bool {
        self.due = now + self.pause;
        let Ok(now) = progress(sys::borrow(fd)) else { return true };
        let awaits_ack = self.own_value(TCP_USER_TIMEOUT).is_some();
        !now.established
            || (if awaits_ack { now.info.tcpi_bytes_acked } else { now.info.tcpi_segs_in.into() }) > self.lead.into()
    }

    /// What the program has set a TCP option to, if that is lowered.
    pub(crate) fn own_value(&self, name: i32) -> Option<i32> {
        self.options.iter().find(|option| option.0 == name).map(|option| option.1)
    }
}

fn set(fd: RawFd, name: i32, value: i32) {
    // The socket may have been closed.
    let _ = sys::set_option(fd, IPPROTO_TCP, name, &value.to_ne_bytes());
}
