//! Promotion and hand-back.
//!
//! One lock, that of the link to the agent, is held through every switch. Nothing asks the agent while it holds a
//! lane.

pub(crate) mod errands;
pub(crate) mod groups;
mod lanes;
pub mod launch;
pub(crate) mod link;
pub(crate) mod probes;
pub(crate) mod queue;
mod salvage;
mod tcp;
mod udp;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sidelane_control::Refusal;
use sidelane_flow::{Profile, Protocol, Reason};

use crate::lane::{Driver, Lane, LaneSet};
use crate::os::clock::now;
use crate::socket::{Party, Place, Socket};
use crate::wait::epoll_wait::{KNOCKER, knocker_of};
use crate::{background, crowd, process, report, thread};
use link::{LINK, Link};

/// How long a flow under `latency` waits for its interface. Some drivers reset the link, which takes seconds.
const ATTACH_PATIENCE: Duration = Duration::from_secs(10);
const ATTACH_POLL: rustix::time::Timespec = rustix::time::Timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// On whose behalf a flow is promoted.
#[derive(Clone, Copy)]
struct Sponsor {
    seat: u32,
    /// If not, a flow that needs a new lane is refused with [`Reason::Attaching`].
    opens_lanes: bool,
}

/// Promotes a connection, or a UDP socket's flow with `peer`. A refusal is noted in the socket's record.
#[cold]
pub(crate) fn promote(socket: &Arc<Socket>, peer: Option<Party>) -> Result<(), Reason> {
    promote_for(thread::current().seat(), socket, peer)
}

fn promote_for(seat: u32, socket: &Arc<Socket>, peer: Option<Party>) -> Result<(), Reason> {
    process::prepare_for_promotion();
    let give_up = now() + ATTACH_PATIENCE;
    let (outcome, needs_tending) = loop {
        let mut link = LINK.lock();
        let outcome = link.promote(socket, peer, Sponsor { seat, opens_lanes: true });
        let is_attaching = outcome.as_ref().is_err_and(|refusal| refusal.reason == Reason::Attaching);
        if !is_attaching || process::settings().profile != Profile::Latency || now() >= give_up {
            break (outcome, link.needs_tending());
        }
        drop(link);
        let _ = rustix::thread::nanosleep(&ATTACH_POLL);
    };
    if needs_tending && !background::start() {
        process::explain(&Reason::NoThread.into());
        process::withdraw(Reason::NoThread);
        return Err(Reason::NoThread);
    }
    outcome.inspect_err(|refusal| note_refusal(socket, peer, refusal)).map_err(|refusal| refusal.reason)
}

fn note_refusal(socket: &Socket, peer: Option<Party>, refusal: &Refusal) {
    process::explain(refusal);
    match peer {
        Some(peer) => udp::refuse(socket, peer, refusal.reason),
        None => socket.refuse(refusal.reason),
    }
}

/// Promotes the connections that a fork displaced, as each is this process's alone again. For the background thread.
pub(crate) fn restore_displaced() {
    let mut link = LINK.lock();
    if link.displaced.is_empty() || process::obstacle() == Some(Reason::Forked) {
        return;
    }
    let mut displaced = std::mem::take(&mut link.displaced);
    drop(link);
    displaced.retain(|(socket, seat)| {
        let Some(socket) = socket.upgrade() else { return false };
        if socket.record.lock().watched {
            return !socket.is_pinned();
        }
        match promote_for(*seat, &socket, None) {
            Err(Reason::InUse) => socket.leave_promotion_to_caller(None),
            outcome => return outcome == Err(Reason::Forked),
        }
        false
    });
    LINK.lock().displaced.append(&mut displaced);
}

#[cold]
pub(crate) fn hand_back(socket: &Socket, reason: Reason) {
    LINK.lock().hand_back(socket, reason);
}

/// Hands a socket back because another process is about to get it.
pub(crate) fn displace(socket: &Arc<Socket>) {
    if matches!(socket.place.get(), Place::Lane(..) | Place::Switching) {
        LINK.lock().displace(socket);
    }
}

