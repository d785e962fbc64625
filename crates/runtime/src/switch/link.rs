//! The process's conversation with the agent.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use sidelane_control::{Channel, Error, Hello, Notice, Refusal, Reply, Request, VERSION};
use sidelane_flow::{Reason, Time};

use super::lanes::Granted;
use super::launch;
use super::probes::Probes;
use crate::background;
use crate::lane::{self, LaneSet};
use crate::os::clock::now;
use crate::os::lock::{Guard, Mutex};
use crate::os::private::PrivateFd;
use crate::os::sys;
use crate::process::{self, Epoch};
use crate::socket::Socket;

/// An agent that is silent for this long counts as dead, and its flows are reset.
const DEADLINE: Duration = Duration::from_secs(5);
/// The answer to a greeting waits for the named interfaces to be attached.
const GREETING_DEADLINE: Duration = Duration::from_secs(30);
/// How often a process that has lost its agent looks for another.
const RECONNECT_EVERY: Duration = Duration::from_secs(1);

pub(crate) static LINK: LinkLock = LinkLock(Mutex::new(Link {
    requests: None,
    notices: None,
    retry_at: Time(0),
    watches: Vec::new(),
    tickets: 0,
    displaced: Vec::new(),
    probes: Probes::NONE,
    granted: Vec::new(),
    orphans: LaneSet::EMPTY,
    put_off: LaneSet::EMPTY,
    vacated: Vec::new(),
    bequest: None,
}));

/// The lock of the link. Its holder may be waiting for the agent, for seconds.
pub(crate) struct LinkLock(pub(crate) Mutex<Link>);

impl LinkLock {
    /// The background thread lets the program's threads go first, and tends the lanes while it waits.
    pub(crate) fn lock(&self) -> Guard<'_, Link> {
        if !background::is_this_thread() {
            return self.0.lock();
        }
        let mut gives_way = self.0.raw.is_wanted();
        loop {
            if !std::mem::take(&mut gives_way)
                && let Some(link) = self.0.try_lock()
            {
                return link;
            }
            background::pause();
        }
    }

    pub(crate) fn try_lock(&self) -> Option<Guard<'_, Link>> {
        self.0.try_lock()
    }
}

pub(crate) struct Link {
    requests: Option<Channel<PrivateFd>>,
    /// Present once the agent has been greeted.
    notices: Option<Channel<PrivateFd>>,
    retry_at: Time,
    watches: Vec<Watch>,
    tickets: u64,
    /// The connections that a fork took out of their lanes under `latency`, with the seats of those lanes.
    pub(super) displaced: Vec<(Weak<Socket>, u32)>,
    pub(crate) probes: Probes,
    /// The lanes that the agent knows. Asking the engines would take their locks from their readers.
    pub(super) granted: Vec<Granted>,
    /// The open lanes whose agent has gone.
    pub(super) orphans: LaneSet,
    /// The lanes that may have errands, and whose locks were not to be had.
    pub(crate) put_off: LaneSet,
    /// Their rings, until no waiter has them. The last close of each socket takes milliseconds, which a waiter must
    /// not spend.
    pub(super) vacated: Vec<Arc<lane::Watch>>,
    /// The channel for the child of the fork that is under way.
    bequest: Option<PrivateFd>,
}

/// A socket that another process may hold.
struct Watch {
    ticket: u64,
    socket: Weak<Socket>,
    since: Epoch,
}

/// Our descriptors count against the program's limit. Under a very low one, they could take those that it needs.
pub(crate) fn has_files_to_spare() -> bool {
    const LEAST_FILES: u64 = 64;
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.is_none_or(|limit| limit >= LEAST_FILES)
}

/// The background thread goes on tending the lanes meanwhile.
fn await_reply(requests: &mut Channel<PrivateFd>, patience: Duration) -> Result<(Reply, Vec<OwnedFd>), Error> {
    if !background::is_this_thread() {
        return requests.wait(patience);
    }
    let give_up = now() + patience;
    loop {
        // Read first: a process that was stopped past the deadline must look once more.
        let is_last = now() >= give_up;
        match requests.wait(background::tend_meanwhile()) {
            Err(Error::TimedOut) if !is_last => {}
            outcome => return outcome,
        }
    }
}

impl Link {
    /// Greets the agent on `stream`. Returns why nothing can be accelerated just now, if so.
    pub(crate) fn open(&mut self, stream: OwnedFd) -> Result<Option<Refusal>, Refusal> {
        if !has_files_to_spare() {
            return Err(Reason::NoDescriptors.into());
        }
        self.requests = Some(Channel::new(PrivateFd::new(stream)));
        self.greet()
    }

    fn greet(&mut self) -> Result<Option<Refusal>, Refusal> {
        let mut requests = self.requests.take().ok_or(Reason::AgentGone)?;
        let settings = process::settings();
        let (interfaces, excluded) = (settings.interfaces.clone(), settings.excluded_interfaces.clone());
        // An agent that refuses may hang up before it has read, and its refusal is still there to be read.
        let _ = requests.send(&Hello { version: VERSION, interfaces, excluded, mode: settings.mode }, &[]);
        match await_reply(&mut requests, GREETING_DEADLINE) {
            Ok((Reply::Welcome { obstacle }, mut fds)) => {
                self.notices = Some(Channel::new(PrivateFd::new(fds.pop().ok_or(Reason::AgentVersion)?)));
                self.requests = Some(requests);
                Ok(obstacle)
            }
            Ok((Reply::Refused(refusal), _)) => Err(refusal),
            Ok(_) | Err(Error::Malformed) => Err(Reason::AgentVersion.into()),
            Err(Error::Descriptors) => Err(Reason::NoDescriptors.into()),
            Err(_) => Err(Reason::AgentGone.into()),
        }
    }

