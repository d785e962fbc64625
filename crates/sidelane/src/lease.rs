//! One lane on one interface, held by one thread, and the conversation with the agent that granted it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{Shutdown, netdevice, shutdown};
use sidelane_control::{Channel, Denial, Hello, LaneId, Notice, Refusal, Reply, Request, VERSION};
use sidelane_flow::{Flow, Path, Protocol, Reason, Settings, Time};
use sidelane_ring::{Grant, Receiver, Rings, Watch, Withheld};

use crate::error::{Cause, Error};
use crate::{Config, affinity, agent};

/// An agent that is silent for this long counts as dead.
const DEADLINE: Duration = Duration::from_secs(5);
/// The answer to a greeting waits for the interface to be attached.
const GREETING_DEADLINE: Duration = Duration::from_secs(30);
/// How often a spinning thread spends a system call on the agent's notices.
const LOOK_EVERY: Duration = Duration::from_millis(1);
/// How often a poll looks at empty rings before it reads the clock, so that a frame seldom waits for that.
const LOOKS: u32 = 64;

pub(crate) struct Lease {
    pub(crate) lane: LaneId,
    pub(crate) grant: Grant,
    /// The interface's address and MTU.
    pub(crate) link: Path,
    pub(crate) watch: Watch<OwnedFd>,
    /// Why the lane is of no more use.
    pub(crate) ended: Option<Reason>,
    requests: Channel,
    notices: Channel,
    look_at: Time,
    /// Present once it has hung up.
    withheld: Option<Withheld<OwnedFd>>,
    owner: u32,
}

impl Lease {
    pub(crate) fn open(interface: &str) -> io::Result<(Self, Rings<OwnedFd>)> {
        let Settings { excluded_interfaces: excluded, mode, .. } = Config::new().settings()?;
        let mut requests = Channel::new(affinity::unpinned(agent::connect).map_err(refused)?);
        // An agent that refuses may hang up before it has read, and its refusal is still there to be read.
        let _ = requests.send(&Hello { version: VERSION, interfaces: vec![interface.into()], excluded, mode }, &[]);
        let notices = match interpret(requests.wait(GREETING_DEADLINE))? {
            (Reply::Welcome { obstacle: Some(refusal) }, _) => return Err(refused(refusal)),
            (_, mut fds) => Channel::new(fds.pop().ok_or_else(|| refused(Reason::AgentVersion))?),
        };
        let index = netdevice::name_to_index(&requests, interface)?;
        let mut call =
            |request: Request| interpret(requests.send(&request, &[]).and_then(|()| requests.wait(DEADLINE)));
        let (Reply::Lane(grant), fds) = call(Request::OpenLane { interface: index })? else { return Err(fault()) };
        let rings = sidelane_ring::open(&grant, fds, |socket| socket)
            .map_err(|error| refused(Refusal { reason: error.reason(), detail: error.to_string() }))?;
        let lane = LaneId { interface: index, number: grant.lane };
        let (Reply::Path(link), _) = call(Request::Describe(lane))? else { return Err(fault()) };
        let (watch, owner) = (rings.watch.clone(), std::process::id());
        Ok((
            Self { lane, grant, link, watch, ended: None, requests, notices, look_at: Time(0), withheld: None, owner },
            rings,
        ))
    }

