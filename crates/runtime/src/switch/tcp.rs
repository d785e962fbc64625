//! Moving a TCP connection.

use std::sync::Arc;

use rustix::io::Errno;
use sidelane_control::{Failure, FreezeError, Frozen, Promotion, Refusal, Request, ThawError};
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_linux::socket::{Progress, progress};
use sidelane_stack::{Connection, Trouble};

use super::grants::{self, Sponsor};
use super::link::Link;
use super::salvage::{Remains, bury, reset, take_out};
use crate::lane::{Driver, Kind, SlotKey, Tcp};
use crate::os::clock::now;
use crate::os::sys;
use crate::policy;
use crate::setup::{self, settings};
use crate::state::membership::{self, settle_in_kernel};
use crate::state::place::Place;
use crate::state::record::Counts;
use crate::state::socket::Socket;

/// Promotes a connection that has been claimed.
pub(crate) fn freeze(link: &mut Link, socket: &Arc<Socket>, sponsor: Sponsor) -> Result<(), Refusal> {
    let progress = examine(socket)?;
    let (local, remote) = socket.local_address().zip(socket.peer_address()).ok_or(Reason::Closing)?;
    membership::leave_kernel_sets(socket)?;
    let (Promotion { frozen, latch, checkpoint }, offer) = grants::offer(link, sponsor, |link, lanes| {
        match link.ask(|agent| agent.freeze(sys::borrow(socket.fd()), lanes)).ok_or(Reason::AgentGone)? {
            Ok(placed) => Ok(placed),
            Err(FreezeError::Intact(failure)) => Err(failure.into()),
            Err(FreezeError::Ended) => {
                let remains = Remains::unknown(Flow::new(Protocol::Tcp, local, remote));
                bury(socket, remains, Errno::CONNRESET, Reason::AgentGone, link.stand_in());
                Err(Reason::AgentGone.into())
            }
        }
    })?;
    let Frozen { flow, path, ref snapshot, options } = frozen;
    socket.read_habits();
    socket.habits.set_timestamps(options.timestamps);
    let now = now();
    let adopted = Connection::adopt_in(checkpoint, flow, &path, snapshot, &options, now).and_then(|connection| {
        let drops = sidelane_linux::socket::drops(sys::borrow(socket.fd()));
        let mut engine = offer.on(link, path.interface)?;
        let mut tcp = Tcp::new(flow, connection, path, options, latch, engine.checksums, now);
        tcp.drops = drops;
        let queued = snapshot.unacknowledged.len() + snapshot.unsent.len();
        tcp.earlier = (progress.read + snapshot.unread.len() as u64, progress.written.saturating_sub(queued as u64));
        engine.wire.address = path.source;
        let key = engine.insert(socket.clone(), Kind::Tcp(Box::new(tcp)), now).map_err(|_| Reason::NoMemory)?;
        socket.place.set(Place::Lane(engine.lane().index, key));
        membership::move_items(socket, engine.lane().set());
        engine.route(flow, key, now);
        engine.settle(now);
        engine.lane().note_driven(now);
        Ok(())
    });
    if adopted.is_err() {
        let _ = give_to_kernel(link, socket, frozen);
        grants::return_strays(link, offer.lanes());
    }
    Ok(adopted?)
}

/// Hands back the connection at `key`.
pub(crate) fn thaw(link: &mut Link, mut engine: Driver, key: SlotKey, reason: Reason) {
    let now = now();
    engine.drain(now);
    if engine.slots[key].kind.tcp().connection.trouble() == Some(Trouble::TimedOut) {
        let (socket, remains) = reset(&mut engine, key);
        drop(engine);
        let _ = link.call(&Request::Abandon(remains.flow), &[]);
        return bury(&socket, remains, Errno::TIMEDOUT, reason, link.stand_in());
    }
    let (socket, Tcp { flow, mut connection, path, options, .. }) = take_out(&mut engine, key);
    let snapshot = connection.export(now, &mut engine.wire);
    engine.kick();
    let lane = engine.lane();
    drop(engine);
    // If the agent has died, the TX ring is the only way left to tell the peer.
    if let Err(remains) = give_to_kernel(link, &socket, Frozen { flow, path, snapshot, options })
        && let Ok(mut connection) = Connection::adopt(flow, &path, &remains.snapshot, &options, now)
        && let Some(mut engine) = lane.lock()
    {
        connection.reset(&mut engine.wire);
        engine.kick();
    }
}

/// Ends a switch by a thaw. If that fails the socket is wrecked, and what the peer needs to know is returned.
fn give_to_kernel(link: &mut Link, socket: &Socket, frozen: Frozen) -> Result<(), Box<Frozen>> {
    // The kernel's counts start anew, from what was queued.
    let written = (frozen.snapshot.unacknowledged.len() + frozen.snapshot.unsent.len()) as u64;
    let outcome = match link.is_up() {
        true => link.ask(|agent| agent.thaw(sys::borrow(socket.fd()), frozen)).expect("the link is up"),
        false => Err(ThawError { failure: Failure::Lost, remains: frozen.into() }),
    };
    if let Err(ThawError { failure, mut remains }) = outcome {
        let refusal = failure.into();
        setup::explain(&refusal);
        let lost = Remains::new(remains.flow, remains.path, &mut remains.snapshot);
        bury(socket, lost, Errno::CONNRESET, refusal.reason, link.stand_in());
        return Err(remains);
    }
    socket.record.lock().counts = Some(Counts { read: 0, written });
    settle_in_kernel(socket);
    Ok(())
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
    policy::judge_distance(settings().profile, progress.round_trip)?;
    Ok(progress)
}
