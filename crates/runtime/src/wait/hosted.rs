//! Waiting on an epoll set from inside another event loop, which does the sleeping.
//!
//! That loop watches two descriptors: the set's own, for the sockets in the kernel, and [`Hosted::alarms`], for the lanes.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{CreateFlags, create};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use sidelane_flow::Time;
use sidelane_ring::Sleep;

use super::epoll::Waiting;
use super::pause::{Limit, Spin, Wait, Woken};
use crate::os::bell::Bell;
use crate::os::clock::now;
use crate::os::sys::{self, Event};
use crate::setup::settings;
use crate::state::place::Place;
use crate::state::socket::{Epoll, Socket};
use crate::{runtime, thread};

/// Unless a setting says otherwise, a loop that has been idle for this long sleeps under any profile.
const LONGEST_SPIN: Duration = Duration::from_millis(10);
/// An eager receive would overrun a shorter spin.
const EAGER_FROM: Duration = Duration::from_micros(1);

/// The data of the alarms' events.
const RINGS: u64 = 0;
const BELL: u64 = 1;
const TIMER: u64 = 2;

/// The one waiter of a set. None of its calls blocks.
pub struct Hosted {
    epoll: Arc<Epoll>,
    alarms: OwnedFd,
    bell: Bell,
    timer: OwnedFd,
    timer_due: Time,
    /// The lanes' descriptors that are among the alarms. Each costs its frames' sender a wake-up, so none is there
    /// during a spin.
    armed: Vec<libc::pollfd>,
    /// `None` from the latest traffic until the spin that follows it.
    spin: Option<Spin>,
}

impl Hosted {
    /// A waiter for `epoll`.
    pub fn new(epoll: Arc<Epoll>) -> Result<Self, Errno> {
        let alarms = create(CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
        let (bell, bell_fd) = Bell::borrow().ok_or(Errno::MFILE)?;
        for (fd, data) in [(bell_fd, BELL), (timer.as_raw_fd(), TIMER)] {
            sys::epoll_ctl(alarms.as_raw_fd(), libc::EPOLL_CTL_ADD, fd, Event { events: libc::EPOLLIN as u32, data })?;
        }
        Ok(Self { epoll, alarms, bell, timer, timer_due: Time::NEVER, armed: Vec::new(), spin: None })
    }

    /// It becomes readable when a sleep must end.
    pub fn alarms(&self) -> BorrowedFd<'_> {
        self.alarms.as_fd()
    }

    /// The events of the sockets that are in the kernel.
    pub fn ask_kernel(&self, events: &mut [MaybeUninit<Event>]) -> Result<usize, Errno> {
        self.epoll.kernel.ask(|| sys::epoll_wait(self.epoll.kernel.fd(), events, None))
    }

    /// The events of the others. It spins for up to `span` until there is one.
    #[inline]
    pub fn ask_lanes(&self, events: &mut [MaybeUninit<Event>], span: Duration) -> usize {
        let began = now();
        let limit = Limit { deadline: began + span, mask: None };
        let mut wait = Wait::new(limit, began).resuming(Some(Spin { began, until: Time::NEVER }));
        loop {
            let lanes = self.epoll.lanes();
            wait.drive(lanes);
            let waiting = Waiting::for_lanes(&self.epoll);
            let count = self.epoll.harvest(events, None);
            if count > 0 || lanes.is_empty() || span.is_zero() {
                return count;
            }
            wait.refresh();
            if wait.pause(lanes, &waiting) != Woken::Lane {
                return 0;
            }
        }
    }

    /// The same without a spin, while a reader [spins](spin_on) on one of the sockets. A lone lane's frames are left to it.
    #[inline]
    pub fn ask_beside_reader(&self, events: &mut [MaybeUninit<Event>]) -> usize {
        match self.epoll.lanes().0.count_ones() {
            1 => self.epoll.harvest(events, None),
            _ => self.ask_lanes(events, Duration::ZERO),
        }
    }

    /// Notes traffic in a lane, after which the spin begins anew.
    pub fn note_traffic(&mut self) {
        self.spin = None;
    }