    /// Asks the agent. One that does not answer is hung up on, since its late answer would pass for the next.
    pub(crate) fn call(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> io::Result<(Reply, Vec<OwnedFd>)> {
        let answer = self.requests.send(request, fds).and_then(|()| self.requests.wait(DEADLINE));
        if answer.as_ref().is_err_and(|error| *error != sidelane_control::Error::Descriptors) {
            self.hang_up();
        }
        interpret(answer)
    }

    /// Makes a request that fails only with the agent, which then forgets everything.
    pub(crate) fn tell(&mut self, request: &Request) {
        let _ = self.call(request, &[]);
    }

    /// Has the agent hold a port for the lane. Gives its address, its latch, and for UDP its socket.
    pub(crate) fn reserve(
        &mut self,
        protocol: Protocol,
        local: SocketAddr,
    ) -> io::Result<(SocketAddr, u32, Option<OwnedFd>)> {
        self.check()?;
        match self.call(&Request::Reserve { lane: self.lane, protocol, local, raw: false }, &[])? {
            (Reply::Reserved { local, latch }, mut fds) => Ok((local, latch, fds.pop())),
            _ => Err(fault()),
        }
    }

    /// The way for a flow from a reserved port.
    pub(crate) fn path(&mut self, flow: Flow) -> io::Result<Path> {
        match self.call(&Request::Route(flow), &[])? {
            (Reply::Path(path), _) => Ok(path),
            _ => Err(fault()),
        }
    }

    /// Makes the agent take back the lane and all that is steered to it, but for a frame that may be borrowed.
    pub(crate) fn hang_up(&mut self) {
        self.ended.get_or_insert(Reason::AgentGone);
        self.look_at = Time(0);
        self.withheld.get_or_insert_with(|| Withheld::take(&self.watch));
        let _ = shutdown(&self.requests, Shutdown::Both);
        let _ = shutdown(&self.notices, Shutdown::Both);
    }

    /// Fails once the lane is of no more use.
    #[inline]
    pub(crate) fn check(&self) -> io::Result<()> {
        self.ended.map_or(Ok(()), |reason| Err(refused(reason)))
    }

    /// Whether a frame is pending, or comes within a fraction of a microsecond. Once the lease has ended, the
    /// frames in its rings may be another lane's.
    #[inline]
    pub(crate) fn has_frame(&self) -> bool {
        self.ended.is_none() && (0..LOOKS).any(|_| self.watch.pending())
    }

    /// Whether it is time to look for notices again.
    #[inline]
    pub(crate) fn take_turn(&mut self, now: Time) -> bool {
        let is_due = self.look_at <= now;
        if is_due {
            self.look_at = now + LOOK_EVERY;
        }
        is_due
    }

    /// The next notice that leaves the lane open. Any other, or the agent's death, sets [`Self::ended`].
    #[cold]
    pub(crate) fn notice(&mut self) -> Option<Notice> {
        let reason = match self.notices.receive() {
            Ok(Some((Notice::Detach { .. }, _))) => Reason::PathChanged,
            Ok(Some((Notice::Stopping, _))) | Err(_) => Reason::AgentGone,
            Ok(notice) => return notice.map(|(notice, _)| notice),
        };
        self.ended.get_or_insert(reason);
        None
    }

    /// Sleeps until a frame, a notice or a signal comes, one of `others` is readable, or `limit` has passed.
    pub(crate) fn sleep<'a>(
        &mut self,
        rx: &mut Receiver<OwnedFd>,
        others: impl Iterator<Item = BorrowedFd<'a>>,
        limit: Duration,
    ) {
        let limit = if rx.arm() { limit } else { Duration::ZERO };
        let own = self.watch.waker().into_iter().map(AsFd::as_fd).chain([self.notices.as_fd()]);
        let mut fds: Vec<_> = own.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        for fd in others {
            fds.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
        }
        // The caller looks again whatever ended the sleep.
        let _ = poll(&mut fds, Timespec::try_from(limit).ok().as_ref());
        if fds[1..].iter().any(|fd| !fd.revents().is_empty()) {
            self.look_at = Time(0);
        }
    }

    /// Whether this is a forked child, which has none of the lane's memory and must leave the agent alone.
    pub(crate) fn is_inherited(&self) -> bool {
        self.owner != std::process::id()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // The ports and filters are free once this is answered, for whoever asks next.
            self.tell(&Request::CloseLane(self.lane));
            self.hang_up();
            self.withheld.take().into_iter().for_each(Withheld::give_back);
        }
    }
}

fn interpret(answer: Result<(Reply, Vec<OwnedFd>), sidelane_control::Error>) -> io::Result<(Reply, Vec<OwnedFd>)> {
    match answer {
        Ok((Reply::Refused(refusal), _)) => Err(refused(refusal)),
        Ok((Reply::Denied(denial), _)) => {
            let kind = match denial {
                Denial::Privilege => io::ErrorKind::PermissionDenied,
                Denial::Taken => io::ErrorKind::AddrInUse,
                Denial::Address => io::ErrorKind::AddrNotAvailable,
            };
            Err(io::Error::new(kind, denial))
        }
        Ok(answer) => Ok(answer),
        Err(sidelane_control::Error::Descriptors) => Err(refused(Reason::NoDescriptors)),
        Err(sidelane_control::Error::Malformed) => Err(refused(Reason::AgentVersion)),
        Err(_) => Err(refused(Reason::AgentGone)),
    }
}

/// An error that holds an [`Error`] with this reason.
#[cold]
pub(crate) fn refused(refusal: impl Into<Refusal>) -> io::Error {
    Error::from(Cause::InKernel(refusal.into())).into()
}

/// The error for an answer that does not fit the request.
pub(crate) fn fault() -> io::Error {
    refused(Reason::Fault)
}

pub(crate) fn reason_of(error: &io::Error) -> Option<Reason> {
    error.get_ref()?.downcast_ref::<Error>()?.reason()
}
