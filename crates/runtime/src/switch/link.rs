//! The process's link to the agent, and all that is under its lock.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sidelane_control::{Client, Hello, LaneId, Owner, Refusal, Reply, Request, Unread, VERSION, launch, say_hello};
use sidelane_flow::{Profile, Reason, Time};

use super::delivery::Delivery;
use super::salvage;
use crate::gate::{Epoch, Gate};
use crate::lane::{self, Lanes};
use crate::loan::Inbox;
use crate::os::clock::{self, now};
use crate::os::lock::{Guard, Mutex};
use crate::os::private::{self, PrivateFd};
use crate::os::sys;
use crate::setup::{hooks, settings};
use crate::state::lane_set::LaneSet;
use crate::state::socket::Socket;
use crate::{stats, thread};

/// How often a process that has lost its agent looks for another.
const RECONNECT_EVERY: Duration = Duration::from_secs(1);
/// How long the background thread pauses before it tries the lock again.
const RETRY: Duration = Duration::from_micros(200);

/// The lock of the link. Its holder may be waiting for the agent, for seconds.
pub(crate) struct LinkLock {
    pub(crate) mutex: Mutex<Link>,
    lanes: &'static Lanes,
}

impl LinkLock {
    pub(crate) fn new(link: Link) -> Self {
        Self { lanes: link.lanes, mutex: Mutex::new(link) }
    }

    /// The background thread lets the program's threads go first, and tends the lanes while it waits.
    pub(crate) fn lock(&self) -> Guard<'_, Link> {
        if !thread::current().is_background.get() {
            return self.mutex.lock();
        }
        let mut gives_way = self.mutex.raw.is_wanted();
        loop {
            if !std::mem::take(&mut gives_way)
                && let Some(link) = self.mutex.try_lock()
            {
                return link;
            }
            self.lanes.tend_meanwhile();
            clock::sleep(RETRY);
        }
    }
}

/// The background thread goes on tending the lanes while it waits for the agent.
pub(crate) struct Tending(&'static Lanes);

impl Owner for Tending {
    type Fd = PrivateFd;

    fn keep(fd: OwnedFd) -> PrivateFd {
        PrivateFd::new(fd)
    }

    fn meanwhile(&mut self) -> Option<Duration> {
        thread::current().is_background.get().then(|| self.0.tend_meanwhile())
    }
}

/// A lane that the agent knows.
#[derive(Clone, Copy)]
pub(crate) struct Granted {
    pub(super) id: LaneId,
    pub(super) shard: u32,
    pub(super) lane: usize,
}

pub(super) fn lanes_of<'a>(granted: impl IntoIterator<Item = &'a Granted>) -> LaneSet {
    granted.into_iter().fold(LaneSet::EMPTY, |lanes, granted| lanes | LaneSet::of(granted.lane))
}

pub(crate) fn hello() -> Hello {
    let (interfaces, excluded) = (settings().interfaces.clone(), settings().excluded_interfaces.clone());
    Hello { version: VERSION, interfaces, excluded, mode: settings().mode }
}

/// Tells the user and the operator why the process accelerates nothing.
pub(crate) fn report(refusal: &Refusal) {
    stats::show_refusal(refusal);
    (hooks().explain)(refusal);
}

fn keep(stream: OwnedFd) -> Result<PrivateFd, Refusal> {
    if private::has_files_to_spare() { Ok(PrivateFd::new(stream)) } else { Err(Reason::NoDescriptors.into()) }
}

/// A socket that another process may hold.
struct Watch {
    ticket: u64,
    socket: Weak<Socket>,
    since: Epoch,
}

