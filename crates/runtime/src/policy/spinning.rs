//! What a thread's core is like, and so whether its waits spin.
//!
//! Under `auto` a thread does not spin while it has to queue for its core, and seldom while its spins run out.
//! `sched_yield` would tell sooner, but costs the caller a whole time slice whenever another thread is there.

use std::time::Duration;

use sidelane_flow::{Profile, Settings, Time};

/// It spans most gaps of a feed with 8,000 datagrams a second. A wait that sleeps is no quicker in a lane than on the kernel.
const AUTO_SPIN: Duration = Duration::from_micros(200);
/// For a thread that asks to spin, unless a setting says how long.
const CHOSEN_SPIN: Duration = Duration::from_millis(100);
/// A spin that runs out although waits that sleep end sooner is in the way of whoever would end it. The next comes this much later.
const GIVING_WAY: Duration = Duration::from_millis(100);
/// A thread reads its [`Usage`] this often. The pause doubles each time that it has shared its core.
const LOOK_EVERY: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(320));
/// What being woken on an idle core counts as queueing.
const WAKING: Duration = Duration::from_micros(3);

/// A thread whose turns are shorter spends them filling caches. The kernel's stack is shared, and so stays warm.
const SHORT_TURN: Duration = Duration::from_micros(150);
/// With turns as short as this, any company is too much: a sleep on a lane costs some microseconds more than one in `recv`.
const TINY_TURN: Duration = Duration::from_micros(20);

/// How long a spin goes without looking at the kernel's descriptors, if they last had something at `heard`.
#[inline]
pub(crate) fn kernel_interval(heard: Time, now: Time) -> Duration {
    Duration::from_nanos((now.0.saturating_sub(heard.0) / 16).clamp(1000, 20_000))
}

/// The scheduler's account of a thread.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) ran: Duration,
    /// How long it has been ready to run, and had no core.
    pub(crate) queued: Duration,
    /// How often it has been given one.
    pub(crate) turns: u64,
}

impl Usage {
    const NONE: Self = Self { ran: Duration::ZERO, queued: Duration::ZERO, turns: 0 };

    /// It was read this `span` after the `earlier` one.
    fn core_since(self, earlier: Self, span: Duration) -> Core {
        let turns = self.turns.saturating_sub(earlier.turns).try_into().unwrap_or(u32::MAX);
        let ran = self.ran.saturating_sub(earlier.ran);
        let queued = self.queued.saturating_sub(earlier.queued).saturating_sub(WAKING * turns);
        match queued {
            _ if queued <= ran / 4 => Core::Own,
            // Spins would fill the gaps between such turns. Judged by its sleeps, any passing job would keep it sleeping.
            _ if queued <= span / 12 && span <= AUTO_SPIN * turns && span > 4 * ran => Core::Own,
            _ if queued > ran / 2 && ran < TINY_TURN * turns => Core::Crowded,
            _ if queued <= ran || ran > SHORT_TURN * turns => Core::Shared,
            _ if queued <= 2 * ran => Core::Busy,
            _ => Core::Crowded,
        }
    }
}

/// How much company a thread has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Core {
    Own,
    /// It does not spin,
    Shared,
    /// nor are its connections promoted,
    Busy,
    /// and those in lanes leave.
    Crowded,
}

/// What a thread has learnt about spinning.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spinning {
    /// Whether the thread itself has asked to spin, or not to.
    pub(crate) chosen: Option<bool>,
    /// Each spin takes one off, and each that runs out adds three. So it grows if over a third of them do.
    doubt: u8,
    /// For that, waits sleep at once until there have been so many since the last miss, and until this time.
    skip: (u32, Time),
    /// How many there have been, and when the missing spin and the latest began.
    waits: u32,
    spun_at: [Time; 2],
    /// As of the last look, and of the one before.
    core: [Option<Core>; 2],
    usage: Usage,
    /// When that was read, and is next.
    looked_at: Time,
    next_look: Time,
    /// The pause after a look that finds company. It shrinks slowly, as a spin delays a sibling that runs only now and then.
    pause: Duration,
}

impl Spinning {
    pub(crate) const EAGER: Self = Self {
        chosen: None,
        doubt: 0,
        skip: (0, Time(0)),
        waits: 0,
        spun_at: [Time(0); 2],
        core: [None; 2],
        usage: Usage::NONE,
        looked_at: Time(0),
        next_look: Time(0),
        pause: LOOK_EVERY.0,
    };
    /// At this, 256 waits are skipped.
    const MOST_DOUBT: u8 = 32;

    /// How long the wait that begins `now` spins.
    #[inline]
    pub(crate) fn budget(&mut self, settings: &Settings, now: Time, usage: impl FnOnce() -> Option<Usage>) -> Duration {
        if let Some(spins) = self.chosen {
            return settings.spin.filter(|spin| !spin.is_zero()).unwrap_or(CHOSEN_SPIN) * spins.into();
        }
        match (settings.spin, settings.profile) {
            (Some(spin), _) => spin,
            (None, Profile::Latency) => Duration::MAX,
            (None, Profile::Auto) => {
                self.waits = self.waits.saturating_add(1);
                if self.waits <= self.skip.0 || now < self.skip.1 {
                    return Duration::ZERO;
                }
                (self.doubt, self.spun_at[1]) = (self.doubt.saturating_sub(1), now);
                if self.core(now, usage) == Core::Own { AUTO_SPIN } else { Duration::ZERO }
            }
        }
    }

    /// Whether the thread's connections may be promoted, if that can be told yet. A program that sets the spin has said how
    /// it uses its cores.
    pub(crate) fn admits(
        &mut self,
        settings: &Settings,
        now: Time,
        usage: impl FnOnce() -> Option<Usage>,
    ) -> Option<bool> {
        if settings.profile == Profile::Latency || settings.spin.is_some() || self.chosen.is_some() {
            return Some(true);
        }
        match self.core(now, usage) {
            // The first look covers the program's start, whose long turns hide a crowd.
            Core::Shared if self.core[1].is_none() => None,
            core => Some(core < Core::Busy),
        }
    }

    /// Whether they leave their lanes. It takes two looks, as one may meet a passing job.
    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        self.core == [Some(Core::Crowded); 2] && self.chosen.is_none()
    }

    #[inline]
    fn core(&mut self, now: Time, usage: impl FnOnce() -> Option<Usage>) -> Core {
        if now >= self.next_look {
            self.look(now, usage());
        }
        self.core[0].unwrap_or(Core::Own)
    }

    #[cold]
    fn look(&mut self, now: Time, usage: Option<Usage>) {
        self.core = [usage.map(|it| it.core_since(self.usage, now.since(self.looked_at))), self.core[0]];
        let is_calm = self.core[0] == Some(Core::Own);
        self.next_look = now + if is_calm { LOOK_EVERY.0 } else { self.pause };
        self.pause = (if is_calm { self.pause * 7 / 8 } else { 2 * self.pause }).clamp(LOOK_EVERY.0, LOOK_EVERY.1);
        (self.usage, self.looked_at) = (usage.unwrap_or(self.usage), now);
    }

    /// A spin has run out.
    pub(crate) fn miss(&mut self) {
        let ([missed_at, now], waits) = (self.spun_at, std::mem::take(&mut self.waits));
        self.doubt = (self.doubt + 3).min(Self::MOST_DOUBT);
        let is_in_the_way = self.doubt == Self::MOST_DOUBT && now.since(missed_at) < AUTO_SPIN * waits;
        self.skip = ((1 << (self.doubt / 2)) >> 8, if is_in_the_way { now + GIVING_WAY } else { now });
        self.spun_at[0] = now;
    }
}