    /// Whether the loop should go on asking, rather than sleep.
    pub fn spins(&mut self) -> bool {
        if self.epoll.lanes().is_empty() {
            return false;
        }
        let (now, thread) = (now(), thread::current());
        let spin = self.spin.get_or_insert_with(|| {
            let latest = now + settings().spin.unwrap_or(LONGEST_SPIN);
            Spin { began: now, until: thread.spin_until(settings(), now).min(latest) }
        });
        if now >= spin.until && spin.until > spin.began {
            spin.began = spin.until;
            thread.spinning.borrow_mut().miss();
        }
        now < spin.until
    }

    /// Prepares for a sleep, and says whether that may begin. If so, [`Hosted::disarm`] must follow it.
    pub fn arm(&mut self) -> bool {
        let (runtime, seen, now) = (runtime::current(), changes(&self.epoll), now());
        runtime.serve_if_overdue(now);
        runtime.collect_lane();
        let mut due = Time::NEVER;
        for lane in runtime.lanes.among(self.epoll.lanes()) {
            due = due.min(lane.prepare_sleep(Sleep::InEpoll, &mut self.armed, now));
            // The loop may be busy, or not run at all. So it is no sleeper that the background thread could rely on.
            lane.after_sleep(&[], now);
        }
        // One that its lane closes meanwhile cannot be taken out again, so it may only ring once.
        let event = Event { events: (libc::EPOLLIN | libc::EPOLLONESHOT) as u32, data: RINGS };
        let tell = |operation, fd| sys::epoll_ctl(self.alarms.as_raw_fd(), operation, fd, event);
        let is_watched = self.armed.iter().all(|it| tell(libc::EPOLL_CTL_ADD, it.fd).is_ok());
        self.epoll.signal.enlist(&self.bell);
        if !is_watched || due <= now || self.epoll.has_events() || changes(&self.epoll) != seen {
            self.disarm();
            return false;
        }
        if due < self.timer_due {
            self.set_timer(due);
        }
        true
    }

    /// Ends a sleep.
    pub fn disarm(&mut self) {
        self.epoll.signal.delist(&self.bell);
        for libc::pollfd { fd, .. } in self.armed.drain(..) {
            let _ = sys::epoll_ctl(self.alarms.as_raw_fd(), libc::EPOLL_CTL_DEL, fd, Event::default());
        }
    }

    /// Follows the alarms' becoming readable.
    pub fn silence(&mut self) {
        let mut events = [MaybeUninit::uninit(); 16];
        let mut count = events.len();
        while count == events.len() {
            count = sys::epoll_wait(self.alarms.as_raw_fd(), &mut events, None).unwrap_or(0);
            for event in &events[..count] {
                // SAFETY: the kernel has written the first `count` events.
                match unsafe { event.assume_init() }.data {
                    BELL => self.bell.silence(),
                    TIMER => {
                        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
                        self.timer_due = Time::NEVER;
                    }
                    _ => {}
                }
            }
        }
    }

    /// Has the alarms ring within `span`, unless this is called again in the first half of that.
    pub fn remind(&mut self, span: Duration) {
        let now = now();
        if !(now + span / 2..=now + span).contains(&self.timer_due) {
            self.set_timer(now + span);
        }
    }

    fn set_timer(&mut self, due: Time) {
        // Zero would stop the timer.
        let after = due.since(now()).max(Duration::from_nanos(1));
        let value = Itimerspec { it_interval: Default::default(), it_value: after.try_into().unwrap_or_default() };
        if timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &value).is_ok() {
            self.timer_due = due;
        }
    }
}

impl Drop for Hosted {
    fn drop(&mut self) {
        self.epoll.signal.delist(&self.bell);
    }
}

/// A count that changes whenever the set's lanes may have something new to report.
#[inline]
fn changes(epoll: &Epoll) -> u32 {
    epoll.signal.count()
}

/// Whether a call on the socket would be served by a lane just now.
#[inline]
pub fn is_in_lane(socket: &Socket) -> bool {
    matches!(socket.place.get(), Place::Lane(..))
}

/// Repeats `receive`, which does not wait, until it gives something, `epoll` has news, or `span` has passed.
#[inline]
pub fn spin_on<R>(epoll: &Epoll, span: Duration, mut receive: impl FnMut() -> Option<R>) -> Option<R> {
    let (seen, until, thread) = (changes(epoll), now() + span, thread::current());
    thread.is_eager.set(span >= EAGER_FROM);
    let outcome = loop {
        let outcome = receive();
        if outcome.is_some() || changes(epoll) != seen || now() >= until {
            break outcome;
        }
    };
    thread.is_eager.set(false);
    outcome
}