pub(crate) struct Link {
    pub(crate) lanes: &'static Lanes,
    pub(super) gate: &'static Gate,
    pub(super) delivery: &'static Delivery,
    /// The interface on which the last promotion lacked a lane that its sponsor does not open.
    pub(crate) wanted: Option<u32>,
    agent: Option<Client<Tending>>,
    /// The conversation with an agent that has gone, until all that its lanes had is back in the kernel.
    lost: Option<Client<Tending>>,
    /// The stream that the process opened at its start, and whether it has said hello there, until it is welcomed.
    opening: Option<(PrivateFd, bool)>,
    /// A stream on which the agent has admitted this process, and has yet to be greeted.
    pub(crate) admission: Option<PrivateFd>,
    /// The same for the child of the fork that is under way.
    pub(crate) bequest: Option<PrivateFd>,
    retry_at: Time,
    /// Why nothing is promoted any more.
    pub(crate) forbidden: Option<Reason>,
    watches: Vec<Watch>,
    tickets: u64,
    /// The sockets that another process took out of their lanes, and that come back by themselves, with the shards of those lanes.
    pub(crate) displaced: Vec<(Weak<Socket>, u32)>,
    /// The requests that tell the agent of members that have been handed back. Their latches are closed, so the start of a
    /// process need not wait for that.
    pub(super) farewells: Vec<Request>,
    /// The sockets whose timers are lowered, and when the first is to be looked at.
    pub(super) head_starts: Vec<Weak<Socket>>,
    pub(super) head_starts_due: Time,
    /// When to stop [expecting](super::pausing::expect_exec) a forked child's exec.
    pub(super) exec_due: Time,
    /// Present while forked children may hold sockets that are in lanes.
    pub(crate) inbox: Option<Inbox>,
    /// The sockets that were lent to this process.
    pub(crate) borrowed: Vec<Weak<Socket>>,
    /// Asking the engines would take their locks from their readers.
    pub(super) granted: Vec<Granted>,
    /// The open lanes whose agent has gone.
    pub(super) orphans: LaneSet,
    /// Their rings, until no waiter has them. The last close of each socket takes milliseconds, which a waiter must
    /// not spend.
    pub(super) vacated: Vec<Arc<lane::Watch>>,
    /// The lanes that may have requests, and whose locks were not to be had.
    pub(crate) put_off: LaneSet,
}

impl Link {
    pub(crate) fn new(lanes: &'static Lanes, gate: &'static Gate, delivery: &'static Delivery) -> Self {
        Self {
            lanes,
            gate,
            delivery,
            wanted: None,
            agent: None,
            lost: None,
            opening: None,
            admission: None,
            bequest: None,
            retry_at: Time(0),
            forbidden: None,
            watches: Vec::new(),
            tickets: 0,
            displaced: Vec::new(),
            farewells: Vec::new(),
            head_starts: Vec::new(),
            head_starts_due: Time::NEVER,
            exec_due: Time::NEVER,
            inbox: None,
            borrowed: Vec::new(),
            granted: Vec::new(),
            orphans: LaneSet::EMPTY,
            vacated: Vec::new(),
            put_off: LaneSet::EMPTY,
        }
    }

    /// Greets the agent on `stream`. Returns why nothing can be accelerated just now, if so.
    pub(crate) fn open(&mut self, stream: OwnedFd) -> Result<Option<Refusal>, Refusal> {
        self.greet(keep(stream)?, false)
    }

    /// Keeps `stream` for [`Link::finish_opening`].
    pub(crate) fn open_later(&mut self, stream: OwnedFd) -> Result<(), Refusal> {
        let (stream, hello) = (keep(stream)?, hello());
        // The interfaces that it names must stay attached, although whoever started this process may end.
        let says_hello = !hello.interfaces.is_empty();
        says_hello.then(|| say_hello(stream.as_fd(), &hello));
        self.opening = Some((stream, says_hello));
        Ok(())
    }

    /// Greets the agent on that stream, if that is still to do. Returns what stands in the way, and tells of it unless
    /// another agent may do.
    pub(crate) fn finish_opening(&mut self) -> Option<Reason> {
        let (stream, has_said_hello) = self.opening.take()?;
        let refusal = self.greet(stream, has_said_hello).unwrap_or_else(Some)?;
        (refusal.reason != Reason::AgentGone).then(|| report(&refusal));
        Some(refusal.reason)
    }

    fn greet(&mut self, stream: PrivateFd, has_said_hello: bool) -> Result<Option<Refusal>, Refusal> {
        (!has_said_hello).then(|| say_hello(stream.as_fd(), &hello()));
        let (agent, obstacle) = Client::await_welcome(stream, Tending(self.lanes))?;
        self.agent = Some(agent);
        self.shed_lost();
        // Under `auto` a process gets no thread before a flow needs a lane. Without an interface, `latency` waits for one.
        let is_at_hand = settings().profile == Profile::Latency
            && matches!(self.call(&Request::Interfaces, &[]), Ok(Reply::Interfaces(attached)) if !attached.is_empty());
        self.lanes.are_at_hand.store(is_at_hand, Relaxed);
        Ok(obstacle)
    }

    /// Under `auto`, has the callers ask again whether a thread is of use, once no lane is left.
    pub(crate) fn review_lanes_at_hand(&self) {
        self.lanes.are_at_hand.fetch_and(settings().profile == Profile::Latency || !self.granted.is_empty(), Relaxed);
    }

