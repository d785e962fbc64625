//! Sees to it that the peers hear of the connections that the agent's death has ended.
//!
//! A peer takes only a reset with just the number that it expects (RFC 5961, section 3.2). The lane has to guess
//! that, and an agent that dies in a freeze takes the numbers with it. But a stale segment draws an ACK from the peer,
//! which the kernel answers with an exact reset once the socket is disconnected.

use std::time::Duration;

use rustix::io::Errno;
use rustix::net::connect_unspec;
use rustix::time::Timespec;
use sidelane_flow::{Flow, Path, Protocol, Reason, Snapshot, Time};
use sidelane_linux::packet::{ACK, Segment};
use sidelane_linux::routing::{Query, Routing};
use sidelane_stack::{Wire, framed};

use super::link::{LINK, Link};
use super::tcp::leave_wrecked;
use crate::background;
use crate::lane::{Lane, LaneSet};
use crate::os::clock::now;
use crate::os::sys;
use crate::socket::Socket;

/// The pause before each probe. The first lets the dead agent's programs detach, and Linux answers two a second.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(550)];
/// A probe that finds the TX ring full is tried again at the first interval, for as long as the second.
const RETRY: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(100));

/// A stale segment for the peer of a connection that has ended.
pub(super) struct Probe {
    interface: u32,
    frame: Vec<u8>,
    round: usize,
    due: Time,
}

/// The flow of a connected socket.
pub(super) fn flow_of(socket: &Socket) -> Option<Flow> {
    Some(Flow::new(Protocol::Tcp, socket.local_address()?, socket.peer_address()?))
}

impl Link {
    /// Makes the socket usable again if the freeze had barely begun, and otherwise ends the connection at both ends.
    pub(super) fn mend_broken_freeze(&mut self, socket: &Socket, flow: Flow) {
        if sys::int_option(socket.fd(), libc::IPPROTO_TCP, libc::TCP_REPAIR) == Ok(0) {
            // The first step is a filter that drops everything. A socket with a filter of its own is never offered.
            let _ = sys::set_option(socket.fd(), libc::SOL_SOCKET, libc::SO_DETACH_FILTER, &[0; 4]);
            return;
        }
        self.disown(socket, flow, path_of(flow).as_ref(), None);
        leave_wrecked(socket, Vec::new(), Errno::CONNRESET, Reason::AgentGone);
    }

    /// Has the kernel reset the peer of a frozen or half thawed socket. This comes before the application is told,
    /// since that may close the descriptor.
    pub(super) fn disown(&mut self, socket: &Socket, flow: Flow, path: Option<&Path>, last: Option<&Snapshot>) {
        // Frozen, it would swallow the peer's ACK. Half thawed, it would close in order after part of the data.
        let _ = connect_unspec(sys::borrow(socket.fd()));
        let Some(path) = path else { return };
        // Where the numbers are known it is a keep-alive, which a firewall on the way lets through.
        let segment = last.map_or_else(Segment::default, |last| Segment {
            sequence: last.snd_una.wrapping_sub(1),
            acknowledgement: last.rcv_nxt,
            ..Segment::default()
        });
        let frame = framed([path.next_hop, path.source], &Segment { flags: ACK, ..segment }.packet(&flow));
        self.probes.push(Probe { interface: path.interface, frame, round: 0, due: now() + PAUSES[0] });
        background::wake();
    }

    /// Sends the probes that are due. Returns when to call again.
    pub(crate) fn send_probes(&mut self) -> Option<Time> {
        self.probes.retain_mut(Probe::tend);
        let due = self.probes.iter().map(|probe| probe.due).min()?;
        Some(due.max(now() + RETRY.0))
    }
}

/// Returns once every probe is out. For a process that is about to lose its lanes.
pub(crate) fn await_probes() {
    loop {
        let Some(due) = LINK.lock().send_probes() else { return };
        let _ = Timespec::try_from(due.since(now())).map(|pause| rustix::thread::nanosleep(&pause));
    }
}

impl Probe {
    /// Sends it if it is due. Returns whether it is to be sent again.
    fn tend(&mut self) -> bool {
        let now = now();
        if now < self.due || (!self.send() && now < self.due + RETRY.1) {
            return true;
        }
        self.round += 1;
        PAUSES.get(self.round).map(|&pause| self.due = now + pause).is_some()
    }

    fn send(&self) -> bool {
        let engines = LaneSet::open().iter().filter_map(Lane::lock);
        engines.filter(|engine| engine.id.interface == self.interface).any(|mut engine| {
            let is_queued = engine.wire.transmit(self.frame.len(), |room| room.copy_from_slice(&self.frame));
            engine.kick();
            is_queued
        })
    }
}

fn path_of(flow: Flow) -> Option<Path> {
    let mut routing = Routing::open().ok()?;
    let query = Query { flow, user: rustix::process::geteuid().as_raw(), mark: 0, traffic_class: 0 };
    routing.route(&query).and_then(|route| routing.path(&route)).ok()
}
