//! The program's signal handlers, run through a trampoline that puts them off while their thread is inside.
//!
//! To put a signal off, the trampoline blocks it and queues it again with its own `siginfo`. The way out unblocks it,
//! so the kernel delivers it for real, with the mask and on the stack that the program asked for.
//!
//! Once a socket has been promoted, a signal whose default is to kill gets the trampoline too. It hands every socket
//! back first, so that queued data is delivered as it would have been.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};

use libc::{SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, sigaction, siginfo_t};
use sidelane_flow::Reason;
use sidelane_runtime::{RawLock, process, thread};
use syscalls::{Sysno, syscall};

use crate::delivery::{LAST, bit, change_mask, exchange};
use crate::inside::{self, Side};

/// The flags that the kernel's action does not share with the program's.
const EMULATED: c_int = SA_SIGINFO | SA_RESETHAND;

/// What the program believes to be installed.
struct Action {
    handler: AtomicUsize,
    flags: AtomicI32,
}

static ACTIONS: [Action; LAST as usize + 1] =
    [const { Action { handler: AtomicUsize::new(SIG_DFL), flags: AtomicI32::new(0) } }; LAST as usize + 1];
/// Makes a change to both actions one step.
pub static LOCK: RawLock = RawLock::new();
static GUARDS_DEFAULTS: AtomicBool = AtomicBool::new(false);

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

fn trampoline_address() -> usize {
    trampoline as Handler as usize
}

/// Whether the default action gets the trampoline.
fn is_guarded(signal: c_int) -> bool {
    use libc::{SIGCHLD, SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH};
    GUARDS_DEFAULTS.load(Relaxed)
        && ![SIGCHLD, SIGCONT, SIGKILL, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU, SIGURG, SIGWINCH].contains(&signal)
}

fn locked<R>(work: impl FnOnce() -> R) -> R {
    LOCK.acquire();
    let result = work();
    // SAFETY: it was taken above.
    unsafe { LOCK.release() };
    result
}

/// `sigaction`, for use inside. It fails only for a signal that cannot have that action.
pub fn replace(signal: c_int, new: Option<&sigaction>) -> Option<sigaction> {
    locked(|| replace_unlocked(signal, new))
}

fn replace_unlocked(signal: c_int, new: Option<&sigaction>) -> Option<sigaction> {
    let action = ACTIONS.get(signal as usize)?;
    let (handler, flags) = (action.handler.load(SeqCst), action.flags.load(SeqCst));
    let is_wrapped = |new: &&sigaction| match new.sa_sigaction {
        SIG_DFL => is_guarded(signal),
        other => other != SIG_IGN && other != trampoline_address(),
    };
    let wrapped = new.filter(is_wrapped).map(|new| {
        action.handler.store(new.sa_sigaction, SeqCst);
        action.flags.store(new.sa_flags, SeqCst);
        sigaction { sa_sigaction: trampoline_address(), sa_flags: new.sa_flags & !EMULATED | SA_SIGINFO, ..*new }
    });
    let old = exchange(signal, wrapped.as_ref().or(new))?;
    Some(match old.sa_sigaction == trampoline_address() {
        true => sigaction { sa_sigaction: handler, sa_flags: old.sa_flags & !EMULATED | flags & EMULATED, ..old },
        false => old,
    })
}

/// Puts the trampoline in front of an action that was installed without [`replace`]. For use inside.
pub fn wrap(signal: c_int) {
    let is_bare = |action: &sigaction| ![SIG_IGN, trampoline_address()].contains(&action.sa_sigaction);
    // Setting the default action again would discard a pending signal that is ignored by default.
    let is_due = |action: &sigaction| is_bare(action) && (action.sa_sigaction != SIG_DFL || is_guarded(signal));
    locked(|| exchange(signal, None).filter(is_due).and_then(|current| replace_unlocked(signal, Some(&current))));
}

