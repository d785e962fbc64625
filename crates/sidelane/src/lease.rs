//! One lane on one interface, held by one thread, and the conversation with the agent that granted it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::netdevice;
use sidelane_control::{
    Client, Denial, Failure, Hello, LaneId, Notice, Owner, Refusal, Reply, Request, VERSION, launch,
};
use sidelane_flow::{Flow, Path, Protocol, Reason, Settings, Time};
use sidelane_ring::{Grant, Receiver, Rings, Sleep, Watch, Withheld};

use crate::error::{Cause, Error};
use crate::{affinity, agent, process};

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
    agent: Client<Holder>,
    look_at: Time,
    process: u32,
}

/// Keeps a frame that may be borrowed from going back to the agent at a hang-up.
#[derive(Default)]
pub(crate) struct Holder {
    rings: Option<Watch<OwnedFd>>,
    withheld: Option<Withheld<OwnedFd>>,
}

impl Owner for Holder {
    type Fd = OwnedFd;

    fn keep(fd: OwnedFd) -> OwnedFd {
        fd
    }

    fn before_hang_up(&mut self) {
        self.withheld = self.rings.as_ref().map(Withheld::take);
    }
}

impl Lease {
    pub(crate) fn open(interface: &str) -> io::Result<(Self, Rings<OwnedFd>)> {
        let Settings { excluded_interfaces: excluded, mode, .. } = process::settings_over(process::defaults())?;
        let hello = Hello { version: VERSION, interfaces: vec![interface.into()], excluded, mode };
        let greet = || Client::greet(affinity::unpinned(agent::connect)?, &hello, Holder::default());
        let (mut agent, obstacle) = launch::persist(greet).map_err(refused)?;
        obstacle.map_or(Ok(()), |refusal| Err(refused(refusal)))?;
        let index = netdevice::name_to_index(agent.notices(), interface)?;
        let (lane, grant, rings) = agent.open_lane(index).map_err(failed)?;
        let (Reply::Path(link), _) = agent.call(&Request::Describe(lane), &[]).map_err(failed)? else {
            return Err(fault());
        };
        agent.owner.rings = Some(rings.watch.clone());
        let (watch, process) = (rings.watch.clone(), std::process::id());
        Ok((Self { lane, grant, link, watch, ended: None, agent, look_at: Time(0), process }, rings))
    }

    /// Asks the agent. The lease ends if that is lost.
    pub(crate) fn ask<R>(&mut self, ask: impl FnOnce(&mut Client<Holder>) -> R) -> R {
        let answer = ask(&mut self.agent);
        if self.agent.is_lost() {
            self.ended.get_or_insert(Reason::AgentGone);
            self.look_at = Time(0);
        }
        answer
    }

    pub(crate) fn call(&mut self, request: &Request) -> io::Result<(Reply, Vec<OwnedFd>)> {
        self.ask(|agent| agent.call(request, &[])).map_err(failed)
    }

    /// Makes a request that fails only with the agent, which then forgets everything.
    pub(crate) fn tell(&mut self, request: &Request) {
        let _ = self.call(request);
    }

    /// Has the agent hold a port for the lane. Gives its address, its latch, and for UDP its socket.
    pub(crate) fn reserve(
        &mut self,
        protocol: Protocol,
        local: SocketAddr,
    ) -> io::Result<(SocketAddr, u32, Option<OwnedFd>)> {
        self.check()?;
        match self.call(&Request::Reserve { lane: self.lane, protocol, local, raw: false })? {
            (Reply::Reserved { local, latch }, mut fds) => Ok((local, latch, fds.pop())),
            _ => Err(fault()),
        }
    }

    /// The way for a flow from a reserved port.
    /// That to a group holds only at the count of changes that comes with it.
    pub(crate) fn path(&mut self, flow: Flow) -> io::Result<(Path, Option<u32>)> {
        match self.call(&Request::Route(flow))? {
            (Reply::Path(path), _) => Ok((path, None)),
            (Reply::GroupPath(path, guard), _) => Ok((path, Some(guard))),
            _ => Err(fault()),
        }
    }

    /// Makes the agent take back the lane and all that is steered to it, but for a frame that may be borrowed.
    pub(crate) fn hang_up(&mut self) {
        self.ask(Client::hang_up);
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
        let reason = match self.ask(Client::notice)? {
            Notice::Detach { .. } => Reason::PathChanged,
            Notice::Stopping => Reason::AgentGone,
            notice => return Some(notice),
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
        let limit = if rx.arm(Sleep::InPoll) { limit } else { Duration::ZERO };
        let wakers = self.watch.wakers(Sleep::InPoll).count();
        let own = self.watch.wakers(Sleep::InPoll).map(AsFd::as_fd).chain([self.agent.notices()]);
        let mut fds: Vec<_> = own.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        for fd in others {
            fds.push(PollFd::from_borrowed_fd(fd, PollFlags::IN));
        }
        // The caller looks again whatever ended the sleep.
        let _ = poll(&mut fds, Timespec::try_from(limit).ok().as_ref());
        if fds[wakers..].iter().any(|fd| !fd.revents().is_empty()) {
            self.look_at = Time(0);
        }
    }

    /// Whether this is a forked child, which has none of the lane's memory and must leave the agent alone.
    pub(crate) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // The ports and filters are free once this is answered, for whoever asks next.
            self.tell(&Request::CloseLane(self.lane));
            self.hang_up();
            self.agent.owner.withheld.take().into_iter().for_each(Withheld::give_back);
        }
    }
}

pub(crate) fn failed(failure: Failure) -> io::Error {
    let Failure::Denied(denial) = failure else { return refused(failure) };
    let kind = match denial {
        Denial::Privilege => io::ErrorKind::PermissionDenied,
        Denial::Taken => io::ErrorKind::AddrInUse,
        Denial::Address => io::ErrorKind::AddrNotAvailable,
    };
    io::Error::new(kind, denial)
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
