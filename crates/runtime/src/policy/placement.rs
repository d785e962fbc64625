//! Whether a flow belongs in a lane or in the kernel, and when it moves.

use std::time::Duration;

use sidelane_flow::{Profile, Protocol, Reason, Settings, Time};
use sidelane_lane::{Tally, Way};

/// A verdict is made after this many sends and receives.
const WINDOW: u32 = 64;
/// Under `auto`, a flow that takes longer over them is quiet.
const CHATTY_WITHIN: Duration = Duration::from_secs(1);
/// Under `auto`, a flow that has carried nothing for this long is handed back.
pub(crate) const IDLE: Duration = Duration::from_secs(1);
/// Beyond this round trip, the microseconds saved are lost in the noise.
const NEAR: Duration = Duration::from_millis(1);
/// A connection stays in the kernel for this long after bulk. `latency` then judges it, however little it has carried.
const CALM_AFTER: Duration = Duration::from_millis(250);

/// A lane pays for each frame, and the kernel for each call. It wins with calls of this many bytes,
const LARGE: u64 = 6000;
/// once so many have been moved in them,
const HEAVY: u64 = 32 << 10;
/// and at once with one write of this many.
const HUGE: usize = 64 << 10;
/// It also wins with a one-way stream of full segments that are less than this far apart.
const STREAM: (u64, Duration) = (1000, Duration::from_micros(20));
/// A larger call stands for several of those.
const SEGMENT: u64 = 1448;
/// Smaller writes at this pace are being coalesced, as no round trip is so short. `latency` is not for that.
const TORRENT: Duration = Duration::from_micros(4);

/// Whether a write is for the kernel, whatever came before it.
#[inline]
pub(crate) fn is_bulk_write(settings: &Settings, len: usize) -> bool {
    len >= HUGE && !settings.keeps_bulk
}

/// The same for a send that is split into datagrams. Only the kernel knows the longest that is allowed.
pub(crate) fn is_bulk_send(settings: &Settings, len: usize) -> bool {
    len >= if settings.keeps_bulk { HUGE - 64 } else { HEAVY as usize }
}

#[inline]
fn is_full(tally: &Tally) -> bool {
    tally.transfers() >= WINDOW || tally.bytes() >= u64::from(WINDOW) * LARGE
}

/// A `margin` of two makes it twice as easy to be bulk.
fn is_bulk(settings: &Settings, tally: &Tally, protocol: Protocol, margin: u32, now: Time) -> bool {
    let (transfers, [sent, received]) = (tally.transfers(), tally.ways);
    let is_large = |Way { calls, bytes }| bytes * u64::from(margin) > HEAVY.max(LARGE * u64::from(calls));
    let is_alone = |way: Way, gap: Duration| {
        let segments = u32::try_from(way.bytes / SEGMENT).unwrap_or(u32::MAX).max(transfers);
        way.calls >= WINDOW - WINDOW / 16 && now.since(tally.since) < gap * margin * segments
    };
    let is_stream = |way: Way| way.bytes >= STREAM.0 * u64::from(way.calls) && is_alone(way, STREAM.1);
    let is_torrent = settings.profile == Profile::Auto && is_alone(sent, TORRENT);
    let streams = protocol == Protocol::Tcp && (is_stream(sent) || is_stream(received) || is_torrent);
    !settings.keeps_bulk && (is_large(sent) || is_large(received) || streams)
}

/// Whether a flow is promoted, if there is enough to tell. A new window then begins. The margin keeps it from flapping.
#[inline]
pub(crate) fn judge_in_kernel(
    settings: &Settings,
    tally: &mut Tally,
    protocol: Protocol,
    clock: impl Fn() -> Time,
) -> Option<Result<(), Reason>> {
    let is_auto = settings.profile == Profile::Auto;
    let now = (is_full(tally) || (!is_auto && clock().since(tally.since) > CALM_AFTER)).then(&clock)?;
    let window = std::mem::replace(tally, Tally::starting(now));
    Some(if is_bulk(settings, &window, protocol, 2, now) {
        Err(Reason::Bulk)
    } else if is_auto && now.since(window.since) > CHATTY_WITHIN {
        Err(Reason::Quiet)
    } else {
        Ok(())
    })
}

/// Why a connection leaves its lane. If there is enough to tell, a new window begins.
#[inline]
pub(crate) fn judge_in_lane(
    settings: &Settings,
    tally: &mut Tally,
    now: Time,
    is_crowded: impl FnOnce() -> bool,
) -> Option<Reason> {
    let window = is_full(tally).then(|| std::mem::replace(tally, Tally::starting(now)))?;
    let bulk = is_bulk(settings, &window, Protocol::Tcp, 1, now).then_some(Reason::Bulk);
    bulk.or_else(|| is_crowded().then_some(Reason::Crowded))
}

pub(crate) fn judge_distance(profile: Profile, round_trip: Duration) -> Result<(), Reason> {
    if profile == Profile::Auto && round_trip > NEAR { Err(Reason::Distant) } else { Ok(()) }
}

/// What a process may spend on promotions under `auto`: a small share of its time, and what its lanes have saved it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Purse {
    debt: Duration,
    /// The time and the count of transfers in lanes, as of the last look.
    seen: (Time, u64),
}

