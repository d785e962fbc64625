//! The one client of the agent.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use sidelane_checkpoint::{Checkpoint, Store};
use sidelane_flow::{Flow, Options, Path, Reason, Snapshot};
use sidelane_linux::backlog;
use sidelane_linux::repair::{self, SavedOptions, SavedSocket};
use sidelane_ring::{Descriptors, Grant, Rings};

use crate::channel::{Channel, Error};
use crate::message::{Denial, Hello, LaneId, Notice, Refusal, Reply, Request, Rescue, Stranded, Unread};
use crate::rescue::Search;

/// How long a connection that must go back to the kernel waits for a standby, and how often it looks.
const RESCUE_PATIENCE: (Duration, Duration) = (Duration::from_secs(30), Duration::from_millis(10));

type Answer = (Reply, Vec<OwnedFd>);

/// What a client needs of whoever uses it.
pub trait Owner {
    /// A descriptor, as the owner keeps it.
    type Fd: AsFd + Send + Sync + 'static;

    /// An agent that is silent for this long is given up, unless a connection depends on it.
    const PATIENCE: Duration = Duration::from_secs(5);
    /// The same for a greeting, whose answer waits for the named interfaces to be attached.
    const GREETING_PATIENCE: Duration = Duration::from_secs(30);

    /// Takes over a descriptor.
    fn keep(fd: OwnedFd) -> Self::Fd;

    /// Does the owner's work while an answer is awaited. Returns how soon to call again, if at all.
    fn meanwhile(&mut self) -> Option<Duration> {
        None
    }

    /// Called once, before the agent can see that the client has gone and take its lanes back.
    fn before_hang_up(&mut self) {}
}

/// Why a request was not carried out.
#[derive(Debug)]
pub enum Failure {
    /// The agent gave a reason.
    Refused(Refusal),
    /// The client may not have what it asked for.
    Denied(Denial),
    /// The agent has gone, or stalled and been hung up on. So has every later request.
    Lost,
}

impl From<Reason> for Failure {
    fn from(reason: Reason) -> Self {
        Self::Refused(reason.into())
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => refusal,
            Failure::Denied(denial) => Self { reason: Reason::NoPrivilege, detail: denial.to_string() },
            Failure::Lost => Reason::AgentGone.into(),
        }
    }
}

/// The answer to a request that offers lanes.
#[derive(Debug)]
pub enum Placed<T> {
    /// The flow is steered to one of them.
    Done(T),
    /// It leaves by the interface with this index, where none was offered. Nothing has changed.
    NeedsLane(u32),
}

/// A connection that is out of its socket, which fails every read and write until this is [thawed](Client::thaw).
#[derive(Debug)]
#[must_use = "the connection is in no other place"]
pub struct Frozen {
    /// The connection.
    pub flow: Flow,
    /// Its way out.
    pub path: Path,
    /// Its state.
    pub snapshot: Snapshot,
    /// Its options.
    pub options: Options,
}

/// What a freeze gives a lane.
pub struct Promotion {
    /// The connection.
    pub frozen: Frozen,
    /// Counts its packets that could not be redirected.
    pub latch: u32,
    /// Where it must be kept until its thaw is answered, for the agent to finish it if the process dies.
    pub checkpoint: Checkpoint,
}

/// A freeze that did not happen.
#[derive(Debug)]
pub enum FreezeError {
    /// The connection goes on in its socket.
    Intact(Failure),
    /// The agent was lost in mid-freeze, and no standby came. The socket has been ended, and the peer does not know.
    Ended,
}

/// A thaw that did not happen. The socket has been ended.
#[derive(Debug)]
pub struct ThawError {
    /// Why. The peer has been told unless the agent is lost.
    pub failure: Failure,
    /// The connection, for its unread bytes and for resetting the peer.
    pub remains: Box<Frozen>,
}

