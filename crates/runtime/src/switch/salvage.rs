//! Ends the connections that cannot go back to the kernel.

use rustix::io::Errno;
use rustix::net::connect_unspec;
use sidelane_flow::{Flow, Path, Protocol, Reason, Snapshot};
use sidelane_linux::packet::{ACK, Segment};
use sidelane_linux::routing::{Query, Routing};

use super::link::Link;
use crate::lane::LaneSet;
use crate::os::sys;
use crate::socket::{Place, Socket, Wreck, ready};

/// What is known of a connection that is lost.
pub(super) struct Remains {
    pub flow: Flow,
    path: Option<Path>,
    /// A segment that the peer will answer and not accept.
    stale: Segment<'static>,
    unread: Vec<u8>,
}

impl Remains {
    /// Takes the unread bytes out of `last`.
    pub(super) fn new(flow: Flow, path: Path, last: &mut Snapshot) -> Self {
        // With these numbers it is a keep-alive, which a firewall on the way lets through.
        let (sequence, acknowledgement) = (last.snd_una.wrapping_sub(1), last.rcv_nxt);
        let stale = Segment { sequence, acknowledgement, flags: ACK, ..Segment::default() };
        Self { flow, path: Some(path), stale, unread: std::mem::take(&mut last.unread) }
    }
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
        let stale = Segment { flags: ACK, ..Segment::default() };
        let remains = Remains { flow, path: path_of(flow), stale, unread: Vec::new() };
        self.bury(socket, remains, Errno::CONNRESET, Reason::AgentGone);
    }

    /// Leaves the application the unread bytes and then `error`. If no agent is left to tell the peer, that is seen to
    /// first, since the application may close the descriptor.
    pub(super) fn bury(&mut self, socket: &Socket, remains: Remains, error: Errno, reason: Reason) {
        let Remains { flow, path, stale, unread } = remains;
        if !self.is_up() {
            // The descriptor may have been closed behind our back, and its number taken by another socket.
            if flow_of(socket) == Some(flow) {
                // Frozen, it would swallow the peer's ACK. Half thawed, it would close in order after part of the data.
                let _ = connect_unspec(sys::borrow(socket.fd()));
            }
            if let Some(path) = path {
                self.probes.add(flow, path, stale);
            }
        }
        socket.refuse(reason);
        socket.record.lock().wreck = Wreck { unread: unread.into(), error: Some(error) };
        socket.move_items(LaneSet::EMPTY);
        socket.place.set(Place::Wrecked);
        socket.publish(ready::BROKEN, ready::BROKEN);
    }
}

fn path_of(flow: Flow) -> Option<Path> {
    let mut routing = Routing::open().ok()?;
    let query = Query { flow, user: rustix::process::geteuid().as_raw(), mark: 0, traffic_class: 0 };
    routing.route(&query).and_then(|route| routing.path(&route)).ok()
}
