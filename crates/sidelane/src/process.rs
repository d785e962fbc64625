//! Starting the runtime, and seeing it through a fork and an exit.

use std::cell::Cell;
use std::env;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use sidelane_control::launch;
use sidelane_flow::settings::Environment;
use sidelane_flow::{Profile, Reason, Settings};
use sidelane_linux::topology;
use sidelane_runtime::Pollable;
use sidelane_runtime::process::{self, Hooks, Refusal};
use slab::Slab;

use crate::error::{Cause, Error};
use crate::{affinity, agent};

/// Set at the start, with why nothing could be accelerated then.
static OBSTACLE: OnceLock<Option<Refusal>> = OnceLock::new();
/// The latest refusal that came with a detail. It is only ever tried, as a fork may copy it locked.
static EXPLAINED: Mutex<Option<Refusal>> = Mutex::new(None);
static MEMBERS: Mutex<Slab<Pollable>> = Mutex::new(Slab::new());

type Members = MutexGuard<'static, Slab<Pollable>>;

thread_local! {
    /// [`MEMBERS`], locked from before a fork until after it.
    static FORKING: Cell<Option<ManuallyDrop<Members>>> = const { Cell::new(None) };
}

/// Starts the runtime, and says so if nothing can be accelerated.
pub(crate) fn start(settings: Settings) -> Result<(), Error> {
    start_once(settings)?.then_some(()).ok_or(Cause::Started)?;
    OBSTACLE.wait().clone().map_or(Ok(()), |refusal| Err(Cause::InKernel(refusal).into()))
}

/// Starts the runtime with the default settings, unless it runs. To have no agent is no error here.
pub(crate) fn ensure_started() -> Result<(), Error> {
    match OBSTACLE.get() {
        Some(_) => Ok(()),
        None => start_once(settings_over(defaults())?).map(drop),
    }
}

pub(crate) fn defaults() -> Settings {
    let mut settings = Settings::default();
    settings.profile = Profile::Latency;
    settings
}

/// The settings that the environment makes of `defaults`.
pub(crate) fn settings_over(defaults: Settings) -> Result<Settings, Error> {
    // Onload's variables are for programs that were written for Onload.
    let ours = env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(b"EF_"));
    Environment::new(ours).apply(defaults).map_err(|bad| Cause::Setting(bad).into())
}

pub(crate) fn has_started() -> bool {
    OBSTACLE.get().is_some()
}

/// Returns whether this call was the one that started it.
fn start_once(settings: Settings) -> Result<bool, Error> {
    let mut is_first = false;
    OBSTACLE.get_or_init(|| {
        is_first = true;
        affinity::unpinned(|| install(settings))
    });
    if is_first {
        topology::pin(process::settings()).map_err(Cause::Placement)?;
    }
    Ok(is_first)
}

fn install(settings: Settings) -> Option<Refusal> {
    let explain = |refusal: &Refusal| _ = EXPLAINED.try_lock().map(|mut latest| latest.replace(refusal.clone()));
    process::install(settings, Hooks { explain, ..Hooks::default() });
    let obstacle = launch::persist(|| agent::connect().and_then(process::join)).unwrap_or_else(Some);
    obstacle.as_ref().inspect(|refusal| process::show_obstacle(refusal.reason));
    // SAFETY: the handlers are functions of this image, which the C library forgets if the image is unloaded.
    let registered = unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) == 0 && libc::atexit(at_exit) == 0
    };
    if !registered {
        process::forbid(Reason::NoMemory);
        return Some(Reason::NoMemory.into());
    }
    obstacle
}

/// The error for a socket that is in the kernel for `reason`, with all that is known about it.
pub(crate) fn in_kernel(reason: Reason) -> Error {
    let obstacle = OBSTACLE.get().and_then(Option::as_ref);
    let refusal = match obstacle {
        // All that the runtime knows of a start that failed is that it has no agent.
        Some(obstacle) if reason == Reason::AgentGone || reason == obstacle.reason => Some(obstacle.clone()),
        _ => EXPLAINED.try_lock().ok().and_then(|latest| latest.clone()).filter(|latest| latest.reason == reason),
    };
    Cause::InKernel(refusal.unwrap_or(reason.into())).into()
}

/// Hands every socket back to the kernel, and promotes none from now on.
///
/// Returning from `main` and [`std::process::exit`] do this. After any other end, the agent hands the connections back.
pub fn hand_back_all() {
    if has_started() {
        process::forbid(Reason::Exiting);
    }
}

extern "C" fn at_exit() {
    hand_back_all();
}

/// Keeps a socket or an epoll set on the list of those that the child of a fork must be told of.
pub(crate) struct Membership(usize);

impl Membership {
    pub(crate) fn new(member: Pollable) -> Self {
        Self(members().insert(member))
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        // A member's destructor may take the runtime's locks, so it runs once the list is unlocked.
        let member = members().remove(self.0);
        drop(member);
    }
}

fn members() -> Members {
    MEMBERS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(members())));
    // Nothing tells us if this process goes on to `_exit`, as `daemon` does, or what its child executes.
    process::hold();
    process::before_fork();
}

extern "C" fn in_parent() {
    after_fork(false);
}

extern "C" fn in_child() {
    after_fork(true);
}

fn after_fork(is_child: bool) {
    let Some(members) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    // SAFETY: the guard shows that this thread has run `before_fork`, and it has only forked since.
    unsafe {
        if is_child {
            return process::after_fork_in_child(members.iter().map(|(_, member)| member.clone()));
        }
        process::after_fork_in_parent();
    }
    process::release();
}