/// A conversation with an agent that has admitted this process.
pub struct Client<O: Owner> {
    /// Whoever uses it.
    pub owner: O,
    requests: Channel<O::Fd>,
    notices: Channel<O::Fd>,
    /// The checkpoints of each open lane, the newest last.
    stores: Vec<(LaneId, Store)>,
    /// The connections that it has frozen.
    frozen: HashMap<Flow, SavedSocket>,
    /// How many of its connections are in pipes, as its owner counts them.
    pub pipes: usize,
    search: Search<O::Fd>,
    /// When the wait for a standby ends, once one has begun.
    rescue_by: Option<Instant>,
    is_lost: bool,
}

/// Sends the first message. The socket's buffer has room for any that the agent would take.
pub fn say_hello(stream: BorrowedFd<'_>, hello: &Hello) {
    // An agent that refuses may hang up before it has read, and its refusal is still there to be read.
    let _ = Channel::new(stream).send(hello, &[]);
}

impl<O: Owner> Client<O> {
    /// Greets the agent on `stream`. Beside the client it gives why nothing can be accelerated just now, if so.
    pub fn greet(stream: O::Fd, hello: &Hello, owner: O) -> Result<(Self, Option<Refusal>), Refusal> {
        say_hello(stream.as_fd(), hello);
        Self::await_welcome(stream, owner)
    }

    /// The rest of that, after [`say_hello`].
    pub fn await_welcome(stream: O::Fd, mut owner: O) -> Result<(Self, Option<Refusal>), Refusal> {
        let mut requests = Channel::new(stream);
        match await_reply(&mut requests, &mut owner, Some(O::GREETING_PATIENCE)) {
            Ok((Reply::Welcome { obstacle }, mut fds)) => {
                let notices = Channel::new(O::keep(fds.pop().ok_or(Reason::AgentVersion)?));
                let ((stores, frozen, pipes, rescue_by), search) = (Default::default(), Search::new());
                Ok((
                    Self { owner, requests, notices, stores, frozen, pipes, search, rescue_by, is_lost: false },
                    obstacle,
                ))
            }
            Ok((Reply::Refused(refusal), _)) => Err(refusal),
            Ok(_) | Err(Error::Malformed) => Err(Reason::AgentVersion.into()),
            Err(Error::Descriptors) => Err(Reason::NoDescriptors.into()),
            Err(_) => Err(Reason::AgentGone.into()),
        }
    }

    /// Asks the agent. One that has stalled is waited for if it has a connection in hand, or may be taking one. Otherwise
    /// it is hung up on, since its late answer would pass for the next.
    pub fn call(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Answer, Failure> {
        let is_needed = !self.frozen.is_empty()
            || self.pipes > 0
            || matches!(request, Request::Freeze { lanes } if !lanes.is_empty());
        match request {
            Request::Abandon(flow) => drop(self.frozen.remove(flow)),
            Request::CloseLane(closed) => {
                if let Some(at) = self.stores.iter().position(|(lane, _)| lane == closed) {
                    self.stores.remove(at);
                }
                // The standby stays for as long as anyone can reach it.
                let standbys = &mut self.search.standbys;
                if let Some(at) = standbys.iter().position(|(lane, _)| *lane == Some(*closed))
                    && (standbys.len() > 1 || self.frozen.is_empty())
                {
                    standbys.remove(at);
                }
            }
            _ => {}
        }
        let sent = if self.is_lost { Err(Error::Closed) } else { self.requests.send(request, fds) };
        let patience = (!is_needed).then_some(O::PATIENCE);
        let answer = sent.and_then(|()| await_reply(&mut self.requests, &mut self.owner, patience));
        self.interpret(answer, !fds.is_empty())
    }

    fn interpret(&mut self, answer: Result<Answer, Error>, had_fds: bool) -> Result<Answer, Failure> {
        match answer {
            Ok((Reply::Refused(refusal), _)) => Err(Failure::Refused(refusal)),
            Ok((Reply::Denied(denial), _)) => Err(Failure::Denied(denial)),
            Ok(answer) => Ok(answer),
            // The second means that the user has too many in flight.
            Err(Error::Descriptors | Error::Io(Errno::TOOMANYREFS)) => Err(Reason::NoDescriptors.into()),
            // The program has closed the descriptor behind our back.
            Err(Error::Io(Errno::BADF)) if had_fds => Err(Reason::UnseenUse.into()),
            Err(_) => {
                self.hang_up();
                Err(Failure::Lost)
            }
        }
    }

    /// Has the agent admit a child that is about to be forked. Returns the stream on which the child may greet it.
    pub fn admit_child(&mut self) -> Option<O::Fd> {
        use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
        // A request that has to wait would hold a descriptor, and the child would wait for its answer.
        if !is_writable(self.requests.as_fd()) {
            return None;
        }
        let (agents, childs) = socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None).ok()?;
        self.requests.send(&Request::Fork, &[agents.as_fd()]).ok().map(|()| O::keep(childs))
    }

