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
//! A [group](Sockets::join)'s datagrams meet it as those of any socket do.

mod adoption;
mod datagrams;
mod driver;
mod event;
mod groups;
mod prepared;
mod record;
mod sockets;

use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::time::Duration;

use sidelane_flow::Time;
pub use sidelane_lane::Backlog;
use sidelane_lane::{Kind, Lent};
use sidelane_ring::{Receiver, Rings};
use sidelane_runtime::now;

pub use self::adoption::AdoptError;
use self::driver::Driver;
pub use self::event::{Event, Listener, Stream, Udp};
pub use self::prepared::Prepared;
use self::record::Record;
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
        Ok(Self {
            rx,
            sockets: Sockets::new(Driver::new(lease, tx)),
            scratch: vec![0; 1 << 16].into(),
            settle_at: Time(0),
        })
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
        if self.sockets.driver.is_unsettled() {
            events = self.settle(now(), &mut handle)?;
        }
        let driver = &mut self.sockets.driver;
        if !driver.lease.has_frame() {
            let now = now();
            // A frame that came during the settling would wait for it.
            let is_due = now >= self.settle_at || driver.has_news() || driver.lease.ended.is_some();
            return Ok(events + if is_due { self.settle(now, &mut handle)? } else { 0 });
        }
        driver.lane.unsettle();
        for _ in 0..BUDGET {
            let Some(frame) = self.rx.receive() else { break };
            let event = match self.sockets.driver.lane.lend(frame, Record::is_reading) {
                Some(Lent::Bytes(stream, bytes)) => Event::Data { stream: Stream(stream), bytes },
                Some(Lent::Datagram(flow, bytes)) => {
                    Event::Datagram { socket: Udp(flow.local()), from: flow.remote(), bytes }
                }
                None => continue,
            };
            events += 1;
            handle(&mut self.sockets, event)?;
            // The handler may have lost the agent, and the rings with it.
            if self.sockets.driver.lease.ended.is_some() {
                break;
            }
        }
        self.sockets.driver.lane.wire.kick();
        Ok(events)
    }

    /// Sleeps until a poll may have work, for at most `limit`. Waking takes far longer than a spin on
    /// [`poll`](Self::poll).
    pub fn wait(&mut self, limit: Duration) {
        let driver = &mut self.sockets.driver;
        if !(driver.is_unsettled() || driver.has_news() || driver.lease.ended.is_some()) {
            let limit = driver.lane.wire.sleep_limit(limit.min(driver.next_duty().since(now())));
            let kernels = driver.ports.values().filter_map(|key| driver.lane.slots[*key].socket.kernel());
            driver.lease.sleep(&mut self.rx, kernels, limit);
            // A poll takes in frames before it reads the clock or the stats file.
            driver.lane.advance(now());
            driver.lane.wire.follow_capture();
            self.settle_at = Time(0);
        }
    }

    fn settle(
        &mut self,
        now: Time,
        handle: &mut impl FnMut(&mut Sockets, Event<'_>) -> io::Result<()>,
    ) -> io::Result<usize> {
        self.rx.recycle();
        self.sockets.driver.settle(now);
        self.settle_at = now + IDLE_SETTLING;
        let mut events = 0;
        while self.sockets.driver.has_news()
            && events < BUDGET
            && let Some(event) = self.sockets.driver.next_event(&mut self.scratch)
        {
            events += 1;
            self.sockets.driver.lane.unsettle();
            handle(&mut self.sockets, event)?;
        }
        self.sockets.driver.check().map(|()| events)
    }

    /// Whether a peer has yet to acknowledge the end of a stream.
    fn is_lingering(&self) -> bool {
        let is_owed = |kind: &Kind| matches!(kind, Kind::Tcp(tcp) if tcp.is_shut() && !tcp.is_delivered());
        self.sockets.driver.lane.slots.iter().any(|(_, slot)| is_owed(&slot.kind))
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if self.sockets.driver.lease.is_inherited() {
            return;
        }
        self.sockets.close_all();
        let deadline = now() + LINGER;
        while self.poll(|_, _| Ok(())).is_ok() && self.is_lingering() && now() < deadline {
            self.wait(deadline.since(now()));
        }
        // The ACK of a FIN that came with the last poll is still owed.
        let driver = &mut self.sockets.driver;
        driver.settle(now());
        driver.streams().into_iter().for_each(|key| driver.discard(key));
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
