//! What is left to do for a connection whose agent died in the middle of its freeze.

use rustix::io::Errno;
use rustix::net::connect_unspec;
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_linux::packet::{ACK, Segment};
use sidelane_linux::routing::{Query, Routing};
use sidelane_stack::{Wire, framed};

use super::tcp::leave_wrecked;
use crate::lane::{Lane, LaneSet};
use crate::os::sys;
use crate::socket::Socket;

/// The pauses before each probe. The first lets the dead agent's programs detach, and Linux answers two a second.
const PAUSES_MS: [i64; 2] = [50, 550];

/// The flow of a connected socket.
pub(super) fn flow_of(socket: &Socket) -> Option<Flow> {
    Some(Flow::new(Protocol::Tcp, socket.local_address()?, socket.peer_address()?))
}

/// Makes the socket usable again if the freeze had barely begun, and otherwise ends the connection at both ends.
pub(super) fn after_broken_freeze(socket: &Socket, flow: Flow) {
    if sys::int_option(socket.fd(), libc::IPPROTO_TCP, libc::TCP_REPAIR) == Ok(0) {
        // The first step is a filter that drops everything. A socket with a filter of its own is never offered.
        let _ = sys::set_option(socket.fd(), libc::SOL_SOCKET, libc::SO_DETACH_FILTER, &[0; 4]);
        return;
    }
    leave_wrecked(socket, Vec::new(), Errno::CONNRESET, Reason::AgentGone);
    // The sequence numbers may have died with the agent. But a stale segment draws an ACK from the peer, and the
    // kernel answers that with an exact reset once the socket is disconnected.
    let _ = connect_unspec(sys::borrow(socket.fd()));
    for pause in PAUSES_MS {
        let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: pause * 1_000_000 });
        probe(flow);
    }
}

fn probe(flow: Flow) -> Option<()> {
    let mut routing = Routing::open().ok()?;
    let query = Query { flow, user: rustix::process::geteuid().as_raw(), mark: 0, traffic_class: 0 };
    let path = routing.route(&query).and_then(|route| routing.path(&route)).ok()?;
    let frame = framed([path.next_hop, path.source], &Segment { flags: ACK, ..Segment::default() }.packet(&flow));
    let mut engine =
        LaneSet::open().iter().filter_map(Lane::lock).find(|engine| engine.id.interface == path.interface)?;
    engine.wire.transmit(frame.len(), |room| room.copy_from_slice(&frame));
    engine.kick();
    Some(())
}