    /// Opens a lane on the interface with this index.
    pub fn open_lane(&mut self, interface: u32) -> Result<(LaneId, Grant, Rings<O::Fd>), Failure> {
        let (id, grant, fds) = self.order_lane(interface, None)?;
        let rings = self.map_lane(id, &grant, Descriptors::new(fds, O::keep))?;
        Ok((id, grant, rings))
    }

    /// The first half of [`Client::open_lane`]. The lane's descriptors are returned, unless they are to be sent `to` a
    /// socket.
    pub fn order_lane(
        &mut self,
        interface: u32,
        to: Option<BorrowedFd<'_>>,
    ) -> Result<(LaneId, Grant, Vec<OwnedFd>), Failure> {
        match self.call(&Request::OpenLane { interface }, to.as_slice())? {
            (Reply::Lane(grant), fds) => Ok((LaneId { interface, number: grant.lane }, grant, fds)),
            _ => Err(Reason::Fault.into()),
        }
    }

    /// The second half. A lane that cannot be mapped is closed.
    pub fn map_lane(
        &mut self,
        id: LaneId,
        grant: &Grant,
        fds: Result<Descriptors<O::Fd>, sidelane_ring::Error>,
    ) -> Result<Rings<O::Fd>, Failure> {
        let map = |mut fds: Descriptors<O::Fd>| {
            let (standby, store, group_ring) = (fds.pop()?, sidelane_ring::open_store(fds.pop()?)?, fds.pop()?);
            Ok((standby, store, sidelane_ring::map(grant, fds, Some(group_ring))?))
        };
        match fds.and_then(map) {
            Ok((standby, store, rings)) => {
                self.search.standbys.push((Some(id), Channel::new(standby)));
                self.stores.push((id, store));
                Ok(rings)
            }
            Err(error) => {
                self.call(&Request::CloseLane(id), &[])?;
                Err(Failure::Refused(Refusal { reason: error.reason(), detail: error.to_string() }))
            }
        }
    }

    /// Takes the connection out of `socket`, and has its packets steered to one of `lanes`.
    pub fn freeze(&mut self, socket: BorrowedFd<'_>, lanes: Vec<LaneId>) -> Result<Placed<Promotion>, FreezeError> {
        // The agent refuses a socket with a filter of its own before it changes anything.
        let saved = SavedOptions::read(socket).ok().filter(|_| !self.is_lost && !repair::is_filtered(socket));
        let (frozen, latch, ticket) = match self.call(&Request::Freeze { lanes: lanes.clone() }, &[socket]) {
            Ok((Reply::Frozen { flow, path, latch, ticket, socket, snapshot, options }, _)) => {
                self.frozen.insert(flow, socket);
                (Frozen { flow, path, snapshot, options }, latch, ticket)
            }
            Ok((Reply::NeedLane { interface }, _)) => return Ok(Placed::NeedsLane(interface)),
            Ok(_) => return Err(FreezeError::Intact(Reason::Fault.into())),
            Err(Failure::Lost) if saved.is_some_and(|saved| !lanes.is_empty() && !self.back_out(socket, saved)) => {
                return Err(FreezeError::Ended);
            }
            Err(failure) => return Err(FreezeError::Intact(failure)),
        };
        let scrubbed = await_reply(&mut self.requests, &mut self.owner, None);
        let scrubbed = self.interpret(scrubbed, false);
        let is_chosen = |lane: &LaneId| lane.interface == frozen.path.interface && lanes.contains(lane);
        let store = self.stores.iter().rfind(|(lane, _)| is_chosen(lane));
        let failure = match (scrubbed, store.and_then(|(_, store)| store.checkpoint(ticket))) {
            (Ok(_), Some(checkpoint)) => return Ok(Placed::Done(Promotion { frozen, latch, checkpoint })),
            (Ok(_), None) => Reason::Fault.into(),
            (Err(Failure::Lost), _) => Failure::Lost,
            (Err(failure), _) => {
                self.frozen.remove(&frozen.flow);
                return Err(FreezeError::Intact(failure));
            }
        };
        Err(self.thaw_as(socket, saved, frozen).map_or(FreezeError::Ended, |()| FreezeError::Intact(failure)))
    }

