//! Leaving a member's datagrams to the kernel for a while, as a new program inherits it.
//!
//! That program may read the socket, so one whose lane holds a datagram must be handed back, which takes the agent 0.3 ms.
//! The sooner a latch is closed, the fewer those are.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sidelane_flow::{Protocol, Time};

use super::link::Link;
use super::salvage;
use crate::lane::{Kind, Slot};
use crate::os::clock::now;
use crate::state::place::Place;
use crate::state::socket::Socket;

/// How long a paused member stays one. The agent does not hear of the joins that another process makes on its socket.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How long a forked child is expected to take to execute a program.
const UNTIL_EXEC: Duration = Duration::from_millis(20);

/// Leaves the next datagrams of the members among `sockets` to the kernel, for a process that is being started. That takes no
/// word with the agent, and a program may have thousands. Returns the sockets that must be handed back instead.
pub(super) fn pause<'a>(link: &Link, sockets: &'a [Arc<Socket>]) -> Vec<&'a Arc<Socket>> {
    let (mut members, mut rest) = (Vec::new(), Vec::new());
    for socket in sockets {
        match socket.place.get() {
            Place::Lane(lane, key) if socket.protocol() == Protocol::Udp => members.push((lane, key, socket)),
            _ => rest.push(socket),
        }
    }
    members.sort_by_key(|(lane, ..)| *lane);
    for members in members.chunk_by(|one, next| one.0 == next.0) {
        let Some(mut engine) = link.lanes.all[members[0].0].lock() else { continue };
        // Each datagram that comes before its latch is closed costs a hand-back.
        let core = &mut engine.core;
        members.iter().for_each(|(_, key, _)| core.slots[*key].kind.udp().close_latch(&core.watch));
        members.iter().for_each(|(_, key, _)| _ = salvage::await_copies(&mut engine, *key));
        let now = now();
        engine.drain(now);
        for &(_, key, socket) in members {
            let udp = engine.slots[key].kind.udp();
            // What it sends or has not read would have to be kept in order with what the other process does.
            match udp.is_member() && udp.peers.is_empty() && udp.queue.is_empty() {
                true => _ = udp.paused_since.get_or_insert(now),
                false => rest.push(socket),
            }
        }
    }
    rest
}

fn would_pause(slot: &Slot) -> bool {
    matches!(&slot.kind, Kind::Udp(udp) if udp.is_member() && udp.paused_since.is_none())
        && slot.socket.is_inherited.load(Relaxed)
}

/// Closes the latches that a forked child's exec would, as its parent may not read until then. Each opens again when the
/// parent has read from the kernel, or at [`end_wait_for_exec`].
pub(crate) fn expect_exec(link: &mut Link) {
    for mut engine in link.lanes.drivers(link.lanes.with_rings()) {
        let core = &mut engine.core;
        for key in core.slots.select(would_pause) {
            core.slots[key].kind.udp().close_latch(&core.watch);
            link.exec_due = now() + UNTIL_EXEC;
        }
    }
}

/// Opens those latches if it is time, so that a quiet group's next datagram is not the one to do it. Returns when it will be.
pub(crate) fn end_wait_for_exec(link: &mut Link, now: Time) -> Time {
    if now >= link.exec_due {
        link.exec_due = Time::NEVER;
        for lane in link.lanes.among(link.lanes.with_rings()) {
            let keys = lane.lock().map(|engine| engine.slots.select(would_pause)).unwrap_or_default();
            // Each takes a system call, and the lane's reader must not wait for them all.
            for keys in keys.chunks(32) {
                let Some(mut engine) = lane.lock() else { break };
                engine.drain(now);
                keys.iter().for_each(|key| engine.ask_kernel(*key, now));
            }
        }
    }
    link.exec_due
}