impl Purse {
    /// About what a promotion and a hand-back cost the process and the agent,
    const PRICE: Duration = Duration::from_micros(300);
    /// and what a transfer in a lane saves.
    const SAVING: Duration = Duration::from_micros(1);
    const SHARE_OF_TIME: u32 = 50;
    /// This many may be made in a row.
    const BURST: u32 = 64;

    /// That of a process which was forked `now`. It may live for one short connection, so it must save up for its lane.
    pub(crate) fn of_child(now: Time) -> Self {
        const LANE: Duration = Duration::from_millis(4);
        Self { debt: Self::PRICE * Self::BURST + LANE, seen: (now, 0) }
    }

    /// Whether it affords one more now, after so many `transfers` in lanes.
    pub(crate) fn pay(&mut self, now: Time, transfers: u64) -> bool {
        let (then, before) = std::mem::replace(&mut self.seen, (now, transfers));
        let saved = Self::SAVING * transfers.saturating_sub(before).try_into().unwrap_or(u32::MAX);
        self.debt = self.debt.saturating_sub(now.since(then) / Self::SHARE_OF_TIME + saved);
        let affords = self.debt + Self::PRICE <= Self::PRICE * Self::BURST;
        self.debt += Self::PRICE * affords.into();
        affords
    }
}

/// When to promote a flow that was queued at one time and last used at another. A call that meets the switch waits for
/// it, so it is made in a pause of the flow's. One that has none is not left waiting for long.
pub(crate) fn moment_to_switch(queued_at: Time, last_used: Time) -> Time {
    const PAUSE: Duration = Duration::from_micros(200);
    const LATEST: Duration = Duration::from_millis(1);
    (last_used + PAUSE).min(queued_at + LATEST)
}

/// Spaces out the attempts to promote a flow that keeps being refused or handed back.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    not_before: Time,
    /// The last pause.
    pause: Duration,
    /// The last pause of those in a row that awaited a local peer. Two ends take a few tries to meet, every time.
    asking: Duration,
}

impl Backoff {
    pub(crate) fn allows(&self, now: Time) -> bool {
        now >= self.not_before
    }

    pub(crate) fn is_in_long_pause(&self, clock: impl FnOnce() -> Time) -> bool {
        self.pause.max(self.asking) >= CALM_AFTER && !self.allows(clock())
    }

    pub(crate) fn strike(&mut self, reason: Reason, now: Time) {
        const FORGIVEN_AFTER: Duration = Duration::from_secs(2);
        let asking = std::mem::take(&mut self.asking);
        let (first, longest) = match reason {
            // These are cheap to find out again, or another event says when they have passed.
            Reason::NotConnected | Reason::InUse | Reason::Forked | Reason::Quiet => return,
            // It is no fault of the flow's.
            Reason::Attaching => return self.not_before = now + Duration::from_millis(4),
            Reason::Asymmetric => (Duration::from_millis(250), Duration::from_secs(1)),
            Reason::PlainPeer => {
                self.asking = (4 * asking).clamp(Duration::from_micros(250), Duration::from_secs(2));
                return self.not_before = now + self.asking;
            }
            Reason::Policy => (Duration::from_millis(50), Duration::from_secs(2)),
            // More of it while it is banned only renews the ban.
            Reason::Bulk if !self.allows(now) => return self.not_before = self.not_before.max(now + CALM_AFTER),
            Reason::Bulk | Reason::Crowded | Reason::Unguarded | Reason::FewPiped => {
                (CALM_AFTER, Duration::from_secs(4))
            }
            _ => (Duration::from_micros(250), Duration::from_secs(1)),
        };
        let doubled = if now.since(self.not_before) > FORGIVEN_AFTER { Duration::ZERO } else { 2 * self.pause };
        self.pause = doubled.clamp(first, longest);
        self.not_before = now + self.pause;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(micros: u64) -> Time {
        Time(micros * 1000)
    }

    #[test]
    fn a_switch_waits_for_a_pause_but_not_for_long() {
        assert_eq!(moment_to_switch(after(0), after(150)), after(350));
        assert_eq!(moment_to_switch(after(0), after(950)), after(1000));
    }

    #[test]
    fn backoff_doubles_and_is_forgiven() {
        let mut backoff = Backoff::default();
        backoff.strike(Reason::Loss, after(0));
        assert!(!backoff.allows(after(249)) && backoff.allows(after(250)));
        backoff.strike(Reason::Loss, after(1000));
        assert!(!backoff.allows(after(1499)) && backoff.allows(after(1500)));
        backoff.strike(Reason::Loss, after(60_000_000));
        assert!(backoff.allows(after(60_000_250)));
    }

    #[test]
    fn short_pauses_do_not_lengthen_a_long_one() {
        let mut backoff = Backoff::default();
        (0..6).for_each(|step| backoff.strike(Reason::UnusualCall, after(10_000 * step)));
        backoff.strike(Reason::Bulk, after(100_000));
        assert!(!backoff.allows(after(349_999)) && backoff.allows(after(350_000)));
    }

    #[test]
    fn waiting_for_an_interface_is_not_held_against_a_flow() {
        let mut backoff = Backoff::default();
        (0..50).for_each(|step| backoff.strike(Reason::Attaching, after(4000 * step)));
        backoff.strike(Reason::UnusualCall, after(300_000));
        assert!(backoff.allows(after(300_250)));
    }
}