    /// Undoes a freeze whose agent went before it had the connection out. Returns whether the connection goes on.
    fn back_out(&mut self, socket: BorrowedFd<'_>, saved: SavedOptions) -> bool {
        // Outside repair mode only the lost agent's own standby has anything to undo: it keeps the flow muted.
        let goes_on = if repair::is_on(socket) || self.has_standby() {
            self.rescue(socket, &Rescue::BackOut(saved)).is_ok()
        } else {
            saved.unfilter(socket).is_ok()
        };
        if !goes_on {
            repair::end(socket);
        }
        goes_on
    }

    /// Puts a connection back into `socket`, and ends its steering. If the agent is lost, a standby does it.
    pub fn thaw(&mut self, socket: BorrowedFd<'_>, frozen: Frozen) -> Result<(), ThawError> {
        self.thaw_as(socket, SavedOptions::read(socket).ok(), frozen)
    }

    fn thaw_as(&mut self, fd: BorrowedFd<'_>, saved: Option<SavedOptions>, frozen: Frozen) -> Result<(), ThawError> {
        let Frozen { flow, path, snapshot, options } = frozen;
        let request = Request::Thaw { flow, snapshot, options };
        let mut outcome = self.call(&request, &[]).map(drop);
        let Request::Thaw { mut snapshot, .. } = request else { unreachable!("it was made above") };
        if let (Err(Failure::Lost), Some(saved), Some(&socket)) = (&outcome, saved, self.frozen.get(&flow)) {
            let rescue =
                Rescue::Thaw(saved, Box::new(Stranded { interface: path.interface, socket, snapshot, options }));
            outcome = self.rescue(fd, &rescue);
            let Rescue::Thaw(_, stranded) = rescue else { unreachable!("it was made above") };
            snapshot = stranded.snapshot;
        }
        self.frozen.remove(&flow);
        // An agent that answers has ended the socket by itself.
        if outcome.is_err() && self.is_lost {
            end_without_agent(fd, &flow);
        }
        outcome.map_err(|failure| ThawError { failure, remains: Box::new(Frozen { flow, path, snapshot, options }) })
    }

    /// Puts the datagrams that came for a UDP socket by a lane ahead of those that the kernel has for it. If the agent is
    /// lost, a standby does it. One that this finds gone has as a rule been so for a while, and has delivered none.
    ///
    /// Returns how many arrivals the socket has counted as dropped, which were only held back.
    pub fn prepend(&mut self, socket: BorrowedFd<'_>, unread: Unread) -> u32 {
        let (request, had_filter) = (Request::Prepend(unread), repair::is_filtered(socket));
        match (self.call(&request, &[socket]), request) {
            (Ok((Reply::Held(count), _)), _) => return count,
            (Err(Failure::Lost), Request::Prepend(unread)) => {
                (!had_filter).then(|| backlog::unfilter(socket));
                if self.has_standby() {
                    let _ = self.rescue(socket, &Rescue::Datagrams(unread));
                }
            }
            _ => {}
        }
        0
    }

    /// Makes sure of a way to the standby that outlasts the lanes, as a pipe needs.
    pub fn keep_standby(&mut self) -> Result<(), Failure> {
        if !self.search.standbys.iter().any(|(lane, _)| lane.is_none()) {
            let entrance = self.call(&Request::Standby, &[])?.1.pop().ok_or(Reason::Fault)?;
            self.search.standbys.push((None, Channel::new(O::keep(entrance))));
        }
        Ok(())
    }