/// The handler that the program knows `installed` as.
pub fn unwrapped(signal: c_int, installed: usize) -> usize {
    let action = ACTIONS.get(signal as usize).filter(|_| installed == trampoline_address());
    action.map_or(installed, |action| action.handler.load(SeqCst))
}

/// Has fatal signals hand back first from now on. For use inside.
pub fn guard_defaults() {
    // The kernel spares a namespace's first process the default action, and a handler would end that.
    GUARDS_DEFAULTS.store(!rustix::process::getpid().is_init(), Relaxed);
    wrap_all();
}

/// For use inside.
pub fn wrap_all() {
    (1..=LAST).for_each(wrap);
}

/// Gives the kernel the program's own actions again. For use inside.
pub fn unwrap_all() {
    GUARDS_DEFAULTS.store(false, Relaxed);
    for signal in 1..=LAST {
        let is_wrapped = exchange(signal, None).is_some_and(|action| action.sa_sigaction == trampoline_address());
        locked(|| is_wrapped.then(|| exchange(signal, replace_unlocked(signal, None).as_ref())));
    }
}

unsafe extern "C-unwind" fn trampoline(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let border = inside::border();
    // SAFETY: the kernel passes both to a handler with `SA_SIGINFO`. A mask's first word holds every signal.
    if border.side.get() == Side::Inside && can_wait(signal, unsafe { &*info }) {
        // SAFETY: as above.
        let mask = unsafe { &mut *(&raw mut (*context.cast::<libc::ucontext_t>()).uc_sigmask).cast::<u64>() };
        change_mask(libc::SIG_BLOCK, bit(signal));
        if queue_again(signal, info) {
            // If it was blocked already, it came under the mask of a wait, and that wait delivers it.
            border.blocked.fetch_or(bit(signal) & !*mask, Relaxed);
            *mask |= bit(signal);
            return thread::current().put_off(signal);
        }
    }
    let action = &ACTIONS[signal as usize];
    let handler = action.handler.load(SeqCst);
    if handler == SIG_DFL {
        return die(signal, info);
    }
    if action.flags.load(SeqCst) & SA_RESETHAND != 0 {
        // SAFETY: all zeros is the default action.
        let default = unsafe { std::mem::zeroed() };
        inside::run(|| _ = replace(signal, Some(&default))).or_else(|| exchange(signal, Some(&default)).map(drop));
    }
    // The handler may call a hook, whose way out must not take what an interrupted way out has yet to unblock.
    let blocked = border.blocked.swap(0, Relaxed);
    // SAFETY: the program installed this handler. One that takes a single argument ignores the others.
    unsafe { std::mem::transmute::<usize, Handler>(handler)(signal, info, context) };
    border.blocked.fetch_or(blocked, Relaxed);
}

/// A fault would only happen again, and `abort` does not return.
fn can_wait(signal: c_int, info: &siginfo_t) -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let is_fault = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS].contains(&signal) && info.si_code > 0;
    !(is_fault || (signal == SIGABRT && info.si_code == libc::SI_TKILL))
}

/// Has the default action taken once the trampoline returns.
fn die(signal: c_int, info: *mut siginfo_t) {
    inside::run(|| process::forbid(Reason::Exiting));
    // SAFETY: all zeros is the default action.
    exchange(signal, Some(&unsafe { std::mem::zeroed() }));
    // The mask may be that of a wait, and the one that returns with us may block the signal.
    change_mask(libc::SIG_UNBLOCK, bit(signal));
    queue_again(signal, info);
}

fn queue_again(signal: c_int, info: *mut siginfo_t) -> bool {
    let (process, thread) = (rustix::process::getpid().as_raw_pid(), rustix::thread::gettid().as_raw_pid());
    // SAFETY: the kernel reads the `siginfo` that it has written.
    unsafe { syscall!(Sysno::rt_tgsigqueueinfo, process, thread, signal, info) }.is_ok()
}
