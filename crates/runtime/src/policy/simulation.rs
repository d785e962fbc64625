//! The policy against models of a process's traffic, in virtual time.

use std::time::Duration;

use sidelane_flow::{Profile, Protocol, Reason, Settings, Time};
use sidelane_lane::Direction::{self, Receive, Send};

use super::*;

fn settings(profile: Profile) -> Settings {
    let mut settings = Settings::default();
    settings.profile = profile;
    settings
}

fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

/// A connection, placed as the runtime would place it.
#[derive(Default)]
struct Connection {
    tally: Tally,
    backoff: Backoff,
    is_in_lane: bool,
    was_bulk: bool,
    has_earned: bool,
    switches: u32,
}

impl Connection {
    /// Returns whether a lane carried it. A promotion must be `paid` for.
    fn transfer(
        &mut self,
        settings: &Settings,
        (way, len): (Direction, usize),
        now: Time,
        paid: impl FnOnce() -> bool,
    ) -> bool {
        if self.is_in_lane && way == Send && is_bulk_write(settings, len) {
            self.leave(now);
        }
        self.tally.count(way, len);
        if self.is_in_lane {
            judge_in_lane(settings, &mut self.tally, now, || false).inspect(|_| self.leave(now));
            return true;
        }
        if settings.profile == Profile::Latency && !self.was_bulk {
            self.has_earned = true;
        } else if let Some(verdict) = judge_in_kernel(settings, &mut self.tally, Protocol::Tcp, || now) {
            (verdict == Err(Reason::Bulk)).then(|| self.backoff.strike(Reason::Bulk, now));
            self.has_earned = verdict.is_ok() && self.backoff.allows(now);
        }
        if self.has_earned && paid() {
            (self.is_in_lane, self.has_earned, self.tally) = (true, false, Tally::starting(now));
            self.switches += 1;
        }
        false
    }

    fn leave(&mut self, now: Time) {
        (self.is_in_lane, self.was_bulk, self.tally) = (false, true, Tally::starting(now));
        self.backoff.strike(Reason::Bulk, now);
        self.switches += 1;
    }
}

/// The percentage of 20,000 transfers, `gap` apart, that a lane carries, and the switches that this takes.
fn place(profile: Profile, gap: u64, pattern: &[(Direction, usize)]) -> (usize, u32) {
    let (settings, mut connection) = (settings(profile), Connection::default());
    let steps = pattern.iter().cycle().zip(0..20_000);
    let in_lane =
        steps.filter(|(step, at)| connection.transfer(&settings, **step, Time(0) + micros(gap * at), || true));
    (in_lane.count() / 200, connection.switches)
}

#[test]
fn messages_are_promoted_once_and_stay() {
    let by_bytes = [(Receive, 1), (Receive, 1), (Receive, 35)];
    for profile in [Profile::Auto, Profile::Latency] {
        assert_eq!(place(profile, 3, &[(Send, 100), (Receive, 100)]), (99, 1));
        assert_eq!(place(profile, 2, &by_bytes), (99, 1), "a broker's publisher");
        assert_eq!(place(profile, 12, &[(Send, 37)]), (99, 1), "its subscriber");
        assert_eq!(place(profile, 500, &[(Receive, 1400)]), (99, 1), "a feed");
    }
}

#[test]
fn bulk_leaves_early_and_stays_away() {
    let in_frames = [&[(Receive, 1448); 7][..], &[(Send, 10_000)]].concat();
    let patterns = [&[(Send, 10_000), (Receive, 10_000)][..], &[(Send, 1 << 20)], &[(Receive, 1448)], &in_frames];
    for pattern in patterns {
        assert_eq!(place(Profile::Auto, 10, pattern), (0, 0), "{pattern:?}");
        assert_eq!(place(Profile::Latency, 10, pattern), (0, 2), "{pattern:?}");
    }
}

#[test]
fn a_stream_is_bulk_by_the_pace_of_its_segments_however_they_are_read() {
    for (gap, pattern) in [(15, &[(Receive, 1448)][..]), (40, &[(Receive, 7240), (Receive, 952)])] {
        assert_eq!(place(Profile::Latency, gap, pattern).0, 0, "{pattern:?}");
        assert_eq!(place(Profile::Latency, 10 * gap, pattern), (99, 1), "{pattern:?}");
    }
}

