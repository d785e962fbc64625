//! Making a UDP socket a member, whose lane gets copies of its groups' datagrams, and ending that.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_control::{Refusal, Reply, Request};
use sidelane_flow::{Protocol, Reason};
use sidelane_linux::repair;

use super::grants::Sponsor;
use super::link::Link;
use super::{salvage, udp};
use crate::lane::{Driver, SlotKey};
use crate::os::clock::now;
use crate::os::sys;
use crate::state::membership;
use crate::state::place::Place;
use crate::state::registration::Registration;
use crate::state::socket::Socket;

/// The socket's lane and slot, if it is a member.
fn of_member(link: &Link, socket: &Socket) -> Option<(Driver, SlotKey)> {
    let (Place::Lane(lane, key), Protocol::Udp) = (socket.place.get(), socket.protocol()) else { return None };
    let mut engine = link.lanes.all[lane].lock()?;
    engine.slots[key].kind.udp().is_member().then_some((engine, key))
}

/// Whether the socket is a member that is not paused.
pub(super) fn is_served(link: &Link, socket: &Socket) -> bool {
    of_member(link, socket).is_some_and(|(mut engine, key)| engine.slots[key].kind.udp().paused_since.is_none())
}

fn known_groups(socket: &Socket) -> Option<Vec<IpAddr>> {
    socket.record.lock().groups.as_ref().map(|groups| groups.iter().copied().collect())
}

/// Makes a member of a socket that is in a lane or has been claimed. It gets nothing until it [begins](begin).
pub(super) fn subscribe(link: &mut Link, socket: &Arc<Socket>, sponsor: Sponsor) -> Result<(), Refusal> {
    if of_member(link, socket).is_some() {
        return Ok(());
    }
    let groups = known_groups(socket);
    let request = |latch, lanes| Request::Subscribe { groups: groups.clone(), latch, lanes };
    let had_filter = repair::is_filtered(sys::borrow(socket.fd()));
    // An agent that was lost may have got as far as the filter.
    let undo = |_: &Refusal| _ = (!had_filter).then(|| salvage::unfilter(socket));
    let is_claimed = matches!(socket.place.get(), Place::Switching);
    is_claimed.then(|| socket.read_habits());
    // An event loop may have hundreds of members, and the agent is at its busiest when they begin. So the kernel goes on
    // reporting this one and giving up its datagrams until the answer has come. But a one-shot may put the switch off, and
    // the agent is then not asked in vain, except for the first lane.
    let has_one_shot = || socket.record.lock().registrations.iter().any(Registration::is_opaque);
    let admits = is_claimed && (link.granted.is_empty() || !has_one_shot());
    (is_claimed && !admits).then(|| membership::leave_kernel_sets(socket)).transpose()?;
    let mut ask = || udp::ask_for(link, socket, sponsor, request);
    let answer = if admits { socket.place.admitting(ask) } else { ask() };
    let (reply, engine, key) = answer.inspect_err(undo)?;
    let Reply::Subscribed { latch, options, .. } = reply else { return Err(Reason::PathChanged.into()) };
    // A visitor may need the lane before it leaves.
    let lane = engine.lane();
    drop(engine);
    let left = match admits {
        true if socket.place.await_visitors() => membership::leave_kernel_sets(socket),
        true => Err(Reason::InUse),
        false => Ok(()),
    };
    let mut engine = lane.lock().expect("a lane is closed only by the holder of the link");
    let key = match left.and_then(|()| udp::take_in(&mut engine, socket, key, &options).or(Err(Reason::NoDescriptors)))
    {
        Ok(key) => key,
        Err(reason) => {
            let lane = engine.id;
            drop(engine);
            salvage::unfilter(socket);
            link.call(&Request::Unsubscribe(lane, latch), &[])?;
            return Err(reason.into());
        }
    };
    let core = &mut engine.core;
    core.subscribe(key, latch);
    admits.then(|| core.slots[key].kind.udp().doubt_latch(&core.watch));
    udp::settle_in(&mut engine, socket, key);
    Ok(())
}

/// Has a new or a paused member get all its groups.
pub(super) fn begin(link: &mut Link, socket: &Socket) -> Result<(), Refusal> {
    of_member(link, socket).into_iter().for_each(|(mut engine, key)| engine.slots[key].kind.udp().paused_since = None);
    socket.is_inherited.store(socket.stays_open(), Relaxed);
    regroup(link, socket, known_groups(socket)).map(drop)
}

/// Has the agent read what a member wants of these groups, or of any. Returns false if the socket is no member.
pub(crate) fn regroup(link: &mut Link, socket: &Socket, groups: Option<Vec<IpAddr>>) -> Result<bool, Refusal> {
    let Some((mut engine, key)) = of_member(link, socket) else { return Ok(false) };
    let lane = engine.lane();
    // The kernel may have some of a new group's datagrams on their way, and those come first.
    udp::hold_latch(&mut engine, key);
    drop(engine);
    let answer = link.call(&Request::Regroup(groups), &[sys::borrow(socket.fd())]);
    let mut engine = lane.lock().ok_or(Reason::AgentGone)?;
    engine.slots[key].kind.udp().is_steering = false;
    if let Err(refusal) = answer {
        udp::let_go(link, engine, key, refusal.reason);
        return Err(refusal);
    }
    engine.drain(now());
    engine.ask_kernel(key, now());
    Ok(true)
}
