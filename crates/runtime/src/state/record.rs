//! What is remembered of a socket between its stays in a lane, and whether it is ripe for the next.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;

use hashbrown::HashSet;
use rustix::io::Errno;
use sidelane_flow::{Flow, Profile, Protocol, Reason, Time};
use sidelane_lane::Direction;

use super::candidates::{Candidate, Candidates};
use super::head_start::HeadStart;
use super::history::History;
use super::lane_set::LaneSet;
use super::registration::Registration;
use super::set::{Member, Set};
use crate::gate::Epoch;
use crate::loan::Lender;
use crate::os::clock::now;
use crate::os::private::PrivateFd;
use crate::os::sys;
use crate::policy::{self, Backoff, Futility, Tally};
use crate::setup::settings;
use crate::stats::Listing;

/// A local peer that has had no more datagrams may only have asked a question, so no caller waits for the agent on its behalf.
const ONE_EXCHANGE: u8 = 4;

pub(crate) struct Record<S> {
    pub(crate) fds: Vec<RawFd>,
    /// Stands in for the application's last descriptor while calls are still blocked.
    pub(crate) orphan: Option<PrivateFd>,
    pub(crate) registrations: Vec<Registration<S>>,
    /// The lanes that answer for the socket in epoll sets, unless the kernel does.
    pub(crate) outside: Option<LaneSet>,
    /// It holds the reason why the socket is in the kernel.
    pub(crate) listing: Listing,
    pub(crate) pinned: bool,
    /// When the socket was last known to be in this process alone.
    pub(crate) alone_in: Epoch,
    /// Who has the socket while it is lent.
    pub(crate) lender: Option<Arc<Lender>>,
    /// Whether the agent is watching for that to be so again.
    pub(crate) watched: bool,
    /// Whether a promotion waits for a one-shot registration to be armed again.
    pub(crate) deferred: bool,
    /// The attempts at promotion that have been skipped for that, since the program last armed one.
    pub(crate) skipped: u32,
    /// Whether the connection has earned a lane, and the attempt was put off.
    pub(crate) is_owed_a_try: bool,
    pub(crate) pending: Pending,
    /// Whether a `connect` has been begun and has not yet returned success.
    pub(crate) connect_unreported: bool,
    pub(crate) counts: Option<Counts>,
    /// Present once a connection has been promoted.
    pub(crate) history: Option<Box<History>>,
    pub(crate) head_start: Option<Box<HeadStart>>,
    /// Whether it has an option that no lane serves, which its connections inherit if it listens.
    pub(crate) has_unknown_option: bool,
    pub(crate) wreck: Wreck,
    /// The peer of a connected UDP socket.
    pub(crate) connected: Option<SocketAddr>,
    pub(crate) candidates: Option<Candidates>,
    /// The peer whose promotion is deferred.
    pub(crate) ripe: Option<SocketAddr>,
    /// The index that `IP_MULTICAST_IF` was given, or zero, if that is known.
    pub(crate) group_interface: Option<u32>,
    /// The groups that it has joined or left, if no other process can have had it join one.
    pub(crate) groups: Option<HashSet<IpAddr>>,
    /// Whether the connection stays within this host, by the agent's word or else by the looks of its addresses.
    pub(crate) stays_local: Option<bool>,
    /// Whether a UDP socket has given up its pipes for a flow on a wire.
    pub(crate) uses_wire: bool,
    /// The bytes that it has sent and received through pipes that have ended.
    pub(crate) piped: [u64; 2],
    /// Whether it came over a Unix socket.
    pub(crate) was_passed: bool,
    /// Whether it has left a lane for bulk, and has not been judged fit for one since.
    was_bulk: bool,
    /// Whether it has been refused for loss since its last promotion. A later reason, such as a fork, does not undo that.
    pub(crate) has_seen_loss: bool,
    asymmetries: u8,
    pub(crate) futility: Futility,
    tally: Tally,
    backoff: Backoff,
}

