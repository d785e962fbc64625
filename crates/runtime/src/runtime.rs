//! The one value that holds a process's lanes, its link to the agent and its promotions.
//!
//! The child of a fork has no use for any of that. It makes a new value, and never touches its copy of the parent's.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::time::Duration;

use sidelane_flow::{Reason, Time};

use crate::gate::{Epoch, Gate};
use crate::lane::Lanes;
use crate::os::clock::{self, now};
use crate::policy::Purse;
use crate::setup::hooks;
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::switch::delivery::Delivery;
use crate::switch::grants::{self, Sponsor};
use crate::switch::link::{Link, LinkLock};
use crate::switch::queue::{ATTACH_PATIENCE, Queue};
use crate::switch::{chores, moves};
use crate::thread;

/// How often a caller that waits for its interface asks.
const ATTACH_POLL: Duration = Duration::from_millis(1);

/// No value that this has pointed to is ever freed.
static CURRENT: AtomicPtr<Runtime> = AtomicPtr::new(std::ptr::null_mut());

pub(crate) struct Runtime {
    pub(crate) lanes: &'static Lanes,
    pub(crate) gate: &'static Gate,
    pub(crate) delivery: &'static Delivery,
    pub(crate) link: LinkLock,
    pub(crate) queue: Queue,
    pub(crate) background: Background,
    /// Whether all is done that must be before a promotion.
    is_prepared: AtomicBool,
}

/// The life of the background thread.
#[derive(Default)]
pub(crate) struct Background {
    pub(crate) is_running: AtomicBool,
    /// The threads that are starting it.
    pub(crate) starters: AtomicU32,
    /// Whether it must not end for idleness, because it could not be started again.
    pub(crate) is_kept: AtomicBool,
}

/// This process's runtime.
#[inline(always)]
pub(crate) fn current() -> &'static Runtime {
    // SAFETY: the pointer is null, or to a value that has been leaked.
    unsafe { CURRENT.load(Acquire).as_ref() }.unwrap_or_else(first)
}

/// The same, if it has needed one. This does not allocate.
#[inline(always)]
pub(crate) fn existing() -> Option<&'static Runtime> {
    (!CURRENT.load(Relaxed).is_null()).then(current)
}

#[cold]
fn first() -> &'static Runtime {
    let fresh = std::ptr::from_ref(Runtime::leaked(Epoch::FIRST, Purse::default())).cast_mut();
    let _ = CURRENT.compare_exchange(std::ptr::null_mut(), fresh, AcqRel, Acquire);
    current()
}

