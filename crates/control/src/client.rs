//! The one client of the agent.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use sidelane_checkpoint::{Checkpoint, Store};
use sidelane_flow::{Flow, Options, Path, Reason, Snapshot};
use sidelane_linux::repair;
use sidelane_ring::{Descriptors, Grant, Rings};

use crate::channel::{Channel, Error};
use crate::message::{Denial, Hello, LaneId, Notice, Refusal, Reply, Request};

/// What a client needs of whoever uses it.
pub trait Owner {
    /// A descriptor, as the owner keeps it.
    type Fd: AsFd + Send + Sync + 'static;

    /// An agent that is silent for this long counts as dead.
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
    /// The agent has died, or stalled and been hung up on. So has every later request.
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
    /// The agent was lost with the connection's state in hand. The socket has been ended, and the peer does not know.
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
    is_lost: bool,
}

impl<O: Owner> Client<O> {
    /// Greets the agent on `stream`. Beside the client it gives why nothing can be accelerated just now, if so.
    pub fn greet(stream: O::Fd, hello: &Hello, mut owner: O) -> Result<(Self, Option<Refusal>), Refusal> {
        let mut requests = Channel::new(stream);
        // An agent that refuses may hang up before it has read, and its refusal is still there to be read.
        let _ = requests.send(hello, &[]);
        match await_reply(&mut requests, &mut owner, O::GREETING_PATIENCE) {
            Ok((Reply::Welcome { obstacle }, mut fds)) => {
                let notices = Channel::new(O::keep(fds.pop().ok_or(Reason::AgentVersion)?));
                Ok((Self { owner, requests, notices, stores: Vec::new(), is_lost: false }, obstacle))
            }
            Ok((Reply::Refused(refusal), _)) => Err(refusal),
            Ok(_) | Err(Error::Malformed) => Err(Reason::AgentVersion.into()),
            Err(Error::Descriptors) => Err(Reason::NoDescriptors.into()),
            Err(_) => Err(Reason::AgentGone.into()),
        }
    }

    /// Asks the agent. One that does not answer is hung up on, since its late answer would pass for the next.
    pub fn call(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<(Reply, Vec<OwnedFd>), Failure> {
        if let Request::CloseLane(closed) = request
            && let Some(at) = self.stores.iter().position(|(lane, _)| lane == closed)
        {
            self.stores.remove(at);
        }
        let sent = if self.is_lost { Err(Error::Closed) } else { self.requests.send(request, fds) };
        match sent.and_then(|()| await_reply(&mut self.requests, &mut self.owner, O::PATIENCE)) {
            Ok((Reply::Refused(refusal), _)) => Err(Failure::Refused(refusal)),
            Ok((Reply::Denied(denial), _)) => Err(Failure::Denied(denial)),
            Ok(answer) => Ok(answer),
            // The second means that the user has too many in flight.
            Err(Error::Descriptors | Error::Io(Errno::TOOMANYREFS)) => Err(Reason::NoDescriptors.into()),
            // The program has closed the descriptor behind our back.
            Err(Error::Io(Errno::BADF)) if !fds.is_empty() => Err(Reason::UnseenUse.into()),
            Err(_) => {
                self.hang_up();
                Err(Failure::Lost)
            }
        }
    }

    /// Has the agent admit a child that is about to be forked. Returns the stream on which the child may greet it.
    pub fn admit_child(&mut self) -> Option<O::Fd> {
        use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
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
        match fds.and_then(|mut fds| Ok((sidelane_ring::open_store(fds.pop()?)?, sidelane_ring::map(grant, fds)?))) {
            Ok((store, rings)) => {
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
        let may_be_touched = !self.is_lost && !repair::is_filtered(socket);
        match self.call(&Request::Freeze { lanes: lanes.clone() }, &[socket]).map(|(reply, _)| reply) {
            Ok(Reply::Frozen { flow, path, latch, ticket, snapshot, options }) => {
                let is_chosen = |lane: &LaneId| lane.interface == path.interface && lanes.contains(lane);
                let store = self.stores.iter().rfind(|(lane, _)| is_chosen(lane));
                let frozen = Frozen { flow, path, snapshot, options };
                match store.and_then(|(_, store)| store.checkpoint(ticket)) {
                    Some(checkpoint) => Ok(Placed::Done(Promotion { frozen, latch, checkpoint })),
                    None if self.thaw(socket, frozen).is_ok() => Err(FreezeError::Intact(Reason::Fault.into())),
                    None => Err(FreezeError::Ended),
                }
            }
            Ok(Reply::NeedLane { interface }) => Ok(Placed::NeedsLane(interface)),
            Ok(_) => Err(FreezeError::Intact(Reason::Fault.into())),
            Err(Failure::Lost) if may_be_touched && !repair::mend_freeze(socket) => Err(FreezeError::Ended),
            Err(failure) => Err(FreezeError::Intact(failure)),
        }
    }

    /// Puts a connection back into `socket`, and ends its steering.
    pub fn thaw(&mut self, socket: BorrowedFd<'_>, frozen: Frozen) -> Result<(), ThawError> {
        let Frozen { flow, path, snapshot, options } = frozen;
        let request = Request::Thaw { flow, snapshot, options };
        let Err(failure) = self.call(&request, &[]) else { return Ok(()) };
        // An agent that answers has ended the socket by itself.
        if self.is_lost {
            end_without_agent(socket, &flow);
        }
        let Request::Thaw { snapshot, .. } = request else { unreachable!("it was made above") };
        Err(ThawError { failure, remains: Box::new(Frozen { flow, path, snapshot, options }) })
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
    /// and resets its connections.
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
    let local: Option<SocketAddr> = rustix::net::getsockname(socket).ok().and_then(|name| name.try_into().ok());
    let peer: Option<SocketAddr> = rustix::net::getpeername(socket).ok().and_then(|name| name?.try_into().ok());
    // The descriptor may have been closed behind our back, and its number taken by another socket.
    let is_same = local.zip(peer).is_some_and(|(local, peer)| Flow::new(flow.protocol(), local, peer) == *flow);
    if is_same || repair::is_on(socket) {
        repair::end(socket);
    }
}

fn await_reply<O: Owner>(
    requests: &mut Channel<O::Fd>,
    owner: &mut O,
    patience: Duration,
) -> Result<(Reply, Vec<OwnedFd>), Error> {
    let give_up = Instant::now() + patience;
    loop {
        // Read first: a process that was stopped past the deadline must look once more.
        let left = give_up.saturating_duration_since(Instant::now());
        match requests.wait(owner.meanwhile().unwrap_or(left)) {
            Err(Error::TimedOut) if !left.is_zero() => {}
            outcome => return outcome,
        }
    }
}
