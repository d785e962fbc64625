//! What the locks, the signals and a socket's place promise to threads that race.

use std::cell::UnsafeCell;
use std::os::fd::BorrowedFd;
use std::thread;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::bell::{Bell, Signal};
use crate::lock::{Mutex, Stripes};
use crate::place::{Place, Whereabouts};

/// Runs `work` on this many threads at once, and tells each its number.
fn race(threads: usize, work: impl Fn(usize) + Sync) {
    let work = &work;
    thread::scope(|scope| (0..threads).for_each(|number| _ = scope.spawn(move || work(number))));
}

#[test]
fn a_mutex_excludes_and_wakes_those_who_sleep_on_it() {
    let count = Mutex::new(0);
    race(3, |number| {
        for round in 0..6 {
            let mut guard = count.try_lock().unwrap_or_else(|| count.lock());
            let seen = *guard;
            // Once for longer than the others spin, so that they sleep.
            (0..if round == number { 2000 } else { 1 }).for_each(|_| thread::yield_now());
            *guard = seen + 1;
        }
    });
    assert_eq!(*count.lock(), 18);
}

#[test]
fn values_that_share_a_stripe_each_stay_whole() {
    static STRIPES: Stripes = Stripes::new();
    let values: Vec<_> = (0..=STRIPES.locks.len()).map(|_| STRIPES.guard(0)).collect();
    let sharing = [&values[0], &values[STRIPES.locks.len()]];
    race(3, |number| (number..number + 10).for_each(|round| *sharing[round % 2].lock() += 1));
    assert_eq!(sharing.map(|value| *value.lock()), [15, 15]);
}

/// Sleeps until `signal` has been raised `times` times, in the steps of the runtime's waits but without a timeout.
fn await_count(signal: &Signal, times: u32) {
    loop {
        let seen = signal.count();
        if seen >= times {
            return;
        }
        let (bell, fd) = Bell::borrow().expect("a bell");
        signal.enlist(&bell);
        if signal.count() == seen {
            let set = epoll::create(CreateFlags::CLOEXEC).unwrap();
            // SAFETY: a bell's descriptor is never closed.
            let fd = unsafe { BorrowedFd::borrow_raw(fd) };
            // Miri has only edge-triggered epoll. In a new set, that reports what `ppoll` would.
            epoll::add(&set, fd, EventData::new_u64(0), EventFlags::IN | EventFlags::ET).unwrap();
            epoll::wait(&set, spare_capacity(&mut Vec::with_capacity(1)), None).unwrap();
            bell.silence();
        }
        signal.delist(&bell);
    }
}

#[test]
fn no_raise_is_missed_by_threads_that_take_turns() {
    let signals = [Signal::new(), Signal::new()];
    race(2, |number| {
        for round in 0..40 {
            await_count(&signals[number], round + number as u32);
            signals[1 - number].raise();
        }
    });
    assert_eq!(signals.each_ref().map(Signal::count), [40, 40]);
}

#[test]
fn one_raise_wakes_every_sleeper_while_bells_change_hands() {
    let signal = Signal::new();
    race(3, |_| {
        for round in 1..=10 {
            signal.raise();
            await_count(&signal, 3 * round);
        }
    });
    assert_eq!(signal.count(), 30);
}

/// Stands for the kernel's socket, which visitors read and a switch rewrites. Miri reports any overlap as a data race.
struct Guarded(Whereabouts, UnsafeCell<u32>);

// SAFETY: this is the claim under test.
unsafe impl Sync for Guarded {}

#[test]
fn no_switch_overlaps_a_visit() {
    let socket = &Guarded(Whereabouts::default(), UnsafeCell::new(0));
    race(4, |number| {
        let (place, state) = (&socket.0, socket.1.get());
        for key in 0..10 {
            let is_switcher = number < 2;
            while !if is_switcher { place.claim() } else { place.arrive() } {
                thread::yield_now();
            }
            if is_switcher {
                // SAFETY: the claim has shut everyone else out.
                unsafe { *state += 1 };
                place.set(Place::Lane(number, key));
                assert!(matches!(place.get(), Place::Lane(lane, seen) if (lane, seen) == (number, key)));
                place.set(Place::Kernel);
            } else {
                // SAFETY: nothing is written during a visit.
                assert!(unsafe { *state } <= 20 && matches!(place.get(), Place::Kernel));
                place.depart();
            }
        }
    });
    // SAFETY: the threads have ended.
    assert_eq!(unsafe { *socket.1.get() }, 20);
    assert!(socket.0.claim(), "a visitor is still counted");
}