impl Runtime {
    fn leaked(epoch: Epoch, purse: Purse) -> &'static Self {
        let (lanes, gate) = (&*Box::leak(Box::new(Lanes::new(purse))), &*Box::leak(Box::new(Gate::new(epoch))));
        let delivery = &*Box::leak(Box::new(Delivery::new()));
        let (link, queue) = (LinkLock::new(Link::new(lanes, gate, delivery)), Queue::new());
        Box::leak(Box::new(Self {
            lanes,
            gate,
            delivery,
            link,
            queue,
            background: Background::default(),
            is_prepared: false.into(),
        }))
    }

    /// Gives the child of a fork a runtime in the place of this one, which was its parent's.
    pub(crate) fn succeed(&self) -> &'static Self {
        let heir = Self::leaked(self.gate.latest(), Purse::of_child(now()));
        heir.is_prepared.store(self.is_prepared.load(Relaxed), Relaxed);
        let (mut parents, mut link) = (self.link.lock(), heir.link.lock());
        (link.admission, link.forbidden) = (parents.bequest.take(), parents.forbidden);
        (hooks().note_lanes)(false);
        CURRENT.store(std::ptr::from_ref(heir).cast_mut(), Release);
        heir
    }

    /// Wakes the background thread.
    pub(crate) fn wake(&self) {
        self.lanes.requests.signal.raise();
    }

    pub(crate) fn prepare(&self) {
        if !self.is_prepared.load(Relaxed) {
            (hooks().prepare)();
            self.look_for_unseen_use();
            self.is_prepared.store(true, Relaxed);
        }
    }

    pub(crate) fn look_for_unseen_use(&self) {
        if let Some(reason) = (hooks().find_unseen_use)() {
            (hooks().explain)(&reason.into());
            self.forbid(reason);
        }
    }

    /// Hands every socket back, and promotes none from now on.
    pub(crate) fn forbid(&self, reason: Reason) {
        moves::forbid(&mut self.link.lock(), reason);
    }

    /// Promotes a connection, or a UDP socket's flow with `peer`, to a lane of the sponsor's. A refusal is noted in the
    /// socket's record. The error is `None`, and nothing is noted, if it only lacks a lane that the sponsor does not open.
    /// The second answer is whether the background thread is needed.
    pub(crate) fn promote(
        &self,
        socket: &Arc<Socket>,
        peer: Option<SocketAddr>,
        sponsor: Sponsor,
        awaits_interface: bool,
    ) -> (Result<(), Option<Reason>>, bool) {
        self.prepare();
        let give_up = now() + ATTACH_PATIENCE;
        loop {
            let mut guard = self.link.lock();
            let link = &mut *guard;
            let outcome = link.admit().and_then(|()| {
                chores::read_notices(link);
                self.collect_lane();
                grants::unpack(link);
                moves::promote(link, socket, peer, sponsor)
            });
            if link.wanted.take().is_some() {
                self.lanes.are_at_hand.store(true, Relaxed);
                return (Err(None), link.needs_tending());
            }
            let is_attaching = outcome.as_ref().is_err_and(|refusal| refusal.reason == Reason::Attaching);
            if !(is_attaching && awaits_interface) || now() >= give_up {
                let outcome = outcome.inspect_err(|refusal| moves::note_refusal(link, socket, peer, refusal));
                return (outcome.map_err(|refusal| Some(refusal.reason)), link.needs_tending());
            }
            drop(guard);
            clock::sleep(ATTACH_POLL);
        }
    }

    /// Puts a socket in the kernel, and keeps it there if `reason` is lasting.
    pub(crate) fn hand_back(&self, socket: &Socket, reason: Reason) {
        if reason.is_lasting() {
            socket.refuse(reason);
        }
        if !matches!(socket.place.get(), Place::Kernel | Place::Wrecked) {
            moves::hand_back(&mut self.link.lock(), socket, reason);
        }
    }

    /// Follows a lane's request to be rid of a socket.
    #[cold]
    pub(crate) fn let_go(&self, socket: &Socket, reason: Reason) {
        moves::let_go(&mut self.link.lock(), socket, reason);
    }

    /// Hands a socket back because another process is about to use it.
    pub(crate) fn displace(&self, socket: &Arc<Socket>) {
        if !matches!(socket.place.get(), Place::Kernel | Place::Wrecked) {
            moves::displace(&mut self.link.lock(), socket);
        }
    }

    /// Whether no process has been started that may hold the socket too.
    pub(crate) fn has_alone(&self, socket: &Socket) -> bool {
        socket.record.lock().alone_in == self.gate.latest()
    }

    /// Receives the descriptors of a lane that the background thread has ordered, unless this is that thread.
    #[inline]
    pub(crate) fn collect_lane(&self) {
        if self.delivery.is_waiting() && !thread::current().is_background.get() {
            self.delivery.collect();
            self.wake();
        }
    }

    /// Serves the lanes' requests if they are overdue, unless another thread is at the link. The caller holds no lock.
    #[inline]
    pub(crate) fn serve_if_overdue(&self, now: Time) {
        if self.lanes.requests.are_overdue(now)
            && let Some(mut link) = self.link.mutex.try_lock()
        {
            chores::serve_lanes(&mut link);
        }
    }
}