#[test]
fn only_auto_leaves_a_torrent_of_small_writes_or_a_quiet_flow_to_the_kernel() {
    for (gap, pattern) in [(2, &[(Send, 100)][..]), (20_000, &[(Send, 100), (Receive, 100)])] {
        assert_eq!([Profile::Auto, Profile::Latency].map(|profile| place(profile, gap, pattern)), [(0, 0), (99, 1)]);
    }
}

#[test]
fn a_size_between_the_thresholds_stays_where_it_is() {
    let pattern = [(Send, 4096), (Receive, 4096)];
    assert_eq!([Profile::Auto, Profile::Latency].map(|profile| place(profile, 10, &pattern)), [(0, 0), (99, 1)]);
}

#[test]
fn rare_orders_are_back_in_a_lane_soon_after_a_snapshot() {
    let pattern = [&[(Send, 100), (Send, 1 << 20)][..], &[(Send, 100); 19_998]].concat();
    assert_eq!(place(Profile::Latency, 1_000_000, &pattern), (99, 3));
}

/// A server that is never idle. A request takes 12 µs in the kernel and 8 µs in a lane, and a promotion 300 µs.
#[test]
fn promotions_never_cost_a_busy_server_much_and_all_are_made() {
    for count in [50, 1000] {
        let (settings, mut purse) = (settings(Profile::Auto), Purse::default());
        let mut connections: Vec<Connection> = (0..count).map(|_| Connection::default()).collect();
        let (mut now, mut in_lanes) = (Time(0), 0);
        for request in 1..=1_000_000 {
            let connection = &mut connections[request % count];
            for step in [(Receive, 100), (Send, 100)] {
                let before = connection.switches;
                let is_in_lane = connection.transfer(&settings, step, now, || purse.pay(now, in_lanes));
                in_lanes += u64::from(is_in_lane);
                now = now + micros(if is_in_lane { 4 } else { 6 }) + micros(300) * (connection.switches - before);
            }
            let allowed = micros(12 * request as u64).mul_f32(1.025) + micros(20_000);
            assert!(now.since(Time(0)) < allowed, "{count} connections are behind after {request} requests");
        }
        assert!(connections.iter().all(|connection| connection.is_in_lane));
    }
}

/// A thread that waits 50,000 times a second, and the scheduler's account of it.
struct Waiter {
    /// How long it runs after each wait.
    turn: Duration,
    spinning: Spinning,
    usage: Usage,
    now: Time,
}

impl Waiter {
    fn with_turns_of(turn: u64) -> Self {
        Self { turn: micros(turn), spinning: Spinning::EAGER, usage: Usage::default(), now: Time(0) }
    }

    /// After a second of queueing so long before each turn: whether its connections are promoted, and whether they leave.
    fn verdict(&mut self, queued: u64) -> (bool, bool) {
        self.spins(queued, |_| 0);
        (self.is_admitted().expect("it has looked many times"), self.spinning.is_crowded())
    }

    fn is_admitted(&mut self) -> Option<bool> {
        self.spinning.admits(&Settings::default(), self.now, || Some(self.usage))
    }

    /// Takes a turn after queueing so long. Returns whether the wait after it spins.
    fn wait(&mut self, queued: u64) -> bool {
        let Usage { ran, queued: before, turns } = self.usage;
        self.usage = Usage { ran: ran + self.turn, queued: before + micros(queued), turns: turns + 1 };
        self.now = self.now + micros(20);
        !self.spinning.budget(&Settings::default(), self.now, || Some(self.usage)).is_zero()
    }

    /// The percentage of 50,000 waits that spin, if it queues so long before each and `gap` gives their microseconds.
    fn spins(&mut self, queued: u64, mut gap: impl FnMut(u32) -> u64) -> usize {
        let spins = (0..50_000).filter(|wait| {
            let (spins, gap) = (self.wait(queued), gap(*wait));
            (spins && gap > 200).then(|| self.spinning.miss());
            self.now = self.now + micros(gap);
            spins
        });
        spins.count() / 500
    }
}

