//! When each byte in flight was last sent, and what has become of it.
//!
//! A send writes nothing here. The poll that follows records all that has gone out since the last as one run, which
//! is cut only where its bytes come to differ. Positions count the stream from adoption.

use std::collections::VecDeque;
use std::ops::Range;

use sidelane_flow::Time;

/// The runs that fit without allocating.
const USUAL_RUNS: usize = 64;
/// Beyond this, new data is recorded late and SACK blocks are ignored, so that a peer cannot make an ACK dear.
const MAX_RUNS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    InFlight,
    Lost,
    Sacked,
}

/// Bytes that were sent together and have fared alike.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub start: usize,
    pub end: usize,
    /// Later transmissions have later times, if only by a nanosecond.
    pub sent_at: Time,
    pub fate: Fate,
    /// Whether an ACK may be for an earlier transmission.
    pub is_resent: bool,
}

impl Run {
    pub fn len(&self) -> usize {
        self.end - self.start
    }
}

pub(super) struct Scoreboard {
    /// The position of the oldest unacknowledged byte.
    head: usize,
    /// From `head` on, without gaps.
    runs: VecDeque<Run>,
    /// The bytes of each [`Fate`].
    totals: [usize; 3],
    latest: Time,
}

impl Scoreboard {
    pub fn new() -> Self {
        Self { head: 0, runs: VecDeque::with_capacity(USUAL_RUNS), totals: [0; 3], latest: Time(0) }
    }

    #[inline(always)]
    pub fn head(&self) -> usize {
        self.head
    }

    #[inline]
    pub fn total(&self, fate: Fate) -> usize {
        self.totals[fate as usize]
    }

    pub fn first(&self) -> Option<&Run> {
        self.runs.front()
    }

    #[inline]
    fn stamp(&mut self, now: Time) -> Time {
        self.latest = now.max(Time(self.latest.0.saturating_add(1)));
        self.latest
    }

    /// Records the part of `flight` that is new, and returns its length.
    #[inline]
    pub fn record(&mut self, flight: usize, now: Time) -> usize {
        let (start, end) = (self.runs.back().map_or(self.head, |run| run.end), self.head + flight);
        if start >= end || self.runs.len() >= MAX_RUNS {
            return 0;
        }
        let sent_at = self.stamp(now);
        self.runs.push_back(Run { start, end, sent_at, fate: Fate::InFlight, is_resent: false });
        self.totals[Fate::InFlight as usize] += end - start;
        end - start
    }

    /// Drops the first `len` bytes. Those that were not known to have arrived are shown to `delivered`.
    #[inline(always)]
    pub fn acknowledge(&mut self, len: usize, mut delivered: impl FnMut(&Run)) {
        self.head += len;
        while let Some(run) = self.runs.front_mut().filter(|run| run.start < self.head) {
            let covered = Run { end: run.end.min(self.head), ..*run };
            self.totals[run.fate as usize] -= covered.len();
            if run.fate != Fate::Sacked {
                delivered(&covered);
            }
            if covered.end < run.end {
                run.start = covered.end;
                return;
            }
            if self.runs.len() == 1 {
                // Starting over keeps requests and replies to one cache line.
                return self.runs.clear();
            }
            self.runs.pop_front();
        }
    }

    /// Takes a SACK block. What was not known to have arrived is shown to `delivered`.
    pub fn sack(&mut self, block: Range<usize>, mut delivered: impl FnMut(&Run)) {
        let is_known = |run: &Run| run.fate == Fate::Sacked && block.end <= run.end;
        if self.runs.len() >= MAX_RUNS || self.runs.get(self.index_of(block.start)).is_none_or(is_known) {
            return;
        }
        let Range { mut start, mut end } = self.change(block, |run| {
            delivered(run);
            run.fate = Fate::Sacked;
        });
        // With its neighbours it becomes one run, so that a walk over the runs costs only as much as there are holes.
        let is_sacked = |index: usize| self.runs.get(index).is_some_and(|run| run.fate == Fate::Sacked);
        start -= usize::from(start > 0 && is_sacked(start - 1));
        end += usize::from(is_sacked(end));
        self.runs[start].end = self.runs[end - 1].end;
        self.runs.drain(start + 1..end);
    }

    /// These bytes have been sent again.
    pub fn resend(&mut self, range: Range<usize>, now: Time) {
        let sent_at = self.stamp(now);
        self.change(range, |run| *run = Run { sent_at, fate: Fate::InFlight, is_resent: true, ..*run });
    }

    pub fn lose(&mut self, range: Range<usize>) {
        self.change(range, |run| run.fate = Fate::Lost);
    }

    /// Forgets the SACK blocks, as RFC 2018 asks after a timeout, and counts all of `flight` as lost.
    pub fn lose_all(&mut self, flight: usize, now: Time) {
        self.runs.clear();
        self.totals = [0; 3];
        self.record(flight, now);
        self.change(self.head..self.head + flight, |run| (run.fate, run.is_resent) = (Fate::Lost, true));
    }

    /// Gives each run of fate `from` the one that `judge` returns, in the order of the stream, until it returns none.
    pub fn judge(&mut self, from: Fate, mut judge: impl FnMut(&Run) -> Option<Fate>) {
        for run in self.runs.iter_mut().filter(|run| run.fate == from) {
            let Some(fate) = judge(run) else { return };
            self.totals[from as usize] -= run.len();
            self.totals[fate as usize] += run.len();
            run.fate = fate;
        }
    }

    /// The first lost bytes that lie together, at most `limit`.
    pub fn first_lost(&self, limit: usize) -> Option<Range<usize>> {
        if self.total(Fate::Lost) == 0 {
            return None;
        }
        let mut lost = self.runs.iter().skip_while(|run| run.fate != Fate::Lost).peekable();
        let start = lost.peek()?.start;
        let last = lost.take_while(|run| run.fate == Fate::Lost && run.start < start + limit).last()?;
        Some(start..last.end.min(start + limit))
    }

    pub fn shrink(&mut self) {
        self.runs.shrink_to(USUAL_RUNS);
    }

    /// Applies `change` to what is not SACKed of `range`. Returns the indices of all its runs.
    fn change(&mut self, range: Range<usize>, mut change: impl FnMut(&mut Run)) -> Range<usize> {
        let indices = self.cut(range.start)..self.cut(range.end);
        for run in self.runs.range_mut(indices.clone()).filter(|run| run.fate != Fate::Sacked) {
            self.totals[run.fate as usize] -= run.len();
            change(run);
            self.totals[run.fate as usize] += run.len();
        }
        indices
    }

    /// Has a run start at `position`, if that is recorded, and returns its index.
    fn cut(&mut self, position: usize) -> usize {
        let index = self.index_of(position);
        let Some(run) = self.runs.get_mut(index).filter(|run| run.start < position) else { return index };
        let front = Run { end: position, ..*run };
        run.start = position;
        self.runs.insert(index, front);
        index + 1
    }

    fn index_of(&self, position: usize) -> usize {
        self.runs.partition_point(|run| run.end <= position)
    }
}
