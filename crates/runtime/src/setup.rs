//! What is fixed at the start of a process, and holds for its forked children too.

use std::sync::OnceLock;

use sidelane_control::Refusal;
use sidelane_flow::{Reason, Settings};

use crate::stats;

/// How the runtime calls on whoever installed it. No lock is held during one that does not say so.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Called first on the background thread.
    pub start_thread: fn(),
    /// Called before the first promotion.
    pub prepare: fn(),
    /// Looks for a way in which the process uses sockets unseen. If there is one, nothing is promoted any more.
    pub find_unseen_use: fn() -> Option<Reason>,
    /// Told of a refusal that the operator can mend. It may be called with the link to the agent locked.
    pub explain: fn(&Refusal),
    /// Told whether any lane is open, with the link locked.
    pub note_lanes: fn(bool),
}

impl Default for Hooks {
    fn default() -> Self {
        Self { start_thread: || {}, prepare: || {}, find_unseen_use: || None, explain: |_| {}, note_lanes: |_| {} }
    }
}

struct Installed {
    settings: Settings,
    hooks: Hooks,
    /// The CPUs that the process had at first, before it pinned a thread to spin on one.
    cpus: Option<libc::cpu_set_t>,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();

/// Fixes the settings, unless an earlier call has. Sockets may be followed from then on.
pub fn install(settings: Settings, hooks: Hooks) {
    // SAFETY: all zeros is an empty set, and the call writes no more than its size.
    let cpus = unsafe {
        let mut cpus: libc::cpu_set_t = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&cpus), &raw mut cpus) == 0).then_some(cpus)
    };
    // Under a filter the answer takes a fork, which is cheapest now.
    sidelane_linux::seccomp::allows_affinity();
    let profile = settings.profile;
    if INSTALLED.set(Installed { settings, hooks, cpus }).is_ok() {
        stats::open(profile);
    }
}

#[inline]
fn installed() -> &'static Installed {
    INSTALLED.get().expect("the runtime is installed before a socket is followed")
}

/// The settings that were installed.
#[inline]
pub fn settings() -> &'static Settings {
    &installed().settings
}

pub(crate) fn hooks() -> &'static Hooks {
    &installed().hooks
}

pub(crate) fn housekeeping_cpus() -> Option<&'static libc::cpu_set_t> {
    installed().cpus.as_ref()
}

pub(crate) fn has_one_cpu() -> bool {
    // SAFETY: the call only reads the set.
    INSTALLED.get().and_then(|it| it.cpus.as_ref()).is_some_and(|cpus| unsafe { libc::CPU_COUNT(cpus) } == 1)
}

/// Tells of a refusal, if the operator can mend it.
pub(crate) fn explain(refusal: &Refusal) {
    use Reason::{
        DriverRefused, Fault, LoopbackDown, NoDescriptors, NoMemory, NoThread, OtherXdpProgram, TooManyLanes,
    };
    if [OtherXdpProgram, DriverRefused, LoopbackDown, TooManyLanes, NoDescriptors, NoMemory, NoThread, Fault]
        .contains(&refusal.reason)
    {
        (installed().hooks.explain)(refusal);
    }
}
