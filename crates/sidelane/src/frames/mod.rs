//! Raw Ethernet frames, read and written where the NIC leaves and takes them.
//!
//! A [`Port`] takes the frames that its [`Filter`]s select away from the host, and sends any frame. Neither way passes
//! the firewall. This reflects frames without copying them:
//!
//! ```no_run
//! use sidelane::frames::{Filter, Port};
//!
//! let mut port = Port::open("eth1")?;
//! port.capture(Filter::EtherType(0x88b5))?;
//! loop {
//!     let mut batch = port.receive()?;
//!     while let Some(mut frame) = batch.next_frame() {
//!         frame.swap_addresses();
//!         frame.forward();
//!     }
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! A port belongs to the process that opened it: a forked child may only drop it.

mod batch;
#[cfg(feature = "smoltcp")]
mod device;
mod input;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use sidelane_control::Request;
use sidelane_flow::{Mode, Protocol};
use sidelane_ring::{Class, Rings};
use sidelane_runtime::now;
use sidelane_stats::{Entry, Level};

use self::batch::Exit;
pub use self::batch::{Batch, Frame};
use self::input::Input;
use crate::egress::Egress;
use crate::lease::Lease;

/// The longest frame that can be sent, with its Ethernet header.
pub const MAX_FRAME: usize = sidelane_ring::MAX_TRANSMIT;

/// Which arriving frames a [`Port`] takes. The host's stack no longer sees them.
///
/// A frame goes to the first of these that any port has, and the flows of accelerated sockets go before them all.
/// A user who is neither root nor the agent's own gets ports from 1024, protocols 253 and 254, and EtherTypes `0x88b5`
/// and `0x88b6`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Datagrams to a free port on an address of this host, and ICMP errors about those sent from it.
    Udp(SocketAddr),
    /// The same for TCP segments.
    Tcp(SocketAddr),
    /// IPv4 and IPv6 packets whose fixed header names this protocol.
    Protocol(u8),
    /// Frames of this EtherType.
    EtherType(u16),
    /// Every frame, ARP included: the host is cut off from the interface.
    All,
}

/// Raw access to one interface, by one thread at a time. Dropping it gives its frames back to the host.
pub struct Port {
    input: Input,
    exit: Exit,
    entry: Entry,
    lease: Lease,
    /// Whether frames have moved since the rings were last tidied.
    is_untidy: bool,
}

impl Port {
    /// Attaches to an interface. The port receives nothing until it [captures](Self::capture).
    ///
    /// # Errors
    /// If there is no agent and no privilege to start one, or the interface cannot be used. The error then holds a
    /// [`sidelane::Error`](crate::Error).
    pub fn open(interface: &str) -> io::Result<Self> {
        let (lease, Rings { rx, tx, .. }) = Lease::open(interface)?;
        let mut egress = Egress::new(Level::Frames, &lease, tx);
        let entry = egress.ledger.enter(None, None, None);
        Ok(Self { input: Input::new(rx, &lease.grant), exit: Exit::new(egress), entry, lease, is_untidy: false })
    }

    /// Takes the frames that `filter` selects, beside those of earlier filters.
    ///
    /// # Errors
    /// `AddrInUse` if a socket or another port has them, `PermissionDenied` if they are not for this user, and
    /// `AddrNotAvailable` for an address that is not this host's.
    pub fn capture(&mut self, filter: Filter) -> io::Result<()> {
        let lane = self.lease.lane;
        let request = match filter {
            Filter::Udp(local) | Filter::Tcp(local) if local.port() == 0 => {
                return Err(io::Error::new(io::ErrorKind::InvalidInput, "a filter must name its port; 0 is none"));
            }
            Filter::Udp(local) => Request::Reserve { lane, protocol: Protocol::Udp, local, raw: true },
            Filter::Tcp(local) => Request::Reserve { lane, protocol: Protocol::Tcp, local, raw: true },
            Filter::Protocol(number) => Request::Capture(lane, Class::Protocol(number)),
            Filter::EtherType(number) => Request::Capture(lane, Class::EtherType(number)),
            Filter::All => Request::Capture(lane, Class::All),
        };
        self.lease.call(&request).map(drop)
    }

    /// The interface's Ethernet address.
    pub fn address(&self) -> [u8; 6] {
        self.lease.link.source
    }

    /// How frames get between the interface and the rings.
    pub fn mode(&self) -> Mode {
        self.lease.grant.mode
    }

    /// The frames that have come, which may be none. It never sleeps.
    ///
    /// # Errors
    /// Once the agent has stopped or the interface has gone.
    #[inline]
    pub fn receive(&mut self) -> io::Result<Batch<'_>> {
        let has_frames = self.look()?;
        Ok(Batch::new(&mut self.input, &mut self.exit, has_frames))
    }

    /// Queues a copy of `frame` for the next [`flush`](Self::flush). Returns false if the ring is full, or the frame
    /// is empty or longer than [`MAX_FRAME`].
    #[inline]
    pub fn send(&mut self, frame: &[u8]) -> bool {
        self.send_with(frame.len(), |bytes| bytes.copy_from_slice(frame))
    }

    /// As [`send`](Self::send), for a frame that `fill` writes in place. It finds an earlier frame's bytes there.
    #[inline]
    pub fn send_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.is_untidy = true;
        self.exit.push(len, fill)
    }

    /// Sends what is queued.
    #[inline]
    pub fn flush(&mut self) {
        self.exit.egress.kick();
        self.exit.report(&self.entry);
        self.exit.egress.follow_capture();
    }

    /// Sleeps until a frame may have come, for at most `limit`. Waking takes far longer than a spin on
    /// [`receive`](Self::receive), whose errors it has.
    pub fn wait(&mut self, limit: Duration) -> io::Result<()> {
        self.tidy()?;
        if !self.input.has_pieces() {
            self.lease.sleep(&mut self.input.rx, [].into_iter(), self.exit.egress.sleep_limit(limit));
        }
        self.exit.egress.follow_capture();
        Ok(())
    }

    /// Whether a frame has come.
    #[inline]
    fn look(&mut self) -> io::Result<bool> {
        // The last batch's bookkeeping has waited until now, when its answers are on their way.
        if self.is_untidy {
            self.tidy()?;
        }
        self.is_untidy = (self.input.has_pieces() && self.lease.ended.is_none()) || self.lease.has_frame();
        if !self.is_untidy {
            self.heed_agent()?;
        }
        Ok(self.is_untidy)
    }

    fn tidy(&mut self) -> io::Result<()> {
        self.is_untidy = false;
        self.exit.egress.kick();
        self.input.rx.recycle();
        self.exit.count_drops(&self.lease);
        self.exit.report(&self.entry);
        self.heed_agent()
    }

    #[inline]
    fn heed_agent(&mut self) -> io::Result<()> {
        self.exit.egress.tidy();
        if self.lease.take_turn(now()) {
            while self.lease.notice().is_some() {}
            if let Some(reason) = self.lease.ended {
                self.exit.egress.ledger.end(reason);
                self.lease.hang_up();
            }
        }
        self.lease.check()
    }
}
