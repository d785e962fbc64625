//! TCP and UDP for one thread that owns a [`Stack`] and polls it: no lock, no background thread, no needless copy.
//!
//! ```no_run
//! use sidelane::direct::{Event, Stack};
//!
//! let mut stack = Stack::open("eth1")?;
//! stack.connect("192.0.2.7:7000".parse().unwrap())?;
//! loop {
//!     stack.poll(|sockets, event| {
//!         match event {
//!             Event::Connected(stream) => _ = sockets.send(stream, b"ping")?,
//!             Event::Data { stream, bytes } => _ = sockets.send(stream, bytes)?,
//!             Event::Finished(stream) => sockets.close(stream),
//!             Event::Failed { error, .. } => return Err(error),
//!             _ => {}
//!         }
//!         Ok(())
//!     })?;
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! Nothing happens between polls: no ACK, no retransmission, no answer to the agent. Poll at least every few
//! milliseconds, or sleep in [`Stack::wait`]. A forked child may only drop a stack.
//!
//! # The firewall
//!
//! [`Sockets::connect`], [`Sockets::listen`] and [`Sockets::bind`] work wholly in user space, on a port that the kernel
//! holds for them. **They skip the host's firewall**, NAT and traffic control: a port that the rules close is open.
//! To have the firewall's say, let the kernel connect or accept, and [`adopt`](Sockets::adopt) the connection.

mod adoption;
mod datagrams;
mod event;
mod input;
mod opening;
mod sending;
mod sockets;
mod upkeep;

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::time::Duration;

use sidelane_flow::Time;
use sidelane_ring::{Receiver, Rings};
use sidelane_runtime::now;

pub use self::adoption::AdoptError;
pub use self::event::{Event, Listener, Stream, Udp};
pub use self::opening::Backlog;
pub use self::sending::Prepared;
pub use self::sockets::Sockets;
use crate::lease::Lease;

/// The most frames in one poll, so that a flood cannot hold the caller.
const BUDGET: usize = 64;
/// How often polls that find no frame run the timers and look at the kernel's sockets.
const IDLE_SETTLING: Duration = Duration::from_micros(2);
/// How long dropping a stack waits for its peers to acknowledge what it has sent.
const LINGER: Duration = Duration::from_secs(1);

/// A TCP and UDP stack on one interface. It dereferences to its [`Sockets`].
///
/// Dropping it closes every stream. It waits up to a second for those that are not the kernel's, and resets the rest.
pub struct Stack {
    rx: Receiver<OwnedFd>,
    sockets: Sockets,
    /// Holds what cannot be lent from its frame.
    scratch: Box<[u8]>,
    /// When a poll that finds no frame next settles.
    settle_at: Time,
}

impl Stack {
    /// Attaches to an interface.
    ///
    /// # Errors
    /// If there is no agent and no privilege to start one, or the interface cannot be used. The error then holds a
    /// [`sidelane::Error`](crate::Error).
    pub fn open(interface: &str) -> io::Result<Self> {
        let (lease, Rings { rx, tx, .. }) = Lease::open(interface)?;
        Ok(Self { rx, sockets: Sockets::new(lease, tx), scratch: vec![0; 1 << 16].into(), settle_at: Time(0) })
    }

    /// Takes in the frames that have come, runs the timers, obeys the agent, and gives `handle` each event. Returns
    /// how many there were. It never waits for the network.
    ///
    /// # Errors
    /// The first error of `handle`, after which polling may go on. Or the agent has stopped or the interface has gone:
    /// by then each stream has been [handed back](Event::HandedBack) or has [failed](Event::Failed).
    #[inline]
    pub fn poll(&mut self, mut handle: impl FnMut(&mut Sockets, Event<'_>) -> io::Result<()>) -> io::Result<usize> {
        let mut events = 0;
        // The last poll's bookkeeping has waited until now, when its answers are on their way.
        if self.sockets.is_unsettled {
            events = self.settle(now(), &mut handle)?;
        }
        if !self.sockets.lease.has_frame() {
            let now = now();
            // A frame that came during the settling would wait for it.
            let is_due = now >= self.settle_at || self.sockets.has_news() || self.sockets.lease.ended.is_some();
            return Ok(events + if is_due { self.settle(now, &mut handle)? } else { 0 });
        }
        self.sockets.is_unsettled = true;
        for _ in 0..BUDGET {
            let Some(frame) = self.rx.receive() else { break };
            self.sockets.wire.ledger.capture(false, frame.bytes);
            if let Some(event) = self.sockets.input(frame) {
                events += 1;
                let datagram = match event {
                    Event::Datagram { socket, bytes, .. } => Some((socket, bytes.len())),
                    _ => None,
                };
                let outcome = handle(&mut self.sockets, event);
                if let Some((socket, len)) = datagram {
                    self.sockets.count_datagram(socket, len);
                }
                outcome?;
            }
        }
        self.sockets.wire.kick();
        Ok(events)
    }

    /// Sleeps until a poll may have work, for at most `limit`. Waking takes far longer than a spin on
    /// [`poll`](Self::poll).
    pub fn wait(&mut self, limit: Duration) {
        let sockets = &mut self.sockets;
        if !sockets.is_unsettled && sockets.lease.ended.is_none() {
            let limit = sockets.wire.sleep_limit(limit.min(sockets.next_duty().since(now())));
            sockets.lease.sleep(&mut self.rx, sockets.udp.values().map(datagrams::Port::kernel_fd), limit);
            // A poll takes in frames before it reads the clock or the sheet.
            (sockets.now, self.settle_at) = (now(), Time(0));
            sockets.wire.follow_capture();
        }
    }

    fn settle(
        &mut self,
        now: Time,
        handle: &mut impl FnMut(&mut Sockets, Event<'_>) -> io::Result<()>,
    ) -> io::Result<usize> {
        self.rx.recycle();
        self.sockets.settle(now);
        self.settle_at = now + IDLE_SETTLING;
        let mut events = 0;
        while self.sockets.has_news()
            && events < BUDGET
            && let Some(event) = self.sockets.next_event(&mut self.scratch)
        {
            events += 1;
            self.sockets.is_unsettled = true;
            handle(&mut self.sockets, event)?;
        }
        if self.sockets.has_news() { Ok(events) } else { self.sockets.lease.check().map(|()| events) }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if self.sockets.lease.is_inherited() {
            return;
        }
        self.sockets.close_all();
        let deadline = now() + LINGER;
        while self.poll(|_, _| Ok(())).is_ok() && self.sockets.is_lingering() && now() < deadline {
            self.wait(deadline.since(now()));
        }
        self.sockets.abort_all();
    }
}

impl Deref for Stack {
    type Target = Sockets;

    #[inline]
    fn deref(&self) -> &Sockets {
        &self.sockets
    }
}

impl DerefMut for Stack {
    #[inline]
    fn deref_mut(&mut self) -> &mut Sockets {
        &mut self.sockets
    }
}
