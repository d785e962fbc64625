//! One kernel socket, wherever its state is.

mod busy_wait;
mod candidates;
mod datagram;
mod file;
mod groups;
mod held;
mod many;
mod options;
mod place;
mod promotion;
mod record;
mod registrations;
mod stream;
mod transfer;
mod visit;

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use sidelane_flow::Mode;
use sidelane_flow::{Protocol, Reason};
pub use sidelane_lane::Direction;
pub(crate) use sidelane_lane::ready;

pub(crate) use candidates::{Party, Ways};
pub use held::Hint;
pub use many::{MOST_MESSAGES, receive_many, send_many};
pub use options::{PacketInfo, QueueLength};
pub(crate) use place::Place;
pub(crate) use record::{Counts, Record, Wreck};
pub use visit::Visit;

use self::held::Held;
use self::transfer::Begun;
use crate::lane::{Driver, Kind, LaneSet, SlotKey};
use crate::os::bell::Signal;
use crate::os::lock::{Striped, Stripes};
use crate::os::private::PrivateFd;
use crate::os::sys;
use crate::process::Epoch;
use crate::{Stop, switch};

pub(crate) static LOCKS: Stripes = Stripes::new();

/// The kernel's own flag for a datagram that another follows at once. The batch leaves with the first send that
/// lacks it or that the kernel makes.
const MSG_BATCH: i32 = 0x40000;
/// Marks a receive that follows another in one call. Its failure goes unreported, so it must leave the socket's error
/// for the next call. The kernel has no flag with this bit, and ignores it.
const MSG_FOLLOWING: i32 = 0x1000_0000;

/// The outcome of a receive.
#[derive(Clone, Copy, Debug, Default)]
pub struct Received {
    /// What the system call would return.
    pub len: usize,
    /// Whether a datagram was longer than the buffers.
    pub truncated: bool,
    /// A datagram's sender, in the socket's address family.
    pub from: Option<SocketAddr>,
    /// Where a datagram arrived. It is sure to be known only if the socket asks for [`PacketInfo`].
    pub arrival: Option<Arrival>,
    /// When the datagram or the last byte arrived, if the socket asks for [timestamps](Socket::timestamps).
    pub time: Option<crate::Stamp>,
}

/// The contents of `IP_PKTINFO`.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The index of the interface.
    pub interface: u32,
    /// The destination in the packet.
    pub to: IpAddr,
    /// The address that a reply would come from.
    pub local: IpAddr,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Destination {
    /// The peer, if not the connected one.
    pub to: Option<SocketAddr>,
    /// The source address, if the call names one.
    pub source: Option<IpAddr>,
    /// The index of the interface, or zero for any.
    pub interface: u32,
}

/// Who carries a socket's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// A lane, in this mode.
    Accelerated(Mode),
    /// The kernel, for this reason.
    InKernel(Reason),
}

/// Follows one TCP or UDP socket.
pub struct Socket {
    pub(crate) place: place::Whereabouts,
    /// What `poll` reports while the socket is outside the kernel.
    readiness: AtomicU32,
    pub(crate) signal: Signal,
    /// Whether the record has registrations that [`Socket::publish`] must tell.
    registered: AtomicBool,
    /// Whether it is in the kernel for good.
    pinned: AtomicBool,
    /// Whether the kernel holds a datagram open, after `MSG_MORE`, for the sends that follow.
    pub(crate) corked: AtomicBool,
    /// The calls that began in a lane and wait.
    waiters: AtomicU32,
    /// Its flows that are queued for promotion, or being taken from the queue.
    queued: AtomicU32,
    /// The calls to `shutdown` that have yet to reach the kernel.
    shutdowns: AtomicU32,
    /// One of its descriptors, or -1 once all are closed.
    fd: Arc<AtomicI32>,
    habits: options::Habits,
    groups: groups::Groups,
    protocol: Protocol,
    ipv6: bool,
    pub(crate) record: Striped<Record>,
}

