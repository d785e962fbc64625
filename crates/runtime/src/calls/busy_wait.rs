//! What a [held](super::held) receive does between its looks at the rings, and how it lets the lane go.

use std::io::IoSliceMut;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sidelane_flow::Time;
use sidelane_lane::{Direction, ready};

use super::general::receive_anyhow;
use super::transfer::{Begun, Blocked};
use crate::entry::{Entry, Stop, enter};
use crate::lane::{Driver, Engine, Kind, Lane, Miss, SlotKey};
use crate::os::clock::now;
use crate::setup::settings;
use crate::state::set::Member;
use crate::state::socket::Socket;
use crate::thread::Thread;
use crate::wait::pause::{Limit, Spin, Wait};
use sidelane_linux::received::Received;

/// Looks at the rings between two pauses. A frame that comes during a pause waits for its end.
const LOOKS: u32 = 256;
/// How long a spin goes on without the lock, once another thread has asked for that.
const ASIDE: Duration = Duration::from_millis(1);

/// The course of one receive that has found nothing waiting.
pub(super) struct BusyWait {
    lane: &'static Lane,
    thread: &'static Thread,
    flags: i32,
    began: Time,
    /// As the socket was when the call began.
    patience: Option<Duration>,
    /// `None` until it begins.
    spin: Option<Spin>,
    /// How often the next attempt looks at the rings.
    pub(super) looks: u32,
}

pub(super) enum Next {
    Attempt,
    /// There is nothing to read, and no time to wait.
    GiveUp,
    /// Spin without the lock until this time, or else go on along the general path.
    LetGo(Option<Time>),
}

/// What the general path made of a receive.
pub(super) type Ended = (Arc<Socket>, Result<Received, Stop>);

impl BusyWait {
    #[inline]
    pub(super) fn begin(
        engine: &mut Engine,
        key: SlotKey,
        lane: &'static Lane,
        thread: &'static Thread,
        flags: i32,
    ) -> Self {
        // A frame's lines take several times as long to come as the clock does to read.
        engine.fetch_ahead();
        let (began, patience) = (now(), engine.slots[key].socket.habits.patience(Direction::Receive, flags));
        engine.keep_up(began);
        lane.note_driven(began);
        Self { lane, thread, flags, began, patience, spin: None, looks: if thread.is_eager.get() { LOOKS } else { 1 } }
    }

    /// Does all that is due after an attempt.
    #[inline(never)]
    pub(super) fn pause(&mut self, engine: &mut Engine, key: SlotKey, miss: Miss) -> Next {
        let now = if self.spin.is_none() { self.began } else { now() };
        match miss {
            Miss::Unusual => return Next::LetGo(None),
            Miss::Other => _ = engine.drive(now, None),
            // A frame that has come only since the attempt is left for the next.
            Miss::Nothing => engine.do_duties(now),
        }
        if !self.is_quiet(engine, key, now) {
            return Next::LetGo(None);
        }
        self.lane.put_off_tick(engine, now);
        if self.patience == Some(Duration::ZERO) {
            return Next::GiveUp;
        }
        let spin = self.spin.get_or_insert_with(|| Spin { began: now, until: self.thread.spin_until(settings(), now) });
        let until = spin.until.min(Limit::counted_from(|| self.began, self.patience).deadline);
        if now >= until || self.thread.is_interrupted(0) {
            return Next::LetGo(None);
        }
        if !self.lane.is_undisturbed(now) || self.lane.requests.are_overdue(now) {
            return Next::LetGo(Some(until.min(now + ASIDE)));
        }
        if now >= engine.due() {
            engine.settle(now);
        }
        self.lane.note_driven(now);
        self.lane.note_spin();
        self.looks = LOOKS;
        Next::Attempt
    }

    /// Whether the socket has nothing to say.
    fn is_quiet(&self, engine: &mut Engine, key: SlotKey, now: Time) -> bool {
        if let Kind::Udp(udp) = &engine.slots[key].kind {
            if udp.is_latched(&engine.watch) {
                return false;
            }
            if self.thread.touched_aside.take() {
                engine.ask_kernel(key, now);
            }
        }
        let slot = &engine.slots[key];
        slot.socket.readiness() & ready::IN == 0 && slot.must_leave().is_none()
    }

    /// Follows [`Next::LetGo`]. Gives the lane again, with the socket at the same key, or the end of the call.
    #[inline(never)]
    pub(super) fn let_go(
        &mut self,
        engine: Driver,
        key: SlotKey,
        aside: Option<Time>,
        buffer: &mut [u8],
    ) -> ControlFlow<Ended, Driver> {
        let socket = engine.slots[key].socket.clone();
        let blocked = Blocked::on(&socket);
        let entry = if let Some(deadline) = aside {
            let mut wait = Wait::new(Limit { deadline, mask: None }, engine.now).resuming(self.spin);
            drop(engine);
            wait.pause(self.lane.set(), &blocked);
            self.looks = 1;
            match enter(&socket) {
                // The call must go on counting as a waiter of a socket that is being closed.
                Entry::Lane(mut engine, at)
                    if (engine.lane().index, at) == (self.lane.index, key) && !socket.pinned.load(SeqCst) =>
                {
                    engine.now = engine.now.max(wait.now);
                    return Continue(engine);
                }
                entry => entry,
            }
        } else {
            Entry::Lane(engine, key)
        };
        let outcome = receive_anyhow(
            &socket,
            &mut [IoSliceMut::new(buffer)],
            self.flags,
            Some(Begun { entry, since: self.began, patience: self.patience, spin: self.spin }),
        );
        drop(blocked);
        Break((socket, outcome))
    }
}