    /// Has a standby send `bytes` on a connection whose buffer is full. Returns false if it may have sent only some.
    pub fn flush(&mut self, socket: BorrowedFd<'_>, bytes: &[u8]) -> bool {
        self.ask_standby(socket, &Rescue::Flush(bytes.to_vec().into())).is_some_and(|outcome| outcome.is_ok())
    }

    /// Whether any connection that it has frozen is still to be thawed.
    pub fn has_connections(&self) -> bool {
        !self.frozen.is_empty()
    }

    /// Whether a thaw need not wait for a standby, now that the agent is lost.
    pub fn has_standby(&mut self) -> bool {
        self.search.find(O::keep).is_some()
    }

    /// A standby that dies in the middle leaves the socket as an agent would, so the next is simply asked again.
    fn rescue(&mut self, socket: BorrowedFd<'_>, rescue: &Rescue) -> Result<(), Failure> {
        loop {
            if let Some(outcome) = self.ask_standby(socket, rescue) {
                return outcome;
            }
            if Instant::now() >= *self.rescue_by.get_or_insert(Instant::now() + RESCUE_PATIENCE.0) {
                return Err(Failure::Lost);
            }
            // The C library's sleep would act on a cancellation.
            let pause = self.owner.meanwhile().unwrap_or(RESCUE_PATIENCE.1);
            let _ = rustix::thread::nanosleep(&pause.try_into().unwrap_or_default());
        }
    }

    /// Gives `None` if there is none, or it has died.
    fn ask_standby(&mut self, socket: BorrowedFd<'_>, rescue: &Rescue) -> Option<Result<(), Failure>> {
        let standby = self.search.find(O::keep)?;
        match standby.send(rescue, &[socket]).and_then(|()| await_reply(standby, &mut self.owner, None)) {
            Ok((Reply::Refused(refusal), _)) => Some(Err(Failure::Refused(refusal))),
            Ok(_) => Some(Ok(())),
            Err(_) => self.search.standbys.pop().and(None),
        }
    }

    /// The next notice that has come. The agent's death shows here too.
    pub fn notice(&mut self) -> Option<Notice> {
        self.notices.receive().inspect_err(|_| self.hang_up()).ok()?.map(|(notice, _)| notice)
    }

    /// The descriptor that is readable when there are notices.
    pub fn notices(&self) -> BorrowedFd<'_> {
        self.notices.as_fd()
    }

    /// Whether the conversation is over.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// Ends the conversation, whoever else has its descriptors. The agent takes back all that the client held,
    /// and leaves its connections frozen.
    pub fn hang_up(&mut self) {
        if !std::mem::replace(&mut self.is_lost, true) {
            self.owner.before_hang_up();
            self.stores.drain(..).for_each(|(_, store)| store.disown());
            let _ = shutdown(&self.requests, Shutdown::Both);
            let _ = shutdown(&self.notices, Shutdown::Both);
        }
    }
}

/// Ends a frozen connection whose agent is lost, without a word to the peer. Left frozen, `socket` would swallow the
/// peer's ACKs. Half thawed, it would close in order after part of the data.
pub fn end_without_agent(socket: BorrowedFd<'_>, flow: &Flow) {
    // The descriptor may have been closed behind our back, and its number taken by another socket.
    if sidelane_linux::socket::connection(socket) == Some(*flow) || repair::is_on(socket) {
        repair::end(socket);
    }
}

fn is_writable(socket: BorrowedFd<'_>) -> bool {
    poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
}

fn await_reply<O: Owner>(
    from: &mut Channel<O::Fd>,
    owner: &mut O,
    patience: Option<Duration>,
) -> Result<Answer, Error> {
    let give_up = patience.map(|patience| Instant::now() + patience);
    loop {
        // Read first: a process that was stopped past the deadline must look once more.
        let left = give_up.map_or(O::PATIENCE, |give_up| give_up.saturating_duration_since(Instant::now()));
        match from.wait(owner.meanwhile().unwrap_or(left)) {
            Err(Error::TimedOut) if !left.is_zero() => {}
            outcome => return outcome,
        }
    }
}
