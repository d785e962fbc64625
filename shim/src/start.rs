//! The start of a process: reading the settings, joining the agent, and telling the user if that failed.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_flow::settings::{DISABLED, EXPLAINED, Environment, FIRST_PID, REFUSED, WELCOME};
use sidelane_flow::{Reason, Settings};
use sidelane_linux::seccomp::{self, Call};
use sidelane_linux::topology;
use sidelane_runtime::launch;
use sidelane_runtime::process::{self, Hooks, Refusal};

use crate::life::{self, SUMMARY};
use crate::notice::{self, explain, say};
use crate::{call, hooks, inherited, inline, inside, real, signals, survey};

/// The value of [`EXPLAINED`] while the user has been told only which of Onload's variables are ignored.
const ONLY_IGNORED: &str = "ignored";
const CPU: &str = "SIDELANE_CPU";

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = load;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = life::before_exit;

extern "C" fn load() {
    inside::run(|| {
        // The first reading of the clock looks a symbol up too.
        sidelane_runtime::now();
        real::look_up_all();
        let environment = Environment::new(env::vars_os());
        let told = env::var_os(EXPLAINED);
        let is_disabled = environment.apply(Settings::default()).is_ok_and(|settings| settings.disabled);
        let forbidden = (!is_disabled).then(seccomp::first_forbidden_to_library).flatten();
        if forbidden.is_none() || seccomp::first_forbidden(seccomp::PRINTING).is_none() {
            notice::open(told.as_ref().is_some_and(|told| told != ONLY_IGNORED));
        }
        let tells_ignored = told.is_none() && !environment.ignored().is_empty();
        if tells_ignored {
            say(format_args!("ignoring these settings of Onload's: {}", environment.ignored().join(", ")));
        }
        let outcome = start(&environment, forbidden);
        match &outcome {
            Ok(_) => {}
            Err(complaint) if environment.is_strict() => {
                say(format_args!("cannot accelerate, and --strict is set: {complaint}"));
                // SAFETY: the program has not begun, so nothing of its own is cut short.
                unsafe { real::_exit(REFUSED.into()) }
            }
            Err(complaint) => explain(complaint),
        }
        // This comes last: bash has its own `setenv`, after which its `getenv` finds nothing until `main`.
        // SAFETY: constructors run before the program has threads that read the environment.
        unsafe {
            if outcome.is_err() || tells_ignored {
                env::set_var(EXPLAINED, if outcome.is_err() { "1" } else { ONLY_IGNORED });
            }
            outcome.iter().flatten().for_each(|welcome| env::set_var(WELCOME, welcome));
            SUMMARY.get().inspect(|(first, _)| env::set_var(FIRST_PID, first.to_string()));
            // The affinity is inherited. With the variable, each descendant would undo what `taskset` had done for it.
            if env::vars_os().any(|(name, _)| name == CPU) {
                env::remove_var(CPU);
            }
        }
    });
}

/// Returns a new value for [`WELCOME`], if there is one. The error is why the program starts on the kernel.
fn start(environment: &Environment, forbidden: Option<Call>) -> Result<Option<String>, String> {
    let settings = environment.apply(Settings::default()).map_err(|error| error.to_string())?;
    if settings.disabled {
        return Err(DISABLED.into());
    }
    if let Some(call) = forbidden {
        life::note_sandbox();
        return Err(Refusal { reason: Reason::Filtered, detail: call.to_string() }.to_string());
    }
    if settings.summary {
        let first = env::var(FIRST_PID).ok().and_then(|pid| pid.parse().ok()).unwrap_or_else(std::process::id);
        // The thread that exits may have another name.
        SUMMARY.get_or_init(|| (first, rustix::thread::name().unwrap_or_default().to_string_lossy().into_owned()));
    }
    let hooks = Hooks {
        start_thread: || _ = inside::border().enter(),
        prepare: signals::guard_defaults,
        find_unseen_use: survey::find_unseen_use,
        explain: |refusal| explain(refusal),
        note_lanes: |any| call::HAS_LANES.store(any, Relaxed),
    };
    process::install(settings, hooks);
    let known = env::var(WELCOME).ok().filter(|_| !environment.is_strict());
    let joined = join(known.as_deref()).inspect_err(process::show_refusal);
    topology::pin(process::settings()).unwrap_or_else(say);
    joined.map_err(|refusal| refusal.to_string())
}

/// The agent is not waited for if its welcome is `known`, as most programs that others start make no socket.
fn join(known: Option<&str>) -> Result<Option<String>, Refusal> {
    let attempt = || {
        let stream = launch::connect_or_start(own_path().as_deref())?;
        let welcome = process::name_welcome(stream.as_fd());
        match known == Some(&welcome) {
            true => process::begin_joining(stream).map(|()| Ok(None)),
            false => process::join(stream).map(|obstacle| obstacle.map_or(Ok(Some(welcome)), Err)),
        }
    };
    let joined = match launch::persist(attempt) {
        // No later agent could help.
        Err(refusal) if [Reason::OldKernel, Reason::NoDescriptors, Reason::Filtered].contains(&refusal.reason) => {
            return Err(refusal);
        }
        joined => joined.flatten(),
    };
    inline::install(hooks::syscall::serve_inline);
    inherited::note_all();
    signals::wrap_all();
    hooks::processes::watch_forks();
    life::enable();
    // An obstacle may pass: an agent can start later, and an interface can come up.
    joined
}

fn own_path() -> Option<PathBuf> {
    // SAFETY: all zeros is a valid value, and on success the name is a C string that lives as long as this library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(load as *const _, &raw mut info) != 0 && !info.dli_fname.is_null();
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}