    /// Whether it has the agent that admitted this process or its parent.
    fn resume(&mut self) -> bool {
        self.finish_opening();
        self.is_up() || self.admission.take().is_some_and(|stream| self.greet(stream, false).is_ok())
    }

    /// Makes sure of an agent: that one, or else whichever runs now.
    pub(crate) fn connect(&mut self) -> Result<(), Refusal> {
        if self.resume() {
            return Ok(());
        }
        // The greeting may wait for an interface, which cannot be attached while this process has its old rings.
        if now() < self.retry_at || self.has_old_rings() {
            return Err(Reason::AgentGone.into());
        }
        self.retry_at = now() + RECONNECT_EVERY;
        launch::connect().and_then(|stream| self.open(stream)).map(drop).map_err(|_| Reason::AgentGone.into())
    }

    pub(crate) fn is_up(&self) -> bool {
        self.agent.is_some()
    }

    /// Why nothing may be promoted now.
    pub(crate) fn obstacle(&self) -> Option<Reason> {
        self.forbidden.or(self.gate.is_held().then_some(Reason::Forked))
    }

    /// Makes sure of an agent, unless nothing may be promoted.
    pub(crate) fn admit(&mut self) -> Result<(), Refusal> {
        self.obstacle().map_or_else(|| self.connect(), |reason| Err(reason.into()))
    }

    /// Asks the agent, if there is one.
    pub(super) fn ask<R>(&mut self, ask: impl FnOnce(&mut Client<Tending>) -> R) -> Option<R> {
        let answer = ask(self.agent.as_mut()?);
        if let Some(lost) = self.agent.take_if(|agent| agent.is_lost()) {
            self.lost = Some(lost);
            self.follow_loss();
            self.shed_lost();
        }
        Some(answer)
    }

    /// As [`Link::ask`], about a connection. Its agent may have gone.
    pub(super) fn ask_freezer<R>(&mut self, ask: impl FnOnce(&mut Client<Tending>) -> R) -> Option<R> {
        let Some(lost) = self.lost.as_mut().filter(|lost| lost.has_connections()) else { return self.ask(ask) };
        let answer = ask(lost);
        self.shed_lost();
        Some(answer)
    }

    /// Gives the kernel what a UDP socket has not read from its lane, whose agent may have gone.
    /// Returns how many arrivals the socket has counted as dropped, which were only held back.
    pub(super) fn prepend(&mut self, socket: &Socket, unread: Unread) -> u32 {
        let prepend = |agent: &mut Client<Tending>| agent.prepend(sys::borrow(socket.fd()), unread);
        match &mut self.lost {
            Some(lost) if self.agent.is_none() => prepend(lost),
            _ => self.ask(prepend).unwrap_or(0),
        }
    }

    /// Sends `bytes` on a connection whose buffer is full, and whose pipe no agent ends. Returns false if some may be left.
    pub(super) fn flush(&mut self, socket: &Socket, bytes: &[u8]) -> bool {
        let fd = sys::borrow(socket.fd());
        self.lost.as_mut().or(self.agent.as_mut()).is_some_and(|agent| agent.flush(fd, bytes))
    }

    /// Lets the lost agent's standby go, unless it may yet be needed.
    pub(super) fn shed_lost(&mut self) {
        // The next agent can take a socket's unread datagrams.
        let is_wanted = !self.orphans.is_empty() || (self.agent.is_none() && !self.lanes.with_pipes().is_empty());
        self.lost.take_if(|lost| !(is_wanted || lost.has_connections() || lost.pipes > 0));
    }

    /// Whether connections have lost their agent, and so get no frames.
    pub(super) fn has_stranded(&self) -> bool {
        self.lost.as_ref().is_some_and(Client::has_connections)
    }

    /// Whether a connection can be handed back without waiting for a standby.
    pub(super) fn can_thaw(&mut self) -> bool {
        self.lost.as_mut().is_none_or(|lost| !lost.has_connections() || lost.has_standby())
    }

    /// It must precede any request that might meet one of those members or their latches.
    pub(crate) fn send_farewells(&mut self) {
        for request in std::mem::take(&mut self.farewells) {
            self.ask(|agent| agent.call(&request, &[]));
        }
    }

