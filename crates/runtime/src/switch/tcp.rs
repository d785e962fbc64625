//! Moving a TCP connection.

use std::sync::Arc;

use rustix::io::Errno;
use sidelane_control::{Failure, FreezeError, Frozen, Promotion, Refusal, Request, ThawError, end_without_agent};
use sidelane_flow::Reason;
use sidelane_lane::ready;
use sidelane_linux::socket::{Progress, progress};
use sidelane_stack::{Connection, Trouble};

use super::grants::{self, Sponsor};
use super::link::Link;
use super::salvage::{bury, take_out};
use super::{pipes, timers};
use crate::lane::{Driver, Kind, SlotKey, Tcp};
use crate::os::clock::now;
use crate::os::sys;
use crate::policy;
use crate::setup::{self, settings};
use crate::state::head_start::HeadStart;
use crate::state::history::History;
use crate::state::membership::{self, settle_in_kernel};
use crate::state::place::Place;
use crate::state::record::Counts;
use crate::state::set::Member;
use crate::state::socket::Socket;
use crate::stats;

/// Promotes a connection that has been claimed.
pub(crate) fn promote(link: &mut Link, socket: &Arc<Socket>, sponsor: Sponsor) -> Result<(), Refusal> {
    let progress = examine(socket)?;
    let is_local = socket.record.lock().is_local(None);
    if is_local {
        match pipes::join(link, socket, sponsor) {
            Err(refusal) if refusal.reason == Reason::PathChanged => socket.record.lock().stays_local = Some(false),
            outcome => return outcome,
        }
    }
    match freeze(link, socket, &progress, sponsor) {
        Err(refusal) if refusal.reason == Reason::Loopback && !is_local => {
            socket.record.lock().stays_local = Some(true);
            pipes::join(link, socket, sponsor)
        }
        outcome => outcome,
    }
}

fn freeze(link: &mut Link, socket: &Arc<Socket>, progress: &Progress, sponsor: Sponsor) -> Result<(), Refusal> {
    membership::leave_kernel_sets(socket)?;
    let (Promotion { frozen, latch, checkpoint }, offer) = grants::offer(link, sponsor, |link, lanes| {
        match link.ask(|agent| agent.freeze(sys::borrow(socket.fd()), lanes)).ok_or(Reason::AgentGone)? {
            Ok(placed) => Ok(placed),
            Err(FreezeError::Intact(failure)) => {
                // A standby may have rebuilt the socket, whose counts then start anew.
                socket.record.lock().counts.take_if(|_| matches!(failure, Failure::Lost));
                Err(failure.into())
            }
            Err(FreezeError::Ended) => {
                bury(socket, Vec::new(), Some(Errno::CONNRESET), Reason::AgentGone);
                Err(Reason::AgentGone.into())
            }
        }
    })?;
    let Frozen { flow, path, ref snapshot, options } = frozen;
    socket.read_habits();
    socket.habits.set_timestamps(options.timestamps);
    let now = now();
    let mut record = socket.record.lock();
    record.history = Some(Box::new(History::at_freeze(record.history.as_deref(), progress, snapshot, now)));
    record.has_seen_loss = false;
    drop(record);
    let adopted = Connection::adopt_in(checkpoint, flow, &path, snapshot, &options, now).and_then(|connection| {
        let drops = sidelane_linux::socket::drops(sys::borrow(socket.fd()));
        let mut engine = offer.on(link, path.interface)?;
        let mut tcp = Tcp::new(flow, connection, path, options, latch, engine.checksums, now);
        tcp.drops = drops;
        engine.wire.address = path.source;
        let key = engine.insert(socket.clone(), Kind::Tcp(Box::new(tcp)), now).map_err(|_| Reason::NoMemory)?;
        socket.place.set(Place::Lane(engine.lane().index, key));
        membership::move_items(socket, engine.lane().set());
        engine.route(flow, key, now);
        engine.settle(now);
        // Bytes may have come since its sets last reported it.
        socket.publish(socket.readiness(), socket.readiness() & ready::IN);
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
    let (socket, Tcp { flow, mut connection, path, options, .. }) = take_out(&mut engine, key);
    if connection.trouble() == Some(Trouble::TimedOut) {
        connection.reset(&mut engine.wire);
        let unread = connection.export(now, &mut engine.wire).unread;
        engine.kick();
        drop(engine);
        if !matches!(link.ask_freezer(|agent| agent.call(&Request::Abandon(flow), &[])), Some(Ok(_))) {
            end_without_agent(sys::borrow(socket.fd()), &flow);
        }
        return bury(&socket, unread, Some(Errno::TIMEDOUT), reason);
    }
    let (is_timing, waited) = (connection.is_timing(now) && reason != Reason::Closing, connection.waited(now));
    let snapshot = connection.export(now, &mut engine.wire);
    let (silence, lead) = (snapshot.silence, snapshot.lead(&options));
    socket.record.lock().history.iter_mut().for_each(|history| history.note_thaw(&connection, lead, now));
    engine.kick();
    let lane = engine.lane();
    drop(engine);
    // Without an agent or a standby, the TX ring is the only way left to tell the peer.
    if let Err(remains) = give_to_kernel(link, &socket, Frozen { flow, path, snapshot, options })
        && let Ok(mut connection) = Connection::adopt(flow, &path, &remains.snapshot, &options, now)
        && let Some(mut engine) = lane.lock()
    {
        connection.reset(&mut engine.wire);
        engine.kick();
    } else if is_timing && let Some(head_start) = HeadStart::of(socket.fd(), &options, waited, (silence, lead), now) {
        timers::begin(link, &socket, head_start);
    }
}

/// Ends a switch by a thaw. If that fails the socket is wrecked, and what the peer needs to know is returned.
fn give_to_kernel(link: &mut Link, socket: &Socket, frozen: Frozen) -> Result<(), Box<Frozen>> {
    // The kernel's counts start anew, from what was queued.
    let written = (frozen.snapshot.unacknowledged.len() + frozen.snapshot.unsent.len()) as u64;
    let outcome = link.ask_freezer(|agent| agent.thaw(sys::borrow(socket.fd()), frozen));
    if let Err(ThawError { failure, mut remains }) = outcome.expect("a client is kept until its last thaw") {
        let refusal = failure.into();
        setup::explain(&refusal);
        bury(socket, std::mem::take(&mut remains.snapshot.unread), Some(Errno::CONNRESET), refusal.reason);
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
    // The agent would read the lowered options.
    timers::end_if(socket, |head_start| head_start.is_over(socket.fd(), now()))
        .map_or(Ok(()), |_| Err(Reason::Loss))?;
    let record = socket.record.lock();
    // An active open counts its SYN, and a thaw its lead.
    let agrees = |counts: Counts| counts.read == progress.read && progress.written.wrapping_sub(counts.written) <= 1;
    if !record.counts.is_none_or(agrees) {
        stats::note_detail(Reason::UnseenUse, "the kernel has counted bytes that no hook saw");
        return Err(Reason::UnseenUse);
    }
    // A thaw tells the kernel the round trip only in milliseconds.
    if record.history.is_none() {
        policy::judge_distance(settings().profile, progress.round_trip)?;
    }
    Ok(progress)
}