/// A socket held still.
enum Entry {
    Lane(Driver, SlotKey),
    Kernel(Visit),
    Wrecked,
}

impl Socket {
    /// Follows `fd`, which was made after `born` was read and has carried nothing.
    pub fn new(fd: RawFd, protocol: Protocol, ipv6: bool, born: Epoch) -> Arc<Self> {
        Arc::new(Self {
            place: place::Whereabouts::default(),
            readiness: AtomicU32::new(0),
            signal: Signal::new(),
            registered: AtomicBool::new(false),
            pinned: AtomicBool::new(false),
            corked: AtomicBool::new(false),
            waiters: AtomicU32::new(0),
            queued: AtomicU32::new(0),
            shutdowns: AtomicU32::new(0),
            fd: Arc::new(fd.into()),
            habits: options::Habits::default(),
            groups: groups::Groups::default(),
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

    /// Follows a descriptor of unknown history, if it is a TCP or UDP socket. Other processes may hold it too.
    pub fn adopt(fd: RawFd) -> Option<Arc<Self>> {
        let socket = Self::identify(fd, Epoch::UNKNOWN)?;
        socket.record.lock().counts = None;
        socket.note_peer();
        socket.adopt_groups();
        if sys::int_option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) == Ok(1) {
            socket.hand_back(Reason::Listening);
        }
        Some(socket)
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

    /// Who carries its traffic now. A promotion that is due is made first.
    pub fn status(self: &Arc<Self>) -> Status {
        self.finish_promotions();
        match self.enter() {
            Entry::Lane(engine, _) if !engine.orphaned => Status::Accelerated(engine.mode),
            _ => Status::InKernel(self.record.lock().listing.reason()),
        }
    }

    /// Receives as `recvmsg` does with these `MSG_*` flags.
    #[inline]
    pub fn receive(self: &Arc<Self>, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Stop> {
        if let [buffer] = parts
            && let Some(held) = self.hold()
        {
            return held.receive(buffer, flags, |_, received| *received);
        }
        self.receive_anyhow(parts, flags, None)
    }

    #[inline(never)]
    fn receive_anyhow(
        self: &Arc<Self>,
        parts: &mut [IoSliceMut<'_>],
        flags: i32,
        begun: Option<Begun>,
    ) -> Result<Received, Stop> {
        use libc::{MSG_CMSG_CLOEXEC, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
        let known = MSG_PEEK | MSG_WAITALL | MSG_DONTWAIT | MSG_TRUNC | MSG_NOSIGNAL | MSG_CMSG_CLOEXEC | MSG_FOLLOWING;
        let mut receive = |begun| match self.protocol {
            Protocol::Tcp => self.read_stream(parts, flags, begun),
            Protocol::Udp => self.receive_datagram(parts, flags, begun),
        };
        match self.protocol {
            // A UDP socket's error queue never leaves the kernel.
            Protocol::Udp if flags & libc::MSG_ERRQUEUE != 0 => Err(Stop::Kernel(Visit::aside(self))),
            _ if flags & !known != 0 => Err(Stop::Kernel(self.detour())),
            _ if begun.is_none() && self.is_queued() => self.receive_when_promoted(flags, receive),
            _ => receive(begun),
        }
    }

    /// Sends as `sendmsg` does with these `MSG_*` flags. An established connection ignores `destination`.
    #[inline]
    pub fn send(self: &Arc<Self>, parts: &[IoSlice<'_>], destination: &Destination, flags: i32) -> Result<usize, Stop> {
        if let ([bytes], Destination { to, source: None, interface: 0 }) = (parts, destination)
            && let Some(held) = self.hold()
        {
            return held.send(bytes, *to, flags);
        }
        self.send_anyhow(parts, destination, flags)
    }

    #[inline(never)]
    fn send_anyhow(
        self: &Arc<Self>,
        parts: &[IoSlice<'_>],
        destination: &Destination,
        flags: i32,
    ) -> Result<usize, Stop> {
        let known = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_EOR | libc::MSG_CONFIRM;
        match self.protocol {
            Protocol::Tcp if flags & !(known | libc::MSG_MORE) == 0 => self.write_stream(parts, flags, false),
            Protocol::Udp if flags & !(known | MSG_BATCH) == 0 => {
                self.send_datagram(parts, destination, flags & MSG_BATCH != 0)
            }
            _ => Err(Stop::Kernel(self.unusual_send(flags))),
        }
    }

    /// Brings what a send touches into this core's caches, and sends nothing. Returns whether the socket is in a lane.
    pub fn warm(self: &Arc<Self>) -> bool {
        let Entry::Lane(mut driver, key) = self.enter() else { return false };
        let engine = &mut *driver;
        if let Kind::Tcp(tcp) = &mut engine.slots[key].kind
            && tcp.connection.unsent() == 0
        {
            engine.send(key, &[], false);
        }
        let now = engine.after_send(key);
        driver.lane().note_driven(now);
        true
    }

    /// Prepares for a send that only the kernel can make.
    #[cold]
    pub fn unusual_send(self: &Arc<Self>, flags: i32) -> Visit {
        match self.protocol {
            Protocol::Tcp if flags & libc::MSG_OOB != 0 => self.hand_back(Reason::UrgentData),
            Protocol::Udp if flags & libc::MSG_MORE != 0 => self.corked.store(true, SeqCst),
            Protocol::Udp => return self.send_aside(),
            Protocol::Tcp => {}
        }
        self.detour()
    }

    /// Puts the socket in the kernel, and keeps it there if `reason` is lasting.
    pub fn hand_back(&self, reason: Reason) {
        if reason.is_lasting() {
            self.refuse(reason);
        }
        if matches!(self.place.get(), Place::Lane(..) | Place::Switching) {
            switch::hand_back(self, reason);
        }
    }

    /// Hands the socket back and makes `call`, a `shutdown`, as one step for the calls that are blocked on it.
    pub fn shut_down<R>(&self, call: impl FnOnce() -> R) -> R {
        self.shutdowns.fetch_add(1, SeqCst);
        self.hand_back(Reason::Closing);
        let result = call();
        self.shutdowns.fetch_sub(1, SeqCst);
        self.signal.raise();
        result
    }

    /// Puts the socket in the kernel for one call, which may move bytes that are not counted.
    pub fn detour(self: &Arc<Self>) -> Visit {
        loop {
            self.hand_back(Reason::UnusualCall);
            match self.enter() {
                Entry::Lane(..) => {}
                Entry::Wrecked => return Visit::aside(self),
                Entry::Kernel(visit) => {
                    self.record.lock().counts = None;
                    return visit;
                }
            }
        }
    }

    /// Keeps the socket in the kernel, if that is where it is.
    pub fn visit(self: &Arc<Self>) -> Option<Visit> {
        self.visit_or_lanes().ok()
    }

    /// Prepares for `connect`, after which the caller says [`Visit::connected`].
    pub fn connecting(self: &Arc<Self>) -> Visit {
        self.visit().unwrap_or_else(|| self.detour())
    }

    /// Makes a system call that does not wait and that a frozen socket answers rightly, but one in mid-switch not.
    pub fn steadily<R>(self: &Arc<Self>, call: impl FnOnce() -> R) -> R {
        let _held = self.enter();
        call()
    }

    /// Notes another descriptor of the socket.
    pub fn duplicated(&self, fd: RawFd) {
        self.record.lock().fds.push(fd);
    }

    /// Notes that `fd` is about to be closed.
    pub fn closing(&self, fd: RawFd) {
        let mut record = self.record.lock();
        record.fds.retain(|other| *other != fd);
        let heir = record.fds.first().copied().inspect(|heir| record.listing.set_fd(*heir));
        // Under the lock, or the heir could be closed before it has inherited.
        let was_ours = heir.is_some_and(|heir| self.fd.compare_exchange(fd, heir, SeqCst, SeqCst).is_ok());
        drop(record);
        if heir.is_none() {
            self.close(fd);
        } else if was_ours && self.protocol == Protocol::Udp {
            self.hand_back(Reason::InUse);
        } else if matches!(self.place.get(), Place::Switching) {
            self.place.await_end();
        }
    }

    fn close(&self, fd: RawFd) {
        self.refuse(Reason::Closing);
        self.forget_registrations();
        // A receive that spins with the lane locked counts as a waiter only once it has had to let go.
        if let Place::Lane(lane, _) = self.place.get() {
            drop(lane.lock());
        }
        // Before the hand-back, which sends the blocked calls to the kernel with whatever number they find.
        self.keep_open_for_waiters(fd);
        self.hand_back(Reason::Closing);
        self.keep_open_for_waiters(fd);
        let mut record = self.record.lock();
        record.listing.retire();
        if record.orphan.is_none() {
            self.fd.store(-1, SeqCst);
        }
        drop(record);
        self.signal.raise();
    }

    /// A blocked call keeps its socket open in the kernel, so it needs a descriptor here.
    fn keep_open_for_waiters(&self, fd: RawFd) {
        let mut record = self.record.lock();
        if record.orphan.is_none()
            && self.waiters.load(SeqCst) > 0
            && let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(sys::borrow(fd), 3)
        {
            record.orphan = Some(PrivateFd::kept_in(self.fd.clone(), copy));
        }
    }

    /// Forgets what the parent's other threads were doing, in the child of a fork.
    pub fn forked(&self) {
        if matches!(self.place.get(), Place::Kernel) {
            self.place.set(Place::Kernel);
        }
        self.waiters.store(0, Relaxed);
        self.shutdowns.store(0, Relaxed);
        let mut record = self.record.lock();
        self.queued.store(0, Relaxed);
        (record.watched, record.pending) = Default::default();
        record.listing.publish();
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

    #[inline(always)]
    fn hold(self: &Arc<Self>) -> Option<Held> {
        Held::at(self.place.get(), |socket| Arc::ptr_eq(socket, self))
    }

    #[inline(always)]
    fn enter(self: &Arc<Self>) -> Entry {
        self.hold().map_or_else(|| self.enter_anywhere(), Held::into_entry)
    }

    #[inline(never)]
    fn enter_anywhere(self: &Arc<Self>) -> Entry {
        loop {
            match self.place.get() {
                Place::Lane(lane, key) => {
                    let Some(engine) = lane.lock() else { continue };
                    let Some(slot) = engine.slots.get(key).filter(|slot| Arc::ptr_eq(&slot.socket, self)) else {
                        continue;
                    };
                    let Some(reason) = slot.must_leave() else { return Entry::Lane(engine, key) };
                    drop(engine);
                    self.hand_back(reason);
                }
                Place::Kernel if self.place.arrive() => return Entry::Kernel(Visit::counted(self)),
                Place::Kernel => {}
                Place::Switching => self.place.await_end(),
                Place::Wrecked => return Entry::Wrecked,
            }
        }
    }

    /// Keeps the socket in the kernel, or gives the lanes that a waiter must drive.
    pub(crate) fn visit_or_lanes(self: &Arc<Self>) -> Result<Visit, LaneSet> {
        loop {
            match self.place.get() {
                Place::Lane(lane, _) => return Err(LaneSet::of(lane)),
                Place::Kernel if self.place.arrive() => return Ok(Visit::counted(self)),
                Place::Kernel => {}
                Place::Switching => self.place.await_end(),
                Place::Wrecked => return Err(LaneSet::EMPTY),
            }
        }
    }

    #[inline]
    pub(crate) fn readiness(&self) -> u32 {
        self.readiness.load(Acquire)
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