/// The promotions that a socket waits for.
#[derive(Default)]
pub(crate) struct Pending {
    /// A connection is `None`, and so are a UDP socket's groups.
    pub(crate) queued: HashSet<Option<SocketAddr>>,
    /// When one of those last earned its lane, as under `latency` it does with every transfer.
    pub(crate) last_earned: Time,
    /// How often it has done so while the queue stood still.
    pub(crate) reminders: u32,
    /// Whether the next attempt is for a thread that calls on the socket.
    pub(crate) is_callers: bool,
}

/// What the kernel's counts of a connection must be if every call has passed through the runtime.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) read: u64,
    pub(crate) written: u64,
}

/// What is left of a connection that the kernel could not be given.
#[derive(Default)]
pub(crate) struct Wreck {
    pub(crate) unread: VecDeque<u8>,
    /// Reported once, after the unread bytes.
    pub(crate) error: Option<Errno>,
}

impl<S: Member> Record<S> {
    pub(crate) fn new(fd: RawFd, protocol: Protocol, born: Epoch) -> Self {
        Self {
            fds: vec![fd],
            orphan: None,
            registrations: Vec::new(),
            outside: None,
            listing: Listing::new(fd, protocol, Reason::NotConnected),
            pinned: false,
            alone_in: born,
            lender: None,
            watched: false,
            deferred: false,
            stays_local: None,
            uses_wire: false,
            piped: [0; 2],
            was_passed: false,
            was_bulk: false,
            has_seen_loss: false,
            asymmetries: 0,
            futility: Futility::default(),
            skipped: 0,
            is_owed_a_try: false,
            pending: Pending::default(),
            connect_unreported: false,
            counts: Some(Counts::default()),
            history: None,
            head_start: None,
            has_unknown_option: false,
            wreck: Wreck::default(),
            connected: None,
            candidates: None,
            ripe: None,
            group_interface: Some(0),
            groups: Some(HashSet::new()),
            tally: Tally::starting(now()),
            backoff: Backoff::default(),
        }
    }

    pub(crate) fn refuse(&mut self, mut reason: Reason) {
        // It may be a route in mid-change, but each try stalls the connection until it is found out.
        self.asymmetries += u8::from(reason == Reason::Asymmetric && !self.pinned);
        if reason == Reason::Asymmetric && self.asymmetries >= 3 {
            reason = Reason::AlwaysAsymmetric;
        }
        // A new connection lifts `Closing`, so that must not hide another pin.
        if !self.pinned || (self.listing.reason() == Reason::Closing && reason.is_lasting()) {
            let now = now();
            self.listing.set_reason(reason);
            (self.pinned, self.tally) = (reason.is_lasting(), Tally::starting(now));
            self.was_bulk |= reason == Reason::Bulk;
            self.has_seen_loss |= reason == Reason::Loss;
            // Any other reason has its own pause. Both together would let a local peer's wish lapse each time.
            self.skipped *= u32::from(reason == Reason::InUse);
            self.backoff.strike(reason, now);
        }
    }

    /// Notes a reason that neither pins the socket nor delays the next attempt.
    pub(crate) fn note(&mut self, reason: Reason) {
        if !self.pinned {
            self.listing.set_reason(reason);
        }
    }

    /// Notes that it waits for its promotion, unless it has been refused: that reason says more.
    pub(crate) fn note_wait(&mut self) {
        use Reason::{Bulk, Crowded, NotConnected, Queued, Quiet};
        if matches!(self.listing.reason(), NotConnected | Quiet | Bulk | Crowded) {
            self.note(Queued);
        }
    }

    /// Notes why a UDP socket's groups stay in the kernel. That says nothing of those that it may join next.
    pub(crate) fn put_off(&mut self, reason: Reason) {
        self.note(reason);
        self.backoff.strike(reason, now());
    }

    /// Notes a change to its membership of a group, or of any.
    pub(crate) fn note_group(&mut self, group: Option<IpAddr>) {
        // By then most have been left.
        self.groups.take_if(|groups| group.is_none() || groups.len() >= sidelane_control::MOST_GROUPS);
        self.groups.iter_mut().for_each(|groups| groups.extend(group));
        self.forgive();
    }

    /// Lets it be tried again at once.
    pub(crate) fn forgive(&mut self) {
        self.backoff = Backoff::default();
    }

