//! `sidelane run`: becomes the command, with the preload library and the settings in its environment.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicUsize, Ordering};

use sidelane_flow::settings::{DISABLED, EXPLAINED, REFUSED};
use sidelane_linux::seccomp;
use sidelane_linux::stderr::Stderr;
use sidelane_linux::topology;

use crate::complaint::say;
use crate::{preload, program, settings};

const EXAMPLES: &str = "\
Examples:
  sudo sidelane run -- redis-server
  sudo sidelane run --profile latency --interface eth1 --cpu auto -- sockperf ping-pong --tcp -i 192.0.2.7

A command that cannot be accelerated still runs, on the kernel, after one line that says why.
The exit status is the command's, or 2 for a bad setting, 125 if --strict stops it, 126 if it cannot be run and 127
if it is not found.";

/// Run a program with its TCP and UDP flows accelerated
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, override_usage = "sidelane run [SETTINGS] -- <COMMAND>...")]
pub struct Run {
    #[command(flatten)]
    settings: settings::Flags,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    /// Returns only if the command could not be run.
    pub fn main(self) -> ExitCode {
        let name = &self.command[0];
        let mut command = Command::new(name);
        command.args(&self.command[1..]).envs(self.settings.given);
        if let Err(error) = topology::pin(&self.settings.settings) {
            say(error);
            return ExitCode::from(2);
        }
        // The affinity is inherited. With the variable, each descendant would undo what `taskset` had done for it.
        command.env_remove("SIDELANE_CPU");

        let offered = match self.settings.settings.disabled {
            true => withhold_library(&mut command),
            false => offer_library(&mut command),
        };
        if let Err(complaint) = offered {
            if self.settings.settings.strict {
                say(format_args!("cannot accelerate, and --strict is set: {complaint}"));
                return ExitCode::from(REFUSED);
            }
            (seccomp::first_forbidden(seccomp::PRINTING).is_none().then(Stderr::inherited).flatten())
                .inspect(|stderr| stderr.print(&format!("sidelane: running on the kernel: {complaint}\n")));
        }

        // SAFETY: nothing is forked: the closure runs in this process, just before the `exec`.
        let error = unsafe { command.pre_exec(restore_sigpipe) }.exec();
        say(format_args!("cannot run {}: {error}", name.display()));
        ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }
}

/// Keeps the library out, even if this process has inherited it. `sidelane status` knows the program by the variable.
fn withhold_library(command: &mut Command) -> Result<(), String> {
    match preload::others() {
        Some(others) => command.env("LD_PRELOAD", others),
        None => command.env_remove("LD_PRELOAD"),
    };
    command.env(EXPLAINED, "1");
    Err(DISABLED.into())
}

/// Adds the library to the command's environment. The error is why that will not accelerate the program itself.
fn offer_library(command: &mut Command) -> Result<(), String> {
    let obstacle = program::inspect(command.get_program());
    if program::uses_address_sanitizer(command.get_program()) {
        // The library asks for this too, but a program's own default options would take the place of its.
        command.envs([preload::prepend("ASAN_OPTIONS", "verify_asan_link_order=0")]);
    }
    let offered = match &obstacle {
        Some((_, obstacle)) if obstacle.rejects_library() => Ok(()),
        _ => preload::variables().map(|variables| _ = command.envs(variables)).map_err(|error| error.to_string()),
    };
    obstacle.map_or(offered, |(path, obstacle)| Err(format!("{} {obstacle}", path.display())))
}

/// Rust ignores SIGPIPE before `main` and makes it fatal before `exec`. The command must inherit what we did instead:
/// systemd, for one, starts services with it ignored.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = note_sigpipe;

extern "C" fn note_sigpipe() {
    // SAFETY: ignoring a signal installs no handler.
    INHERITED_SIGPIPE.store(unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }, Ordering::Relaxed);
}

fn restore_sigpipe() -> io::Result<()> {
    // SAFETY: a disposition that was inherited across `exec` is the default or to ignore, never a handler.
    match unsafe { libc::signal(libc::SIGPIPE, INHERITED_SIGPIPE.load(Ordering::Relaxed)) } {
        libc::SIG_ERR => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
