//! Handlers, masks and ways to send a signal.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

use libc::{sighandler_t, sigset_t};

use super::{Fd, Plain, done};

static CAUGHT: AtomicUsize = AtomicUsize::new(0);
static CODE: AtomicI32 = AtomicI32::new(0);
static VOICE: AtomicI32 = AtomicI32::new(-1);

extern "C" fn plain_handler(_: c_int) {
    CAUGHT.fetch_add(1, SeqCst);
    if let voice @ 0.. = VOICE.load(SeqCst) {
        // SAFETY: errno is the thread's own, and `send` may be called in a handler.
        unsafe {
            let errno = *libc::__errno_location();
            let _ = Fd(voice).send(b"!", 0);
            *libc::__errno_location() = errno;
        }
    }
}

extern "C" fn informed_handler(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: a handler with `SA_SIGINFO` is given the signal's details.
    CODE.store(unsafe { (*info).si_code }, SeqCst);
    plain_handler(signal);
}

fn handler_for(flags: c_int) -> sighandler_t {
    (if flags & libc::SA_SIGINFO == 0 { plain_handler as *const () } else { informed_handler as *const () }) as _
}

fn install(signal: c_int, handler: sighandler_t, flags: c_int) {
    let action = libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..Plain::zeroed() };
    // SAFETY: the handler fits the flags, and does only what a handler may.
    done(unsafe { libc::sigaction(signal, &action, ptr::null_mut()) }).unwrap();
}

/// Counts `signal` from now on.
pub fn catch(signal: c_int, flags: c_int) {
    install(signal, handler_for(flags), flags);
}

/// The same by `signal`, which implies `SA_RESTART`.
pub fn catch_the_old_way(signal: c_int) {
    // SAFETY: the handler does only what a handler may.
    assert_ne!(unsafe { libc::signal(signal, handler_for(0)) }, libc::SIG_ERR);
}

pub fn restore_default(signal: c_int) {
    install(signal, libc::SIG_DFL, 0);
}

/// The handler that `sigaction` reports, and its flags.
pub fn disposition(signal: c_int) -> (&'static str, c_int) {
    let mut action = libc::sigaction::zeroed();
    // SAFETY: the action is ours.
    done(unsafe { libc::sigaction(signal, ptr::null(), &mut action) }).unwrap();
    let name = match action.sa_sigaction {
        libc::SIG_DFL => "default",
        libc::SIG_IGN => "ignored",
        handler if handler == handler_for(action.sa_flags) => "ours",
        _ => "another's",
    };
    (name, action.sa_flags & (libc::SA_RESTART | libc::SA_SIGINFO | libc::SA_RESETHAND | libc::SA_NODEFER))
}

/// Makes the handler send one byte on `socket`.
pub fn speak_in_handler(socket: Fd) {
    VOICE.store(socket.0, SeqCst);
}

/// How often a handler has run since the last call.
pub fn caught() -> usize {
    CAUGHT.swap(0, SeqCst)
}

/// The `si_code` that a handler saw last.
pub fn last_code() -> c_int {
    CODE.load(SeqCst)
}

pub fn set_of(signals: &[c_int]) -> sigset_t {
    let mut set = sigset_t::zeroed();
    for &signal in signals {
        // SAFETY: the set is ours.
        unsafe { libc::sigaddset(&mut set, signal) };
    }
    set
}

/// Makes `signals` the thread's mask, and returns the one before.
pub fn mask(signals: &[c_int]) -> Vec<c_int> {
    let mut before = sigset_t::zeroed();
    // SAFETY: both sets are ours.
    unsafe {
        libc::pthread_sigmask(libc::SIG_SETMASK, &set_of(signals), &mut before);
        (1..32).filter(|&signal| libc::sigismember(&before, signal) == 1).collect()
    }
}

/// A function that sends `signal` to the thread that called this, which must outlive it.
pub fn aimed_here(signal: c_int) -> impl Fn() + Copy + Send {
    // SAFETY: it has no precondition.
    let thread = unsafe { libc::pthread_self() };
    // SAFETY: the cases aim at the main thread.
    move || assert_eq!(unsafe { libc::pthread_kill(thread, signal) }, 0)
}

/// Sends `signal` to the process.
pub fn kill(signal: c_int) {
    // SAFETY: no memory is passed.
    done(unsafe { libc::kill(libc::getpid(), signal) }).unwrap();
}

/// Sends `SIGALRM` to the process every `microseconds`, or no longer if that is 0.
pub fn tick(microseconds: i64) {
    let period = libc::timeval { tv_sec: 0, tv_usec: microseconds };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the timer outlives the call.
    done(unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, ptr::null_mut()) }).unwrap();
}