#[test]
fn a_thread_spins_while_its_core_is_its_own_and_messages_are_near() {
    let mut waiter = Waiter::with_turns_of(8);
    assert_eq!(waiter.spins(2, |wait| if wait % 20 == 0 { 1000 } else { 0 }), 100, "bursts, on an idle core");
    assert!(waiter.spins(12, |_| 0) <= 1, "a crowded core");
    assert!(waiter.spins(2, |_| 0) >= 65, "the others have left");
    assert_eq!(waiter.spins(2, |_| 1000), 0, "rare messages");
    assert!(waiter.spins(2, |_| 0) >= 99, "they come faster");
}

#[test]
fn a_thread_spins_for_a_feed_of_8000_a_second_whose_gaps_are_random() {
    let mut random = fastrand::Rng::with_seed(1);
    assert!(Waiter::with_turns_of(8).spins(2, |_| (-125.0 * random.f64().ln()) as u64) >= 98);
}

#[test]
fn light_company_does_not_keep_a_feeds_reader_asleep() {
    let mut waiter = Waiter::with_turns_of(16);
    assert!(waiter.spins(40, |_| 105) <= 1, "a job takes a third of the core");
    assert!(waiter.spins(10, |_| 105) >= 90, "it has ended, and little is left");
}

#[test]
fn a_spin_that_keeps_a_sibling_from_answering_stays_out_of_the_99th_percentile() {
    // Of a request's four waits, so many are for the sibling.
    for hopeless in 2..=4 {
        let mut waiter = Waiter::with_turns_of(40);
        let delays = (0..200_000).filter(|wait| {
            let delays = waiter.wait(2) && wait % 4 < hopeless;
            delays.then(|| waiter.spinning.miss());
            waiter.now = waiter.now + micros(30);
            delays
        });
        assert!(delays.count() < 50_000 / if hopeless == 4 { 400 } else { 300 }, "with {hopeless} of four");
    }
}

#[test]
fn the_long_turns_of_a_start_get_no_connection_promoted_on_a_crowded_core() {
    for (queued, verdict) in [(300, false), (30, true)] {
        let mut waiter = Waiter::with_turns_of(40);
        waiter.usage = Usage { ran: micros(4000), queued: micros(8000), turns: 10 };
        assert_eq!(waiter.is_admitted(), None);
        (0..600).for_each(|_| _ = waiter.wait(queued));
        assert_eq!(waiter.is_admitted(), Some(verdict));
    }
}

#[test]
fn connections_leave_a_crowded_core_and_come_back_only_to_a_much_calmer_one() {
    let mut waiter = Waiter::with_turns_of(40);
    let verdicts = [2, 30, 60, 300, 60, 2].map(|queued| waiter.verdict(queued));
    assert_eq!(verdicts, [(true, false), (true, false), (false, false), (false, true), (false, false), (true, false)]);
}

#[test]
fn a_thread_with_long_turns_keeps_its_lane_in_any_company() {
    assert_eq!(Waiter::with_turns_of(180).verdict(800), (true, false));
}

#[test]
fn less_company_is_a_crowd_for_a_thread_whose_turns_are_tiny() {
    let mut waiter = Waiter::with_turns_of(8);
    assert_eq!(
        [2, 6, 10, 2].map(|queued| waiter.verdict(queued)),
        [(true, false), (true, false), (false, true), (true, false)]
    );
}

#[test]
fn a_thread_seldom_spins_in_the_way_of_a_sibling_that_comes_back_whenever_it_does() {
    let mut waiter = Waiter::with_turns_of(40);
    let mut queued = 0;
    let spins = (0..50_000).filter(|_| {
        let spins = waiter.wait(queued);
        queued = if spins { 30 } else { 0 };
        spins
    });
    assert!(spins.count() < 5000);
}

#[test]
fn a_spin_looks_at_the_kernel_the_more_often_the_more_lately_that_had_something() {
    assert_eq!([0, 32, 10_000].map(|age| kernel_interval(Time(0), Time(0) + micros(age))), [1, 2, 20].map(micros));
}
