//! What multicast needs the link for: changing a membership, and looking at a socket that must be left alone meanwhile.

use std::sync::Arc;

use sidelane_control::Refusal;
use sidelane_flow::Reason;

use super::link::{LINK, Link};
use super::settle_in_kernel;
use crate::process;
use crate::socket::{Party, Place, Socket};

/// Makes a `change` after which the kernel may treat some of the socket's flows differently. They go back to the kernel
/// first, and must be carried by it again before they are steered. The socket's other flows stay in their lane.
pub(crate) fn revise<R>(socket: &Socket, is_affected: impl Fn(&Party) -> bool, change: impl FnOnce() -> R) -> R {
    let mut link = LINK.lock();
    if let Place::Lane(lane, key) = socket.place.get()
        && let Some(mut engine) = lane.lock()
    {
        let flows: Vec<_> = engine.slots[key].kind.udp().flows().filter(|flow| is_affected(&Party::of(flow))).collect();
        if !flows.is_empty() {
            link.unsteer(engine, key, flows, Reason::UnusualCall);
        }
    }
    if let Some(candidates) = &mut socket.record.lock().candidates {
        candidates.forget(is_affected);
    }
    change()
}

/// Calls `look` on a socket in the kernel, while no other thread or process can make a call on it. Gives `None`
/// rather than wait for another flow's switch.
pub(crate) fn exclusively<R>(socket: &Arc<Socket>, look: impl FnOnce() -> R) -> Option<Result<R, Refusal>> {
    process::prepare_for_promotion();
    let mut link = LINK.try_lock()?;
    let outcome = link.with_claim(socket, look);
    // It is the background thread that hears when a forked socket is ours alone.
    let needs_tending = outcome.is_err() && link.needs_tending();
    drop(link);
    if needs_tending {
        crate::background::start();
    }
    Some(outcome)
}

impl Link {
    fn with_claim<R>(&mut self, socket: &Arc<Socket>, look: impl FnOnce() -> R) -> Result<R, Refusal> {
        process::obstacle().map_or(Ok(()), Err)?;
        self.connect()?;
        if !socket.place.claim() {
            return Err(Reason::InUse.into());
        }
        let outcome = self.check(socket).map(|()| look());
        settle_in_kernel(socket);
        outcome
    }
}