impl Link {
    fn promote(&mut self, socket: &Arc<Socket>, peer: Option<Party>, sponsor: Sponsor) -> Result<(), Refusal> {
        process::obstacle().map_or(Ok(()), Err)?;
        if sponsor.opens_lanes {
            self.connect()?;
        }
        self.read_notices();
        self.is_up().then_some(()).ok_or(Reason::AgentGone)?;
        check_ports(socket, peer.map(|peer| peer.remote))?;
        match (socket.place.get(), peer) {
            (Place::Lane(..), None) => return Ok(()),
            (Place::Lane(..), Some(peer)) => return self.steer(socket, peer, sponsor),
            _ if !socket.place.claim() => return Err(Reason::InUse.into()),
            _ => {}
        }
        let outcome = self.check(socket).and_then(|()| match (socket.protocol(), peer) {
            (Protocol::Tcp, _) => self.freeze(socket, sponsor),
            (Protocol::Udp, Some(peer)) => self.steer(socket, peer, sponsor),
            (Protocol::Udp, None) => Err(Reason::NotConnected.into()),
        });
        if matches!(socket.place.get(), Place::Switching) {
            settle_in_kernel(socket);
        }
        outcome.inspect(|()| {
            crowd::note_switch();
            report::sheet().inspect(|sheet| sheet.set_obstacle(None));
        })
    }

    /// What holds for either protocol. The socket is claimed, so a pin that comes after this look waits for the link.
    fn check(&mut self, socket: &Arc<Socket>) -> Result<(), Refusal> {
        let (pin, alone_in) = {
            let record = socket.record.lock();
            (record.pinned.then_some(record.listing.reason()), record.alone_in)
        };
        pin.map_or(Ok(()), Err)?;
        if socket.corked.load(SeqCst) {
            return Err(Reason::InUse.into());
        }
        if !alone_in.is_current() {
            self.watch(socket)?;
            return Err(Reason::Forked.into());
        }
        knocker_of(&mut KNOCKER.lock()).ok_or(Reason::NoDescriptors)?;
        Ok(())
    }

    /// Hands a socket back if it is in a lane.
    pub(crate) fn hand_back(&mut self, socket: &Socket, reason: Reason) {
        let Place::Lane(lane, key) = socket.place.get() else { return };
        let Some(engine) = lane.lock() else { return };
        socket.refuse(reason);
        if reason == Reason::Crowded {
            crowd::note_switch();
        }
        match socket.protocol() {
            Protocol::Tcp => {
                self.thaw(engine, key, reason);
                self.return_strays(LaneSet::of(lane));
            }
            Protocol::Udp => self.release(engine, key, reason),
        }
    }

    fn displace(&mut self, socket: &Arc<Socket>) {
        if let Place::Lane(lane, _) = socket.place.get()
            && let Some(seat) = self.seat_of(lane)
        {
            self.restore_later(socket, seat);
        }
        self.hand_back(socket, Reason::Forked);
    }

    /// Under `latency` a connection that another process may hold comes back by itself: see [`restore_displaced`].
    fn restore_later(&mut self, socket: &Arc<Socket>, seat: u32) {
        if (socket.protocol(), process::settings().profile) == (Protocol::Tcp, Profile::Latency) {
            self.displaced.push((Arc::downgrade(socket), seat));
        }
    }

    /// Hands every socket back because another process is about to get them.
    pub(crate) fn displace_all(&mut self) {
        sockets_in(LaneSet::open()).for_each(|socket| self.displace(&socket));
    }

    pub(crate) fn hand_back_all(&mut self, lanes: LaneSet, reason: Reason) {
        sockets_in(lanes).for_each(|socket| self.hand_back(&socket, reason));
    }
}

/// No lane is locked between two items.
fn sockets_in(lanes: LaneSet) -> impl Iterator<Item = Arc<Socket>> {
    let sockets = |engine: Driver| engine.slots.iter().map(|(_, slot)| slot.socket.clone()).collect::<Vec<_>>();
    lanes.iter().filter_map(Lane::lock).flat_map(sockets)
}

fn check_ports(socket: &Socket, peer: Option<SocketAddr>) -> Result<(), Reason> {
    let settings = process::settings();
    if settings.ports.is_empty() && settings.excluded_ports.is_empty() {
        return Ok(());
    }
    let (local, remote) =
        socket.local_address().zip(peer.or_else(|| socket.peer_address())).ok_or(Reason::NotConnected)?;
    settings.allows_ports([local.port(), remote.port()]).then_some(()).ok_or(Reason::PortExcluded)
}

/// Ends a switch with the socket in the kernel.
fn settle_in_kernel(socket: &Socket) {
    socket.return_to_kernel_sets();
    socket.place.set(Place::Kernel);
    socket.signal.raise();
}