    /// Forgets the connection that the socket had before the one that begins now.
    pub(crate) fn start_over(&mut self) {
        if self.pinned && self.listing.reason() == Reason::Closing && !self.is_closed() {
            (self.pinned, self.counts) = (false, None);
            self.listing.set_reason(Reason::NotConnected);
        }
        (self.backoff, self.history, self.was_bulk, self.stays_local, self.uses_wire, self.piped) = Default::default();
        self.has_seen_loss = false;
    }

    /// Where the registration of `fd` with `epoll` is.
    pub(crate) fn position(&mut self, epoll: &Arc<Set<S>>, fd: RawFd) -> Option<usize> {
        self.registrations.retain(|entry| !entry.epoll.kernel.is_closed());
        self.registrations.iter().position(|entry| entry.fd == fd && Arc::ptr_eq(&entry.epoll, epoll))
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.fds.is_empty()
    }

    /// Whether it stays in the kernel for a good while, whatever it carries meanwhile.
    #[inline]
    pub(crate) fn is_resting(&self) -> bool {
        matches!(self.listing.reason(), Reason::Crowded | Reason::PlainPeer) && self.backoff.is_in_long_pause(now)
    }

    /// Whether an attempt at promotion is worth its cost.
    pub(crate) fn may_try(&mut self) -> bool {
        if self.pinned || self.watched || !self.backoff.allows(now()) {
            return false;
        }
        // A program that goes on without arming its one-shot again may never do so.
        self.skipped = if self.deferred { self.skipped.wrapping_add(1) } else { 0 };
        !self.deferred || (self.skipped >= 8 && self.skipped.is_power_of_two())
    }

    /// Counts a transfer that the kernel made on a connection. Returns whether the connection has earned a lane.
    #[inline]
    pub(crate) fn count_stream(&mut self, direction: Direction, bytes: usize) -> bool {
        match (&mut self.counts, direction) {
            (Some(counts), Direction::Send) => counts.written += bytes as u64,
            (Some(counts), Direction::Receive) => counts.read += bytes as u64,
            (None, _) => {}
        }
        let verdict = judge(&mut self.tally, Protocol::Tcp, (direction, bytes), self.was_bulk);
        if verdict == Some(Err(Reason::Bulk)) || policy::is_bulk_write(settings(), bytes) {
            // A pipe wins with bulk too.
            let is_local = self.is_local(None);
            (!is_local).then(|| self.refuse(Reason::Bulk));
            return is_local;
        }
        self.was_bulk &= !(verdict == Some(Ok(())) && self.backoff.allows(now()));
        let is_owed = std::mem::take(&mut self.is_owed_a_try);
        let has_earned = self.explain(verdict) || (is_owed && verdict.is_none());
        // A socket that has seen reordering is refused while it holds anything, as it does soon after each request.
        // So the next attempt waits for a receive, but only until the next verdict.
        self.is_owed_a_try =
            has_earned && direction == Direction::Send && self.has_seen_loss && !(is_owed && verdict.is_some());
        has_earned && !self.is_owed_a_try
    }

    /// Whether the connection, or the flow with `peer`, is one for a pipe.
    #[inline(never)]
    pub(crate) fn is_local(&mut self, peer: Option<SocketAddr>) -> bool {
        if let Some(peer) = peer {
            return self.candidate(&peer).is_some_and(|candidate| candidate.is_local);
        }
        let flow = || sidelane_linux::socket::connection(sys::borrow(*self.fds.first()?));
        let looks_local = |flow: Flow| flow.remote().ip().is_loopback() || flow.remote().ip() == flow.local().ip();
        self.stays_local = self.stays_local.or_else(|| flow().map(looks_local));
        self.stays_local == Some(true)
    }

