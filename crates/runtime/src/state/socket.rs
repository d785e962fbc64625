//! One kernel socket, wherever its state is.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use rustix::io::{FdFlags, fcntl_getfd};
use sidelane_flow::{Protocol, Reason};
use sidelane_lane::ready;

use super::candidates::canonical;
use super::habits::Habits;
use super::place::{Place, Whereabouts};
use super::record::{Pending, Record, Wreck};
use super::registration::State;
use super::set::{Member, Set};
use crate::gate::Epoch;
use crate::loan::Lender;
use crate::os::bell::Signal;
use crate::os::lock::{Striped, Stripes};
use crate::os::sys;

/// Follows one epoll set.
pub type Epoll = Set<Socket>;

pub(crate) static LOCKS: Stripes = Stripes::new();

/// Follows one TCP or UDP socket.
pub struct Socket {
    pub(crate) place: Whereabouts,
    /// What `poll` reports while the socket is outside the kernel.
    pub(crate) readiness: AtomicU32,
    pub(crate) signal: Signal,
    /// Whether the record has registrations that [`Socket::publish`] must tell.
    pub(crate) registered: AtomicBool,
    /// Whether it is in the kernel for good.
    pub(crate) pinned: AtomicBool,
    /// Whether the kernel holds a datagram open, after `MSG_MORE`, for the sends that follow.
    pub(crate) corked: AtomicBool,
    /// The calls that began in a lane and wait.
    pub(crate) waiters: AtomicU32,
    /// Its flows that are queued for promotion, or being taken from the queue.
    queued: AtomicU32,
    /// The calls to `shutdown` that have yet to reach the kernel.
    pub(crate) shutdowns: AtomicU32,
    /// One of its descriptors, or -1 once all are closed.
    pub(crate) fd: Arc<AtomicI32>,
    /// How calls on it behave.
    pub habits: Habits,
    /// Whether it may have joined a group.
    pub(crate) joined: AtomicBool,
    /// Whether it is a member that was found to [stay open](Socket::stays_open). Being wrong costs it one needless pause.
    pub(crate) is_inherited: AtomicBool,
    protocol: Protocol,
    ipv6: bool,
    pub(crate) record: Striped<Record<Self>>,
}

impl Socket {
    /// Follows `fd`, which was made after `born` was read and has carried nothing.
    pub fn new(fd: RawFd, protocol: Protocol, ipv6: bool, born: Epoch) -> Arc<Self> {
        Arc::new(Self {
            place: Whereabouts::default(),
            readiness: AtomicU32::new(0),
            signal: Signal::new(),
            registered: AtomicBool::new(false),
            pinned: AtomicBool::new(false),
            corked: AtomicBool::new(false),
            waiters: AtomicU32::new(0),
            queued: AtomicU32::new(0),
            shutdowns: AtomicU32::new(0),
            fd: Arc::new(fd.into()),
            habits: Habits::default(),
            joined: AtomicBool::new(false),
            is_inherited: AtomicBool::new(false),
            protocol,
            ipv6,
            record: LOCKS.guard(Record::new(fd, protocol, born)),
        })
    }

    /// As [`Socket::new`], if the kernel says that `fd` is a TCP or UDP socket.
    pub fn identify(fd: RawFd, born: Epoch) -> Option<Arc<Self>> {
        let option = |name| sys::int_option(fd, libc::SOL_SOCKET, name).ok();
        let ipv6 = option(libc::SO_DOMAIN).filter(|domain| [libc::AF_INET, libc::AF_INET6].contains(domain))?;
        let protocol = match (option(libc::SO_TYPE)?, option(libc::SO_PROTOCOL)?) {
            (libc::SOCK_STREAM, libc::IPPROTO_TCP) => Protocol::Tcp,
            (libc::SOCK_DGRAM, libc::IPPROTO_UDP) => Protocol::Udp,
            _ => return None,
        };
        Some(Self::new(fd, protocol, ipv6 == libc::AF_INET6, born))
    }

