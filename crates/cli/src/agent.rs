//! `sidelane agent`: runs the agent as a service, or as a daemon for the preload library.

use std::ffi::CString;
use std::io::{self, Read, Write};
use std::process::ExitCode;
use std::{env, mem, ptr};

use clap::error::ErrorKind;
use clap::{Arg, ArgMatches, Command};
use rustix::process::Pid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use sidelane_agent::{Config, Error};
use sidelane_flow::settings::{SWITCH, Setting, TABLE, Tuning};
use sidelane_flow::{Reason, Settings};

use crate::complaint::say;

const FAILED: u8 = 1;
/// `EX_NOPERM` and `EX_CONFIG` of sysexits.h. The preload library turns them back into reasons.
const NO_PRIVILEGE: u8 = 77;
const OLD_KERNEL: u8 = 78;

const EXAMPLE: &str = "\
Example:
  sudo sidelane agent --allow-group trading --interface eth1

Root's programs start an agent by themselves. Run one to serve other users, or to attach ahead of time.
Admission is as strong as CAP_NET_RAW on the interface: clients can forge frames, and under native XDP read each other's.
The exit status is 0 after SIGTERM, 77 without privilege, 78 on too old a kernel and 1 for any other failure.";

/// Run the privileged agent in the foreground, for users who are not root
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct Agent {
    /// Admit this user, by name or number; may be repeated
    #[arg(long, value_name = "USER", value_parser = user_id)]
    allow_user: Vec<u32>,

    /// Admit the members of this group, by name or number; may be repeated
    #[arg(long, value_name = "GROUP", value_parser = group_id)]
    allow_group: Vec<u32>,

    /// Attach to this interface at start-up, by native XDP where that is safe; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    interface: Vec<String>,

    /// Return once an agent listens, and leave it to exit after its last client
    #[arg(long, hide = true)]
    on_demand: bool,

    #[command(flatten)]
    settings: OwnSettings,
}

/// The settings that are the agent's own.
struct OwnSettings(Settings);

fn own_rows() -> impl Iterator<Item = &'static Setting> {
    TABLE.iter().filter(|row| row.flag == "mode").chain(Tuning::rows())
}

impl clap::Args for OwnSettings {
    fn augment_args(command: Command) -> Command {
        command.args(own_rows().map(|row| {
            let flag = Arg::new(row.flag).long(row.flag).env(row.variable).value_name(row.value).help(row.help);
            match row.value {
                SWITCH => flag.num_args(0..=1).require_equals(true).default_missing_value("1"),
                _ => flag.allow_negative_numbers(true),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for OwnSettings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |row: &Setting| matches.get_one(own_rows().find(|own| own.flag == row.flag)?.flag).cloned();
        Settings::default().with(given).map(Self).map_err(|bad| clap::Error::raw(ErrorKind::InvalidValue, bad))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Agent {
    pub fn main(self) -> ExitCode {
        let config = Config {
            allowed_users: self.allow_user,
            allowed_groups: self.allow_group,
            interfaces: self.interface,
            on_demand: self.on_demand,
            mode: self.settings.0.mode,
            tuning: self.settings.0.tuning,
        };
        ExitCode::from(if config.on_demand {
            daemonise(config).unwrap_or_else(|error| {
                say(format_args!("cannot start the agent: {error}"));
                FAILED
            })
        } else {
            report(sidelane_agent::Agent::bind(config).and_then(sidelane_agent::Agent::run))
        })
    }
}

/// Says what went wrong, if anything, and gives the exit status.
fn report(outcome: Result<(), Error>) -> u8 {
    let Err(error) = outcome else { return 0 };
    say(&error);
    match error.reason() {
        Some(Reason::NoPrivilege) => NO_PRIVILEGE,
        Some(Reason::OldKernel) => OLD_KERNEL,
        _ => FAILED,
    }
}

/// Returns in the first process once the address is bound, and in the daemon when the agent has stopped.
///
/// The daemon binds, not its parent, because clients learn the agent's pid from whoever called `listen`.
fn daemonise(config: Config) -> io::Result<u8> {
    shed_inheritance();
    let (mut verdict, mut tell) = io::pipe()?;
    // SAFETY: the process has one thread.
    match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()),
        0 => drop(verdict),
        _ => {
            drop(tell);
            let mut status = [0];
            verdict.read_exact(&mut status)?;
            return Ok(status[0]);
        }
    }
    rustix::process::setsid()?;
    env::set_current_dir("/")?;
    let (agent, status) = match sidelane_agent::Agent::bind(config) {
        Ok(agent) => (Some(agent), 0),
        Err(error) if error.is_already_running() => (None, 0),
        Err(error) => (None, report(Err(error))),
    };
    // Other clients may have connected already, so the agent runs even if its parent was killed meanwhile.
    let _ = tell.write_all(&[status]);
    drop(tell);
    Ok(agent.map_or(status, |agent| report(agent.run())))
}

/// Drops what the application passed down: its descriptors, its signal state, and the core that it spins on.
fn shed_inheritance() {
    // SAFETY: nothing here owns a descriptor above 2 yet, the default action needs no handler, and a zeroed set is
    // an empty one. Where `close_range` is missing, the agent refuses the kernel and exits.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGCHLD] {
            libc::signal(signal, libc::SIG_DFL);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
    }
    // The CPUs of init are those that the operator has left for housekeeping.
    let _ = sched_getaffinity(Some(Pid::INIT)).and_then(|cpus| sched_setaffinity(None, &cpus));
}

fn user_id(user: &str) -> Result<u32, &'static str> {
    // SAFETY: the name is a C string, and the entry is read before this process's only thread looks up another.
    let by_name = |name: CString| unsafe { libc::getpwnam(name.as_ptr()).as_ref().map(|entry| entry.pw_uid) };
    CString::new(user).ok().and_then(by_name).or_else(|| user.parse().ok()).ok_or("there is no such user")
}

fn group_id(group: &str) -> Result<u32, &'static str> {
    // SAFETY: as in `user_id`.
    let by_name = |name: CString| unsafe { libc::getgrnam(name.as_ptr()).as_ref().map(|entry| entry.gr_gid) };
    CString::new(group).ok().and_then(by_name).or_else(|| group.parse().ok()).ok_or("there is no such group")
}
