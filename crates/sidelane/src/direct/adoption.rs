//! Taking a connection from the kernel, and handing it back.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsFd;

use sidelane_control::{FreezeError, Frozen, Placed, Promotion, Request, ThawError};
use sidelane_flow::Reason;
use sidelane_lane::{Kind, SlotKey, Tcp};
use sidelane_runtime::now;
use sidelane_stack::Connection;

use super::record::{self, Lane, Origin, Record, Slot};
use crate::lease::{Lease, failed, refused};

/// A connection that stays with the kernel, and why. It converts to its error, so `?` works.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct AdoptError {
    /// The connection, as usable as before. Only if the agent was lost in mid-freeze, and no standby came, has it
    /// ended: then every read and write fails.
    pub socket: TcpStream,
    /// The cause and the remedy.
    pub error: io::Error,
}

impl From<AdoptError> for io::Error {
    fn from(refused: AdoptError) -> Self {
        refused.error
    }
}

pub(super) fn adopt(lane: &mut Lane, lease: &mut Lease, socket: TcpStream) -> Result<SlotKey, AdoptError> {
    match freeze(lane, lease, &socket) {
        Ok(tcp) => {
            let (flow, record) = (tcp.flow, Record::new(Origin::Adopted(socket)));
            let key = lane.insert(record, Kind::Tcp(Box::new(tcp)), lane.now);
            lane.route(flow, key, lane.now);
            Ok(key)
        }
        Err(error) => Err(AdoptError { socket, error }),
    }
}

fn freeze(lane: &mut Lane, lease: &mut Lease, socket: &TcpStream) -> io::Result<Tcp> {
    lease.check()?;
    let (fd, lanes) = (socket.as_fd(), vec![lease.lane]);
    let Promotion { frozen, latch, checkpoint } = match lease.ask(|agent| agent.freeze(fd, lanes)) {
        Ok(Placed::Done(placed)) => placed,
        Ok(Placed::NeedsLane(_)) => return Err(refused(Reason::InterfaceExcluded)),
        Err(FreezeError::Intact(failure)) => return Err(failed(failure)),
        Err(FreezeError::Ended) => return Err(refused(Reason::AgentGone)),
    };
    let Frozen { flow, path, options, .. } = frozen;
    lane.advance(now());
    match Connection::adopt_in(checkpoint, flow, &path, &frozen.snapshot, &options, lane.now) {
        Ok(connection) => {
            let mut tcp = Tcp::new(flow, connection, path, options, latch, lane.checksums, lane.now);
            tcp.drops = sidelane_linux::socket::drops(fd);
            Ok(tcp)
        }
        Err(reason) => thaw(lane, lease, socket, frozen).and(Err(refused(reason))),
    }
}

/// Gives back the adopted stream at `key`. After an error it has been reset.
pub(super) fn hand_back(lane: &mut Lane, lease: &mut Lease, key: SlotKey) -> io::Result<TcpStream> {
    let (socket, Tcp { flow, mut connection, path, options, .. }) = take_out(lane, key);
    lane.advance(now());
    let snapshot = connection.export(lane.now, &mut lane.wire);
    lane.wire.kick();
    thaw(lane, lease, &socket, Frozen { flow, path, snapshot, options }).map(|()| socket)
}

/// Ends the adopted stream at `key`, and resets its peer unless that knows of the end.
pub(super) fn abandon(lane: &mut Lane, lease: &mut Lease, key: SlotKey) {
    let (_socket, mut tcp) = take_out(lane, key);
    if !tcp.is_reset() {
        tcp.connection.reset(&mut lane.wire);
        lane.wire.kick();
    }
    lease.tell(&Request::Abandon(tcp.flow));
}

fn take_out(lane: &mut Lane, key: SlotKey) -> (TcpStream, Tcp) {
    let mut slot = lane.remove(key);
    // The next settling passes on its strays.
    lane.unsettle();
    record::retire(&mut slot, &mut lane.wire.ledger);
    let Slot { socket: Record { origin: Origin::Adopted(socket), .. }, kind: Kind::Tcp(tcp), .. } = slot else {
        unreachable!("a promoted slot has an adopted stream")
    };
    (socket, *tcp)
}

/// If this fails, the connection has ended at both ends.
fn thaw(lane: &mut Lane, lease: &mut Lease, socket: &TcpStream, frozen: Frozen) -> io::Result<()> {
    let Err(ThawError { failure, remains }) = lease.ask(|agent| agent.thaw(socket.as_fd(), frozen)) else {
        return Ok(());
    };
    // Without an agent or a standby, the TX ring is the only way left to tell the peer.
    let Frozen { flow, path, snapshot, options } = *remains;
    if let Ok(mut connection) = Connection::adopt(flow, &path, &snapshot, &options, lane.now) {
        connection.reset(&mut lane.wire);
        lane.wire.kick();
    }
    Err(failed(failure))
}
