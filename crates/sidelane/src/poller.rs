//! Waiting for many sockets at once.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, io};

use rustix::event::{EventfdFlags, epoll, eventfd};
use sidelane_runtime::{self as runtime, Epoll, Operation, thread};

use crate::net::{TcpListener, TcpStream, UdpSocket};
use crate::process;
use crate::set::{Reports, Set};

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
    set: Set,
    fd: OwnedFd,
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
        Ok(Self { set: Set::new(fd.as_raw_fd()), fd })
    }

    /// A way for other threads to end a wait, which then has an event with `key`.
    pub fn waker(&self, key: usize) -> io::Result<Waker> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // Each write is an edge, so the count need never be read.
        let event = runtime::Event { events: (libc::EPOLLIN | libc::EPOLLET) as u32, data: key as u64 };
        self.control_other(fd.as_raw_fd(), Operation::Add(event))?;
        Ok(Waker { fd: Arc::new(fd), epoll: Arc::downgrade(&self.set.epoll) })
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
        self.set.wait(&mut events.0, timeout)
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

impl fmt::Debug for Poller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Poller").field("fd", &self.fd.as_raw_fd()).finish()
    }
}

/// Ends a [`Poller`]'s wait from another thread. Dropping its last clone removes it, with a wake that is pending.
#[derive(Clone, Debug)]
pub struct Waker {
    fd: Arc<OwnedFd>,
    epoll: Weak<Epoll>,
}

impl UnwindSafe for Waker {}
impl RefUnwindSafe for Waker {}

impl Waker {
    /// Gives the present wait, or else the next, one readable event. Wakes that come before it is reported share it.
    pub fn wake(&self) -> io::Result<()> {
        rustix::io::write(&self.fd, &1_u64.to_ne_bytes())?;
        self.epoll.upgrade().inspect(|epoll| runtime::epoll::heed_kernel(epoll));
        Ok(())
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
    TcpStream: |stream, poller, operation| stream.0.control(&poller.set.epoll, operation);
    UdpSocket: |socket, poller, operation| socket.0.control(&poller.set.epoll, operation);
    TcpListener: |listener, poller, operation| poller.control_other(listener.as_raw_fd(), operation);
    BorrowedFd<'_>: |fd, poller, operation| poller.control_other(fd.as_raw_fd(), operation);
}

/// Room for the outcome of [`Poller::wait`].
pub struct Events(Reports);

impl Events {
    /// Room for `capacity` events, or for one if it is zero. Ready sources that do not fit come first next time.
    pub fn with_capacity(capacity: usize) -> Self {
        Self(Reports::with_capacity(capacity))
    }

    /// The events of the last wait.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Event> {
        self.0.as_slice().iter().map(|event| Event { key: event.data as usize, flags: event.events as i32 })
    }

    /// Whether the last wait timed out.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.as_slice().is_empty()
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