    /// Counts a datagram that the kernel carried, `to` this local address if that is known. Returns whether its flow has
    /// earned a lane, or a further way in one.
    pub(crate) fn count_datagram(
        &mut self,
        direction: Direction,
        bytes: usize,
        peer: SocketAddr,
        to: Option<IpAddr>,
    ) -> bool {
        let candidate = self.candidates.get_or_insert_default().meet(peer, now);
        candidate.carried.inbound |=
            direction == Direction::Receive && (candidate.local.is_none() || candidate.local == to);
        candidate.carried.outbound |= direction == Direction::Send;
        candidate.datagrams = candidate.datagrams.saturating_add(1);
        let is_futile = candidate.refused
            || (candidate.is_local && [candidate.backoff, self.backoff].iter().any(|it| it.is_in_long_pause(now)));
        self.futility.count(is_futile, now);
        let is_new_here = candidate.is_local && candidate.datagrams <= ONE_EXCHANGE;
        if candidate.refused || candidate.carried == candidate.steered || is_new_here {
            return false;
        }
        if candidate.is_steered() {
            return true;
        }
        let verdict = judge(&mut candidate.tally, Protocol::Udp, (direction, bytes), false);
        let allowed = verdict == Some(Ok(())) && candidate.backoff.allows(now());
        self.explain(verdict) && allowed
    }

    pub(crate) fn candidate(&mut self, peer: &SocketAddr) -> Option<&mut Candidate> {
        self.candidates.as_mut()?.get_mut(peer)
    }

    #[inline]
    fn explain(&mut self, verdict: Option<Result<(), Reason>>) -> bool {
        match verdict {
            Some(Err(reason)) => self.note(reason),
            None if self.listing.reason() == Reason::NotConnected => self.note(Reason::Quiet),
            _ => {}
        }
        verdict == Some(Ok(()))
    }
}

/// Counts a transfer, and gives the profile's verdict if there is one yet.
#[inline]
fn judge(
    tally: &mut Tally,
    protocol: Protocol,
    (direction, bytes): (Direction, usize),
    was_bulk: bool,
) -> Option<Result<(), Reason>> {
    if settings().profile == Profile::Latency && !was_bulk {
        return Some(Ok(()));
    }
    tally.count(direction, bytes);
    policy::judge_in_kernel(settings(), tally, protocol, now)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Direction::{Receive, Send};

    /// The transfers after which promotion is tried, on a connection that was refused for `reasons`.
    fn attempts(reasons: &[Reason], pattern: &[Direction]) -> Vec<Direction> {
        crate::setup::install(sidelane_flow::Settings::default(), crate::setup::Hooks::default());
        let mut record = Record::<crate::Socket>::new(-1, Protocol::Tcp, Epoch::FIRST);
        reasons.iter().for_each(|reason| record.refuse(*reason));
        let is_tried = |direction: &Direction| {
            // Any faster, and sends alone would be bulk.
            std::thread::sleep(std::time::Duration::from_micros(30));
            record.count_stream(*direction, 100)
        };
        pattern.iter().copied().cycle().take(200).filter(is_tried).collect()
    }

    #[test]
    fn attempts_beside_a_one_shot_grow_rare_only_while_that_is_in_the_way() {
        crate::setup::install(sidelane_flow::Settings::default(), crate::setup::Hooks::default());
        let mut record = Record::<crate::Socket>::new(-1, Protocol::Tcp, Epoch::FIRST);
        record.deferred = true;
        let calls_until_the_next = |reason| {
            record.refuse(reason);
            record.forgive();
            (1..).find(|_| record.may_try())
        };
        let reasons = [[Reason::InUse; 4], [Reason::PlainPeer; 4]].concat();
        assert_eq!(Vec::from_iter(reasons.into_iter().flat_map(calls_until_the_next)), [8, 8, 16, 32, 8, 8, 8, 8]);
    }

    #[test]
    fn an_attempt_after_loss_follows_a_receive_if_there_is_one() {
        assert_eq!(attempts(&[Reason::Quiet], &[Receive, Send]), [Send; 3]);
        assert_eq!(attempts(&[Reason::Loss], &[Receive, Send]), [Receive; 3]);
        assert_eq!(attempts(&[Reason::Loss], &[Send, Send, Receive, Send]), [Receive; 3]);
        assert_eq!(attempts(&[Reason::Loss], &[Send]), [Send]);
        assert_eq!(attempts(&[Reason::Loss, Reason::Forked], &[Receive, Send]), [Receive; 3]);
    }
}