    /// The transport protocol.
    #[inline]
    pub fn protocol(&self) -> Protocol {
        self.protocol
    }

    /// Whether its address family is IPv6.
    #[inline]
    pub fn is_ipv6(&self) -> bool {
        self.ipv6
    }

    /// Whether the kernel answers for it from now on, so that a wait need not tell the runtime.
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.pinned.load(SeqCst) && matches!(self.place.get(), Place::Kernel)
    }

    /// Notes another descriptor of the socket.
    pub fn duplicated(&self, fd: RawFd) {
        self.record.lock().fds.push(fd);
    }

    /// Whether a program that is executed inherits one of its descriptors.
    pub(crate) fn stays_open(&self) -> bool {
        let is_closed = |fd| fcntl_getfd(sys::borrow(fd)).is_ok_and(|flags| flags.contains(FdFlags::CLOEXEC));
        self.record.lock().fds.iter().any(|fd| !is_closed(*fd))
    }

    /// Notes that one of its descriptors now closes on exec.
    pub fn note_close_on_exec(&self) {
        self.is_inherited.store(false, Relaxed);
    }

    #[inline]
    pub(crate) fn fd(&self) -> RawFd {
        self.fd.load(SeqCst)
    }

    /// Notes why the socket is in the kernel.
    pub(crate) fn refuse(&self, reason: Reason) {
        let mut record = self.record.lock();
        record.refuse(reason);
        self.pinned.store(record.pinned, SeqCst);
    }

    /// Looks up whom a UDP socket is connected to. Connecting may also have changed its own address.
    pub(crate) fn note_peer(&self) {
        if self.protocol == Protocol::Udp {
            let peer = self.peer_address();
            let mut record = self.record.lock();
            (record.connected, record.candidates) = (peer.map(canonical), None);
        }
    }

    /// The peer that a UDP socket is connected to.
    pub fn connected_peer(&self) -> Option<SocketAddr> {
        self.record.lock().connected
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        rustix::net::getsockname(sys::borrow(self.fd())).ok()?.try_into().ok()
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        rustix::net::getpeername(sys::borrow(self.fd())).ok()??.try_into().ok()
    }

    /// Notes a change to its membership of a group, or of any.
    pub(crate) fn note_membership(&self, group: Option<IpAddr>) {
        self.joined.store(true, Relaxed);
        self.record.lock().note_group(group);
    }

    #[inline]
    pub(crate) fn has_joined(&self) -> bool {
        self.joined.load(Relaxed)
    }

    /// Whether it has joined a group, and its promotion is due.
    #[inline]
    pub(crate) fn is_joining(&self) -> bool {
        self.has_joined() && (self.is_queued() || self.record.lock().pending.is_callers)
    }

    /// Whether the background thread has yet to finish with one of its flows.
    #[inline]
    pub(crate) fn is_queued(&self) -> bool {
        self.queued.load(SeqCst) > 0
    }

    /// Notes a flow as queued. Returns false if it already is.
    pub(crate) fn enter_queue(&self, peer: Option<SocketAddr>) -> bool {
        self.note_queued(&mut self.record.lock().pending, peer)
    }

    /// As [`Socket::enter_queue`], under the record's lock.
    pub(crate) fn note_queued(&self, pending: &mut Pending, peer: Option<SocketAddr>) -> bool {
        let is_new = pending.queued.insert(peer);
        self.queued.fetch_add(is_new.into(), SeqCst);
        is_new
    }

    /// Makes an `attempt` for a flow that is still queued, unless one that came between has made that needless.
    pub(crate) fn leave_queue(&self, peer: Option<SocketAddr>, attempt: impl FnOnce()) {
        let mut record = self.record.lock();
        if !record.pending.queued.remove(&peer) {
            return;
        }
        let is_due = record.may_try() && peer.is_none_or(|peer| record.candidate(&peer).is_some_and(|it| it.is_due()));
        drop(record);
        if is_due {
            attempt();
        }
        self.queued.fetch_sub(1, SeqCst);
        self.signal.raise();
    }

    /// Has a call that waits in the runtime promote the flow, or else the next transfer.
    pub(crate) fn leave_promotion_to_caller(&self, peer: Option<SocketAddr>) {
        let mut record = self.record.lock();
        (record.pending.is_callers, record.is_owed_a_try, record.ripe) = (true, true, peer);
        drop(record);
        self.signal.raise();
    }

    pub(crate) fn with_wreck<R>(&self, act: impl FnOnce(&mut Wreck) -> R) -> R {
        let mut record = self.record.lock();
        let outcome = act(&mut record.wreck);
        if record.wreck.error.is_none() {
            self.readiness.fetch_and(!(libc::EPOLLERR as u32), SeqCst);
        }
        outcome
    }

    fn notify_registrations(&self, events: u32) {
        for entry in &self.record.lock().registrations {
            if let State::Item(key) = entry.state {
                entry.epoll.notify(key, events, None);
            }
        }
    }

    pub(crate) fn read_habits(&self) {
        self.habits.read(self.fd(), self.protocol);
    }

    /// Forgets what the parent's other threads were doing, in the child of a fork. What was in a lane is now lent by
    /// `parent`. Returns who has the socket, if it is lent.
    pub(crate) fn forked(&self, parent: Option<&Arc<Lender>>) -> Option<Arc<Lender>> {
        let mut record = self.record.lock();
        match self.place.get() {
            Place::Kernel => self.place.set(Place::Kernel),
            Place::Lane(lane, key) => {
                self.place.set(Place::Lent(lane, key));
                (record.lender, record.counts, record.candidates) = (parent.cloned(), None, None);
                record.listing.set_lane(None);
                record.note(Reason::Forked);
            }
            _ => {}
        }
        self.waiters.store(0, Relaxed);
        self.shutdowns.store(0, Relaxed);
        self.queued.store(0, Relaxed);
        (record.watched, record.pending) = Default::default();
        record.listing.publish();
        record.lender.clone()
    }

    /// Sets the readiness, and wakes the waiters if it has grown or something has `happened`.
    #[inline]
    pub(crate) fn publish(&self, readiness: u32, happened: u32) {
        let news = happened | (readiness & !self.readiness.load(Relaxed));
        self.readiness.store(readiness, Release);
        if news != 0 {
            // The raise is a full barrier: a registration made meanwhile has seen the readiness, or is seen here.
            self.signal.raise();
            if self.registered.load(SeqCst) {
                self.notify_registrations(news);
            }
        }
    }
}

impl Member for Socket {
    #[inline]
    fn readiness(&self) -> u32 {
        self.readiness.load(Acquire)
    }
}

// The lane's readiness goes to `poll` and `epoll` as it is.
const _: () = assert!(
    ready::IN == (libc::EPOLLIN | libc::EPOLLRDNORM) as u32
        && ready::OUT == (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32
        && ready::OUT_BAND == libc::EPOLLWRBAND as u32
        && ready::ALWAYS == (libc::EPOLLERR | libc::EPOLLHUP) as u32
        && ready::PEER_CLOSED == libc::EPOLLRDHUP as u32
);

impl sidelane_lane::Socket for Socket {
    #[inline(always)]
    fn publish(&self, readiness: u32, happened: u32) {
        self.publish(readiness, happened);
    }

    fn kernel_readiness(&self) -> u32 {
        sys::events(self.fd())
    }

    fn kernel_drops(&self) -> u32 {
        sidelane_linux::socket::drops(sys::borrow(self.fd()))
    }

    fn is_kernel_sending(&self) -> bool {
        sys::output_queue(self.fd()) > 0
    }
}
