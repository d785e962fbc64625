//! Joining the agent when the library is loaded, and saying why if that fails.

use std::ffi::{CStr, OsStr};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use sidelane_flow::{Reason, Settings};
use sidelane_runtime::launch;
use sidelane_runtime::process::{self, Hooks};

use crate::{hooks, inside, real, signals, survey};

/// Tells the programs that this one starts that the user has been told.
const EXPLAINED: &CStr = c"SIDELANE_EXPLAINED";

static ENABLED: AtomicBool = AtomicBool::new(false);
static HAS_EXPLAINED: AtomicBool = AtomicBool::new(false);
/// The device and inode of the standard error at start-up. A daemon may put anything there later.
static STDERR: OnceLock<Option<(u64, u64)>> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = load;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = before_exit;

/// Whether new sockets are followed. Until then, and without an agent, every hook passes its call on.
#[inline]
pub fn is_enabled() -> bool {
    ENABLED.load(Acquire)
}

/// Has every hook pass its call on from now on.
pub fn disable() {
    ENABLED.store(false, Release);
}

extern "C" fn load() {
    inside::run(|| {
        real::look_up_all();
        STDERR.get_or_init(stderr_identity);
        HAS_EXPLAINED.store(std::env::var_os(OsStr::from_bytes(EXPLAINED.to_bytes())).is_some(), Relaxed);
        if let Err(complaint) = join() {
            explain(&complaint);
            // SAFETY: both are C strings, and constructors run before the program has threads that read them.
            unsafe { libc::setenv(EXPLAINED.as_ptr(), c"1".as_ptr(), 1) };
        }
    });
}

fn join() -> Result<(), String> {
    let settings = Settings::default().with(|setting| std::env::var(setting.variable).ok());
    let hooks = Hooks {
        prepare: signals::guard_defaults,
        find_unseen_use: survey::find_unseen_use,
        explain: |refusal| explain(refusal),
    };
    process::install(settings.map_err(|error| error.to_string())?, hooks);
    let attempt = || launch::connect_or_start(own_path().as_deref()).and_then(process::join);
    // An agent that was started on demand may be just leaving.
    let obstacle =
        attempt().or_else(|refusal| if refusal.reason == Reason::AgentGone { attempt() } else { Err(refusal) });
    let obstacle = obstacle.map_err(|refusal| refusal.to_string())?;
    survey::adopt_inherited();
    signals::wrap_all();
    hooks::processes::watch_forks();
    ENABLED.store(true, Release);
    // It may pass: an interface can come up later.
    obstacle.map_or(Ok(()), |obstacle| Err(obstacle.to_string()))
}

fn own_path() -> Option<PathBuf> {
    // SAFETY: all zeros is a valid value, and on success the name is a C string that lives as long as this library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(load as *const _, &raw mut info) != 0 && !info.dli_fname.is_null();
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

fn stderr_identity() -> Option<(u64, u64)> {
    rustix::fs::fstat(rustix::stdio::stderr()).ok().map(|status| (status.st_dev, status.st_ino))
}

/// Prints one line, once.
pub fn explain(why: &dyn Display) {
    if !HAS_EXPLAINED.swap(true, Relaxed) && STDERR.get() == Some(&stderr_identity()) {
        let _ =
            rustix::io::write(rustix::stdio::stderr(), format!("sidelane: running on the kernel: {why}\n").as_bytes());
    }
}

/// Gives the kernel every connection, so that it delivers what is queued after the process has gone.
pub extern "C" fn before_exit() {
    if is_enabled() {
        inside::run(|| process::forbid(Reason::Exiting));
    }
}