    pub(super) fn call(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Reply, Refusal> {
        self.send_farewells();
        Ok(self.ask(|agent| agent.call(request, fds)).ok_or(Reason::AgentGone)??.0)
    }

    /// Counts connections that enter or leave the pipes of the agent, or of one that `is_lost`.
    pub(super) fn count_pipes(&mut self, more: isize, is_lost: bool) {
        let client = if is_lost { &mut self.lost } else { &mut self.agent };
        client.iter_mut().for_each(|client| client.pipes = client.pipes.saturating_add_signed(more));
        self.shed_lost();
    }

    pub(super) fn hang_up(&mut self) {
        (self.opening, self.admission) = (None, None);
        self.ask(Client::hang_up);
    }

    fn follow_loss(&mut self) {
        self.retry_at = now() + RECONNECT_EVERY;
        self.farewells.clear();
        for socket in self.watches.drain(..).filter_map(|watch| watch.socket.upgrade()) {
            socket.record.lock().watched = false;
        }
        for mut engine in self.lanes.drivers(self.lanes.with_pipes()) {
            engine.pipes.iter_mut().for_each(|piped| piped.is_orphan = true);
            salvage::dismiss_all(&mut engine);
        }
        let lanes = lanes_of(&std::mem::take(&mut self.granted));
        self.delivery.cancel();
        self.lanes.are_at_hand.store(false, Relaxed);
        self.orphans |= lanes;
        for mut engine in self.lanes.drivers(lanes) {
            engine.orphaned = true;
            salvage::dismiss_all(&mut engine);
        }
        self.lanes.requests.signal.raise();
    }

    /// The descriptors that are readable when the agent or a child has something to say.
    pub(crate) fn news(&self) -> [RawFd; 2] {
        [self.agent.as_ref().map_or(-1, |agent| agent.notices().as_raw_fd()), self.inbox.as_ref().map_or(-1, Inbox::fd)]
    }

    /// The lanes that the agent knows, on this interface or on any.
    pub(super) fn lanes_on(&self, interface: Option<u32>) -> LaneSet {
        lanes_of(self.granted.iter().filter(|granted| interface.is_none_or(|index| index == granted.id.interface)))
    }

    /// Whether there are rings of a lost agent to let go of, or its connections to hand back.
    fn has_old_rings(&self) -> bool {
        self.has_stranded()
            || !self.vacated.is_empty()
            || self.lanes.drivers(self.orphans).any(|engine| !engine.is_vacant())
    }

    /// Whether the background thread has anything to look after.
    pub(crate) fn needs_tending(&mut self) -> bool {
        self.watches.retain(|watch| watch.socket.strong_count() > 0);
        !(self.lanes.open_set().is_empty()
            && self.watches.is_empty()
            && self.displaced.is_empty()
            && self.head_starts.is_empty())
            || self.has_old_rings()
    }

    /// Asks to be told when no other process holds `socket`.
    pub(crate) fn watch(&mut self, socket: &Arc<Socket>) -> Result<(), Refusal> {
        if !socket.record.lock().watched {
            self.tickets += 1;
            let (ticket, since, was_passed) = (self.tickets, self.gate.epoch(), socket.record.lock().was_passed);
            match self.call(&Request::Watch { ticket, was_passed }, &[sys::borrow(socket.fd())]) {
                // The agent cannot see this process's relatives, so the answer never comes.
                Err(refusal) if refusal.reason == Reason::Forked => {
                    socket.record.lock().watched = true;
                    return Err(refusal);
                }
                answer => drop(answer?),
            }
            self.watches.push(Watch { ticket, socket: Arc::downgrade(socket), since });
            socket.record.lock().watched = true;
        }
        Ok(())
    }

    pub(crate) fn end_watch(&mut self, ticket: u64) {
        let Ok(at) = self.watches.binary_search_by_key(&ticket, |watch| watch.ticket) else { return };
        let watch = self.watches.remove(at);
        if let Some(socket) = watch.socket.upgrade() {
            let mut record = socket.record.lock();
            // The other process may have moved bytes, or joined groups.
            (record.alone_in, record.watched, record.counts, record.groups) = (watch.since, false, None, None);
        }
    }

    /// Tells the children that no socket is left in a lane.
    pub(crate) fn close_inbox(&mut self) {
        self.inbox.take().into_iter().for_each(Inbox::close);
    }

    /// Has the child of a fork admitted. Failing that, it must be admitted in its own right.
    pub(crate) fn bequeath(&mut self) {
        self.bequest = self.resume().then(|| self.ask(Client::admit_child)).flatten().flatten();
    }
}
