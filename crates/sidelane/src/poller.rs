//! Waiting for many sockets at once.

use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use rustix::event::epoll;
use sidelane_runtime::{self as runtime, Epoll, Limit, Operation, Pollable, Stop, thread};

use crate::net::{TcpListener, TcpStream, UdpSocket};
use crate::process::{self, Membership};

/// Waits for sockets in lanes, sockets in the kernel and other descriptors together.
///
/// It is level-triggered: a source is reported for as long as it is ready. A wait costs by the sources that are ready,
/// not by those that were added. Dropping a source removes it. One that has a clone must be removed first, or it
/// stays in the set, and in the kernel.
///
/// ```no_run
/// use sidelane::net::UdpSocket;
/// use sidelane::{Events, Interest, Poller};
///
/// let feeds = [UdpSocket::bind("0.0.0.0:9001")?, UdpSocket::bind("0.0.0.0:9002")?];
/// let (poller, mut events) = (Poller::new()?, Events::with_capacity(16));
/// for (key, feed) in feeds.iter().enumerate() {
///     poller.add(feed, key, Interest::Read)?;
/// }
/// loop {
///     poller.wait(&mut events, None)?;
///     for event in events.iter() {
///         let len = feeds[event.key()].recv(&mut [0; 1500])?;
///         println!("{len} bytes on feed {}", event.key());
///     }
/// }
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Poller {
    epoll: Arc<Epoll>,
    fd: OwnedFd,
    _membership: Membership,
}

impl UnwindSafe for Poller {}
impl RefUnwindSafe for Poller {}

/// What a source is waited on for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Something to read or to accept.
    Read,
    /// Room to write.
    Write,
    /// Either.
    ReadOrWrite,
}

impl Interest {
    fn event(self, key: usize) -> runtime::Event {
        let events = match self {
            Self::Read => libc::EPOLLIN,
            Self::Write => libc::EPOLLOUT,
            Self::ReadOrWrite => libc::EPOLLIN | libc::EPOLLOUT,
        };
        runtime::Event { events: events as u32, data: key as u64 }
    }
}

impl Poller {
    /// A poller with no sources.
    pub fn new() -> io::Result<Self> {
        process::ensure_started()?;
        let fd = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let epoll = Epoll::new(fd.as_raw_fd());
        Ok(Self { _membership: Membership::new(Pollable::Epoll(epoll.clone())), epoll, fd })
    }

    /// Adds `source`, whose events will carry `key`. It fails if the source is here already.
    pub fn add(&self, source: &impl Source, key: usize, interest: Interest) -> io::Result<()> {
        source.control(self, sealed::Change(Operation::Add(interest.event(key))))
    }

    /// Changes the key and the interest of a source that was added.
    pub fn modify(&self, source: &impl Source, key: usize, interest: Interest) -> io::Result<()> {
        source.control(self, sealed::Change(Operation::Modify(interest.event(key))))
    }

    /// Removes a source that was added.
    pub fn remove(&self, source: &impl Source) -> io::Result<()> {
        source.control(self, sealed::Change(Operation::Delete))
    }

    /// Waits until a source is ready or `timeout` has passed, and puts those that are ready in `events`.
    ///
    /// Other threads may add, modify and remove sources meanwhile. A signal does not end the wait.
    #[inline]
    pub fn wait(&self, events: &mut Events, timeout: Option<Duration>) -> io::Result<()> {
        events.len = 0;
        match runtime::epoll::wait(&self.epoll, self.fd.as_raw_fd(), &mut events.room, Limit::after(timeout)) {
            Ok(len) => events.len = len,
            Err(Stop::Errno(errno)) => return Err(errno.into()),
            Err(Stop::Interrupted(_) | Stop::Kernel(_)) => return Err(io::ErrorKind::Interrupted.into()),
        }
        Ok(())
    }

    /// Goes through the C library, so that a preloaded shim learns that one of its sockets is in a set of ours.
    fn control_other(&self, fd: RawFd, operation: Operation) -> io::Result<()> {
        let (code, runtime::Event { events, data }) = match operation {
            Operation::Add(event) => (libc::EPOLL_CTL_ADD, event),
            Operation::Modify(event) => (libc::EPOLL_CTL_MOD, event),
            Operation::Delete => (libc::EPOLL_CTL_DEL, runtime::Event::default()),
        };
        thread::current().touch_kernel();
        // SAFETY: the event outlives the call.
        match unsafe { libc::epoll_ctl(self.fd.as_raw_fd(), code, fd, &mut libc::epoll_event { events, u64: data }) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        runtime::epoll::closing(&self.epoll, self.fd.as_raw_fd());
    }
}

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").field("fd", &self.fd.as_raw_fd()).finish()
    }
}

/// What a [`Poller`] can wait for: this crate's sockets, and any other descriptor as `&other.as_fd()`.
pub trait Source: sealed::Control {}

mod sealed {
    pub struct Change(pub(super) sidelane_runtime::Operation);

    pub trait Control {
        fn control(&self, poller: &super::Poller, change: Change) -> std::io::Result<()>;
    }
}

macro_rules! sources {
    ($($source:ty: |$this:ident, $poller:ident, $operation:ident| $control:expr;)*) => {$(
        impl Source for $source {}

        impl sealed::Control for $source {
            fn control(&self, $poller: &Poller, sealed::Change($operation): sealed::Change) -> io::Result<()> {
                let $this = self;
                $control
            }
        }
    )*};
}

sources! {
    TcpStream: |stream, poller, operation| stream.0.control(&poller.epoll, operation);
    UdpSocket: |socket, poller, operation| socket.0.control(&poller.epoll, operation);
    TcpListener: |listener, poller, operation| poller.control_other(listener.as_raw_fd(), operation);
    BorrowedFd<'_>: |fd, poller, operation| poller.control_other(fd.as_raw_fd(), operation);
}

/// Room for the outcome of [`Poller::wait`].
pub struct Events {
    room: Box<[MaybeUninit<runtime::Event>]>,
    len: usize,
}

impl Events {
    /// Room for `capacity` events, or for one if it is zero. Ready sources that do not fit come first next time.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { room: Box::new_uninit_slice(capacity.max(1)), len: 0 }
    }

    /// The events of the last wait.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Event> {
        // SAFETY: the wait has written the first `len`.
        let written = self.room[..self.len].iter().map(|event| unsafe { event.assume_init() });
        written.map(|event| Event { key: event.data as usize, flags: event.events as i32 })
    }

    /// Whether the last wait timed out.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// A source that is ready. One that has failed is both readable and writable, and the next call gives its error.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    key: usize,
    flags: i32,
}

impl Event {
    /// The key with which the source was added.
    #[inline]
    pub fn key(&self) -> usize {
        self.key
    }

    /// Whether a read or an accept would return at once.
    #[inline]
    pub fn is_readable(&self) -> bool {
        self.flags & (libc::EPOLLIN | libc::EPOLLHUP | libc::EPOLLERR) != 0
    }

    /// Whether a write would make progress or fail.
    #[inline]
    pub fn is_writable(&self) -> bool {
        self.flags & (libc::EPOLLOUT | libc::EPOLLHUP | libc::EPOLLERR) != 0
    }
}
