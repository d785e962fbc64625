//! Finding the agent, and starting one.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, capabilities};
use sidelane_flow::Reason;
use sidelane_flow::settings::Tuning;
use sidelane_linux::foreign::Credentials;
use sidelane_linux::seccomp;

use crate::message::{ADDRESS, Refusal};

const COMMAND: &str = "sidelane";
/// The statuses by which `sidelane agent` gives these reasons.
const STATUSES: [(i32, Reason); 2] = [(77, Reason::NoPrivilege), (78, Reason::OldKernel)];

/// Where the command was first sought.
static NEAR: OnceLock<PathBuf> = OnceLock::new();

/// Connects to the agent of this network namespace.
pub fn connect() -> Result<OwnedFd, Refusal> {
    // Without `NONBLOCK`, a stopped agent with a full backlog would hold the caller for ever.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let stream = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).map_err(|errno| match errno {
        Errno::MFILE | Errno::NFILE => Reason::NoDescriptors.into(),
        Errno::NOMEM | Errno::NOBUFS => Reason::NoMemory.into(),
        _ => Refusal { reason: Reason::Filtered, detail: seccomp::UNIX_SOCKET.to_string() },
    })?;
    SocketAddrUnix::new_abstract_name(ADDRESS)
        .and_then(|address| rustix::net::connect(&stream, &address))
        .map_err(|_| Reason::AgentGone)?;
    match Credentials::ids_of_peer(stream.as_fd()) {
        Ok([_, user, _]) if [0, geteuid().as_raw()].contains(&user) => Ok(stream),
        _ => Err(Reason::UntrustedAgent.into()),
    }
}

/// Connects to the agent, after starting one if none runs. The command is sought beside `near`, in `../bin` from
/// there, and on `PATH`. Without `near`, that of an earlier call holds.
pub fn connect_or_start(near: Option<&Path>) -> Result<OwnedFd, Refusal> {
    let near = near.map(|near| NEAR.get_or_init(|| near.to_owned())).or(NEAR.get()).map(PathBuf::as_path);
    match connect() {
        Err(refusal) if refusal.reason == Reason::AgentGone => {}
        outcome => return outcome,
    }
    if !capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::NET_ADMIN)) {
        return Err(Reason::NoPrivilege.into());
    }
    if let Some(call) = seccomp::first_forbidden(seccomp::AGENT) {
        return Err(Refusal { reason: Reason::FilteredAgent, detail: call.to_string() });
    }
    let mut command = Command::new(find_command(near).ok_or(Reason::NoCommand)?);
    command.args(["agent", "--on-demand"]).env_clear().stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.envs(Tuning::rows().filter_map(|row| Some((row.variable, std::env::var_os(row.variable)?))));
    // The status is lost where `SIGCHLD` is ignored, but the wait still lasts until the agent listens.
    let status =
        command.spawn().map_err(|error| Refusal { reason: Reason::NoCommand, detail: error.to_string() })?.wait();
    let code = status.ok().and_then(|status| status.code());
    match STATUSES.into_iter().find(|(status, _)| Some(*status) == code) {
        Some((_, reason)) => Err(reason.into()),
        None => connect(),
    }
}

/// Makes an `attempt` to connect and say hello, and another if the agent has gone: one that was started on demand may be
/// just leaving.
pub fn persist<T>(attempt: impl Fn() -> Result<T, Refusal>) -> Result<T, Refusal> {
    attempt().or_else(|refusal| if refusal.reason == Reason::AgentGone { attempt() } else { Err(refusal) })
}

fn find_command(near: Option<&Path>) -> Option<PathBuf> {
    let beside = near.and_then(Path::parent).into_iter().flat_map(|home| [home.to_owned(), home.with_file_name("bin")]);
    let path = std::env::var_os("PATH").unwrap_or_default();
    // A relative entry would let the working directory choose what runs with privilege.
    let on_path = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
    beside.chain(on_path).map(|folder| folder.join(COMMAND)).find(|command| command.is_file())
}
