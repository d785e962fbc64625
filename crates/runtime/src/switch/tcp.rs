//! Moving a TCP connection.

use std::sync::Arc;

use rustix::io::Errno;
use sidelane_control::{Refusal, Reply, Request};
use sidelane_flow::{Flow, Options, Path, Reason, Snapshot};
use sidelane_linux::socket::{Progress, progress};
use sidelane_stack::{Connection, Trouble};

use super::link::Link;
use super::salvage::{Remains, flow_of};
use super::{Sponsor, settle_in_kernel};
use crate::lane::{Driver, Engine, Kind, LaneSet, Slot, SlotKey, Tcp};
use crate::os::clock::now;
use crate::os::sys;
use crate::socket::{Counts, Place, Socket};
use crate::{policy, process};

impl Link {
    /// Promotes a connection that has been claimed.
    pub(super) fn freeze(&mut self, socket: &Arc<Socket>, sponsor: Sponsor) -> Result<(), Refusal> {
        let progress = examine(socket)?;
        let flow = flow_of(socket).ok_or(Reason::Closing)?;
        socket.leave_kernel_sets()?;
        let answer = self.call_with_lanes(sponsor, |lanes| Request::Freeze { lanes }, sys::borrow(socket.fd()));
        if answer.is_err() && !self.is_up() {
            self.mend_broken_freeze(socket, flow);
        }
        let (Reply::Frozen { flow, path, latch, snapshot, options }, offer) = answer? else {
            return Err(Reason::Fault.into());
        };
        socket.read_habits();
        socket.set_timestamps(options.timestamps);
        let now = now();
        let adopted = Connection::adopt(flow, &path, &snapshot, &options, now).and_then(|connection| {
            let drops = sidelane_linux::socket::drops(sys::borrow(socket.fd()));
            let mut engine = offer.on(path.interface)?;
            let mut tcp = Tcp::new(flow, connection, path, options, latch, engine.checksums, now);
            tcp.drops = drops;
            let queued = snapshot.unacknowledged.len() + snapshot.unsent.len();
            tcp.earlier =
                (progress.read + snapshot.unread.len() as u64, progress.written.saturating_sub(queued as u64));
            engine.wire.address = path.source;
            let key = engine.insert(socket.clone(), Kind::Tcp(Box::new(tcp)), now).map_err(|_| Reason::NoMemory)?;
            socket.place.set(Place::Lane(engine.lane(), key));
            socket.move_items(LaneSet::of(engine.lane()));
            engine.route(flow, key, now);
            engine.settle(now);
            engine.lane().note_driven(now);
            Ok(())
        });
        if let Err(reason) = adopted {
            let _ = self.give_to_kernel(socket, flow, &path, snapshot, options, reason);
            self.return_strays(offer.lanes());
        }
        Ok(adopted?)
    }

    /// Hands back the connection at `key`.
    pub(super) fn thaw(&mut self, mut engine: Driver, key: SlotKey, reason: Reason) {
        let now = now();
        engine.drain(now);
        if engine.slots[key].kind.tcp().connection.trouble() == Some(Trouble::TimedOut) {
            let (socket, remains) = reset(&mut engine, key);
            drop(engine);
            let _ = self.call(&Request::Abandon(remains.flow), &[]);
            return self.bury(&socket, remains, Errno::TIMEDOUT, reason);
        }
        let (socket, Tcp { flow, connection, path, options, .. }) = take_out(&mut engine, key);
        let snapshot = connection.export(now, &mut engine.wire);
        engine.kick();
        let lane = engine.lane();
        drop(engine);
        // If the agent has died, the TX ring is the only way left to tell the peer.
        if let Err(snapshot) = self.give_to_kernel(&socket, flow, &path, snapshot, options, reason)
            && let Ok(mut connection) = Connection::adopt(flow, &path, &snapshot, &options, now)
            && let Some(mut engine) = lane.lock()
        {
            connection.reset(&mut engine.wire);
            engine.kick();
        }
    }

    /// Ends a connection that has lost its agent.
    pub(super) fn wreck(&mut self, engine: &mut Engine, key: SlotKey) {
        let (socket, remains) = reset(engine, key);
        self.bury(&socket, remains, Errno::CONNRESET, Reason::AgentGone);
    }

    /// Ends a switch by a thaw. If that fails the socket is wrecked, and what the peer needs to know is returned.
    fn give_to_kernel(
        &mut self,
        socket: &Socket,
        flow: Flow,
        path: &Path,
        snapshot: Snapshot,
        options: Options,
        reason: Reason,
    ) -> Result<(), Box<Snapshot>> {
        let request = Request::Thaw { flow, snapshot, options };
        let answer = self.call(&request, &[]);
        let Request::Thaw { mut snapshot, .. } = request else { unreachable!("it was made above") };
        if let Err(refusal) = answer {
            process::explain(&refusal);
            self.bury(socket, Remains::new(flow, *path, &mut snapshot), Errno::CONNRESET, refusal.reason);
            return Err(Box::new(snapshot));
        }
        // The kernel's counts start anew, from what was queued.
        let written = (snapshot.unacknowledged.len() + snapshot.unsent.len()) as u64;
        let mut record = socket.record.lock();
        record.counts = Some(Counts { read: 0, written });
        record.proof = (reason == Reason::FirewallChanged)
            .then(|| Counts { read: snapshot.unread.len() as u64 + u64::from(snapshot.rcv_wnd), written });
        drop(record);
        settle_in_kernel(socket);
        Ok(())
    }
}

/// Decides what can be decided without the agent.
fn examine(socket: &Socket) -> Result<Progress, Reason> {
    let progress = progress(sys::borrow(socket.fd())).map_err(|_| Reason::UnseenUse)?;
    if !progress.established {
        return Err(if progress.read == 0 && progress.written <= 1 { Reason::NotConnected } else { Reason::Closing });
    }
    let record = socket.record.lock();
    // An active open counts its SYN.
    let agrees = |counts: Counts| counts.read == progress.read && progress.written.wrapping_sub(counts.written) <= 1;
    if !record.counts.is_none_or(agrees) {
        return Err(Reason::UnseenUse);
    }
    let acknowledged = || progress.written.saturating_sub(sys::output_queue(socket.fd()) as u64);
    if record.proof.is_some_and(|proof| progress.read <= proof.read && acknowledged() <= proof.written) {
        return Err(Reason::FirewallChanged);
    }
    policy::judge_distance(process::settings().profile, progress.round_trip)?;
    Ok(progress)
}

fn take_out(engine: &mut Engine, key: SlotKey) -> (Arc<Socket>, Tcp) {
    engine.slots[key].socket.place.set(Place::Switching);
    match engine.remove(key) {
        Slot { socket, kind: Kind::Tcp(tcp), .. } => (socket, *tcp),
        _ => unreachable!("a TCP socket has a TCP slot"),
    }
}

/// Takes a connection out of its lane, with a reset for the peer.
fn reset(engine: &mut Engine, key: SlotKey) -> (Arc<Socket>, Remains) {
    let (socket, mut tcp) = take_out(engine, key);
    tcp.connection.reset(&mut engine.wire);
    engine.kick();
    (socket, Remains::new(tcp.flow, tcp.path, &mut tcp.connection.export(now(), &mut engine.wire)))
}
