//! How the background thread comes by a lane's descriptors.
//!
//! A new descriptor takes the lowest free number, if only for a moment, and the program may be counting on that
//! number. So the background thread makes and receives none. It has the agent send them to a socket of their own,
//! from which the next of the program's threads to enter the runtime collects them. That takes tens of microseconds,
//! and the rest of opening a lane about a millisecond.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use sidelane_control::{Channel, Client, Failure, LaneId, Owner};
use sidelane_flow::{Reason, Time};
use sidelane_ring::{Descriptors, Grant};

use crate::lane::Side;
use crate::os::clock::now;
use crate::os::lock::Mutex;
use crate::os::private::PrivateFd;
use crate::os::sys;
use crate::state::kernel_set::{KNOCKER, knocker_of};

pub(crate) struct Delivery {
    pub(crate) state: Mutex<State>,
    is_provided: AtomicBool,
    /// Whether descriptors wait to be collected.
    is_waiting: AtomicBool,
    collected_at: AtomicU64,
}

#[derive(Default)]
pub(crate) struct State {
    /// The end that they are collected from, and the one that they are sent to.
    ends: Option<(Channel<PrivateFd>, PrivateFd)>,
    order: Option<Order>,
}

/// A lane that the agent has granted, and that is not yet mapped.
pub(super) struct Order {
    pub(super) id: LaneId,
    pub(super) grant: Grant,
    pub(super) shard: u32,
    /// `None` until they are collected, and if they did not fit under the limit on open files.
    pub(super) fds: Option<(Descriptors<PrivateFd>, Side)>,
}

impl Delivery {
    pub(crate) fn new() -> Self {
        let (is_provided, is_waiting, collected_at) = Default::default();
        Self { state: Mutex::new(State::default()), is_provided, is_waiting, collected_at }
    }

    /// Makes the descriptors that the background thread needs before it has a lane. For a thread of the program's.
    pub(crate) fn provide(&self) {
        if self.is_provided.load(Relaxed) {
            return;
        }
        knocker_of(&mut KNOCKER.lock());
        let mut state = self.state.lock();
        if state.ends.is_none() {
            let pair = socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
            state.ends = pair.ok().map(|(from, to)| (Channel::new(PrivateFd::new(from)), PrivateFd::new(to)));
        }
        self.is_provided.store(state.ends.is_some(), Relaxed);
    }

    /// Has the agent send a lane, unless one is on its way.
    pub(super) fn order(&self, agent: &mut Client<impl Owner>, interface: u32, shard: u32) -> Result<(), Failure> {
        let mut state = self.state.lock();
        if state.order.is_some() {
            return Ok(());
        }
        // The lock is not held while the agent works, and the caller holds the link.
        let to = sys::borrow(state.ends.as_ref().ok_or(Reason::NoDescriptors)?.1.number());
        drop(state);
        let (id, grant, _) = agent.order_lane(interface, Some(to))?;
        state = self.state.lock();
        state.order = Some(Order { id, grant, shard, fds: None });
        self.is_waiting.store(true, SeqCst);
        Ok(())
    }

    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_waiting.load(Relaxed)
    }

    pub(super) fn collected_at(&self) -> Time {
        Time(self.collected_at.load(Relaxed))
    }

    /// Receives the descriptors that wait, if any. For a thread of the program's.
    #[cold]
    pub(crate) fn collect(&self) {
        let State { ends: Some((from, _)), order: Some(order) } = &mut *self.state.lock() else { return };
        if self.is_waiting() {
            let fds = from.receive::<()>().ok().flatten().map(|((), fds)| fds);
            order.fds = fds.and_then(|fds| Some((Descriptors::new(fds, PrivateFd::new).ok()?, Side::new().ok()?)));
            self.collected_at.store(now().0, Relaxed);
            self.is_waiting.store(false, SeqCst);
        }
    }

    /// The lane, once it has been collected.
    pub(super) fn take(&self) -> Option<Order> {
        self.state.lock().order.take_if(|_| !self.is_waiting())
    }

    /// Lets go of the lane that is on its way, if any. Descriptors in flight would keep its queues bound.
    pub(super) fn cancel(&self) -> Option<LaneId> {
        let mut state = self.state.lock();
        let order = state.order.take()?;
        state.ends = None;
        self.is_provided.store(false, Relaxed);
        self.is_waiting.store(false, SeqCst);
        Some(order.id)
    }
}