    /// Makes sure of an agent: the one that admitted this process or its parent, or else whichever runs now.
    pub(super) fn connect(&mut self) -> Result<(), Refusal> {
        if self.notices.is_some() || self.greet().is_ok() {
            return Ok(());
        }
        // The greeting may wait for an interface, which cannot be attached while this process has its old rings.
        if now() < self.retry_at || self.has_old_rings() {
            return Err(Reason::AgentGone.into());
        }
        self.retry_at = now() + RECONNECT_EVERY;
        launch::connect().and_then(|stream| self.open(stream)).map(drop).map_err(|_| Reason::AgentGone.into())
    }

    pub(super) fn is_up(&self) -> bool {
        self.notices.is_some()
    }

    /// Asks the agent. If it does not answer, the link is lost and with it every connection in a lane.
    pub(super) fn call(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<(Reply, Vec<OwnedFd>), Refusal> {
        let requests = self.requests.as_mut().ok_or(Reason::AgentGone)?;
        match requests.send(request, fds).and_then(|()| await_reply(requests, DEADLINE)) {
            Ok((Reply::Refused(refusal), _)) => Err(refusal),
            Ok(answer) => Ok(answer),
            Err(Error::Descriptors) => Err(Reason::NoDescriptors.into()),
            // The application has closed the descriptor behind our back, or its user has too many in flight.
            Err(Error::Io(rustix::io::Errno::BADF)) if !fds.is_empty() => Err(Reason::UnseenUse.into()),
            Err(Error::Io(rustix::io::Errno::TOOMANYREFS)) => Err(Reason::NoDescriptors.into()),
            Err(_) => {
                self.hang_up();
                Err(Reason::AgentGone.into())
            }
        }
    }

    pub(super) fn hang_up(&mut self) {
        (self.requests, self.notices, self.retry_at) = (None, None, now() + RECONNECT_EVERY);
        for socket in self.watches.drain(..).filter_map(|watch| watch.socket.upgrade()) {
            socket.record.lock().watched = false;
        }
        self.orphan_lanes();
    }

    pub(super) fn next_notice(&mut self) -> Option<Notice> {
        match self.notices.as_mut()?.receive() {
            Ok(notice) => Some(notice?.0),
            Err(_) => {
                self.hang_up();
                None
            }
        }
    }

    /// The descriptor that is readable when there are notices.
    pub(crate) fn notice_fd(&self) -> Option<RawFd> {
        self.notices.as_ref().map(|notices| std::os::fd::AsRawFd::as_raw_fd(&notices.as_fd()))
    }

    /// Asks to be told when no other process holds `socket`.
    pub(super) fn watch(&mut self, socket: &Arc<Socket>) -> Result<(), Refusal> {
        if !socket.record.lock().watched {
            self.tickets += 1;
            let (ticket, since) = (self.tickets, Epoch::current());
            match self.call(&Request::Watch { ticket }, &[sys::borrow(socket.fd())]) {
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

    pub(super) fn end_watch(&mut self, ticket: u64) {
        let Ok(at) = self.watches.binary_search_by_key(&ticket, |watch| watch.ticket) else { return };
        let watch = self.watches.remove(at);
        if let Some(socket) = watch.socket.upgrade() {
            let mut record = socket.record.lock();
            // The other process may have moved bytes.
            (record.alone_in, record.watched, record.counts) = (watch.since, false, None);
        }
    }

    pub(super) fn has_watches(&mut self) -> bool {
        self.watches.retain(|watch| watch.socket.strong_count() > 0);
        !(self.watches.is_empty() && self.displaced.is_empty())
    }

    /// Makes the channel by which the child of a fork is admitted. Without one it must be admitted in its own right.
    pub(crate) fn bequeath(&mut self) {
        if self.notices.is_none() && self.greet().is_err() {
            return;
        }
        let pair = socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        if let (Ok((agents, childs)), Some(requests)) = (pair, &mut self.requests)
            && requests.send(&Request::Fork, &[agents.as_fd()]).is_ok()
        {
            self.bequest = Some(PrivateFd::new(childs));
        }
    }

    pub(crate) fn drop_bequest(&mut self) {
        self.bequest = None;
    }

    /// Takes up the bequest in the child. Returns its descriptor.
    pub(crate) fn inherit(&mut self) -> Option<RawFd> {
        let fd = self.bequest.as_ref().map(PrivateFd::number);
        (self.requests, self.notices) = (self.bequest.take().map(Channel::new), None);
        self.watches.clear();
        self.displaced.clear();
        self.vacated.clear();
        self.granted.clear();
        (self.probes, self.orphans, self.put_off) = (Probes::NONE, LaneSet::EMPTY, LaneSet::EMPTY);
        fd
    }
}
