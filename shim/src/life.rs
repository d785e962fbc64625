//! Whether the hooks are at work, and the end of a process.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use sidelane_flow::Reason;
use sidelane_runtime::process;

use crate::notice::{self, say};
use crate::{checkers, inside, signals, table};

static ENABLED: AtomicBool = AtomicBool::new(false);
/// Set once a seccomp filter may forbid any system call of ours, those for printing too.
static IS_SANDBOXED: AtomicBool = AtomicBool::new(false);
/// Set if a summary is wanted: the id of the process that was launched, and the name of this program.
pub static SUMMARY: OnceLock<(u32, String)> = OnceLock::new();

/// Whether new sockets are followed. Until then every hook passes its call on.
#[inline]
pub fn is_enabled() -> bool {
    ENABLED.load(Acquire)
}

pub fn enable() {
    ENABLED.store(true, Release);
}

/// Gives the kernel every socket, and has every hook pass its call on from now on. For use inside.
pub fn withdraw(reason: Reason) {
    if ENABLED.swap(false, Release) {
        notice::explain(&reason);
        process::withdraw(reason);
        signals::unwrap_all();
        table::forget_all();
    }
}

/// Prints the summary, once in each process. Of the descendants, such as a script's tools, only those with sockets do.
fn summarise() {
    static LAST: AtomicU32 = AtomicU32::new(0);
    let Some((first, name)) = SUMMARY.get().filter(|_| !is_sandboxed()) else { return };
    let pid = std::process::id();
    let Some(totals) = process::totals().filter(|_| LAST.swap(pid, Relaxed) != pid) else { return };
    if pid == *first || totals.promoted > 0 || !totals.in_kernel.is_empty() {
        let prefix = format!("{name} (pid {pid}): ");
        say(totals.to_string().lines().map(|line| format!("{prefix}{line}\n")).collect::<String>());
    }
}

/// Prints the summary now, and no other in this process or its forks.
pub fn note_sandbox() {
    inside::run(summarise);
    IS_SANDBOXED.store(true, Relaxed);
}

pub fn is_sandboxed() -> bool {
    IS_SANDBOXED.load(Relaxed)
}

/// Gives the kernel every connection, so that it delivers what is queued after the process has gone.
pub extern "C" fn before_exit() {
    // First, since handing back replaces each socket's reason.
    inside::run(summarise);
    if is_enabled() {
        // Waiting for the background thread takes milliseconds, but valgrind would count its storage as a leak.
        let end = if checkers::is_under_valgrind() { process::withdraw } else { process::forbid };
        inside::run(|| end(Reason::Exiting));
    }
}
