//! The agent as a process: its limits, signals and log.

use std::ffi::CStr;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fmt, fs, mem, ptr, thread};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, setsid, waitpid};

/// The kernel's default for `fs.nr_open`. Each frozen connection takes one descriptor.
const MOST_FILES: u64 = 1 << 20;

/// Descriptors that are kept free, so that a request's own always fits and its refusal can be sent.
const SPARE_FILES: u64 = 16;

/// Raises the limits on open files and locked memory as far as privilege allows.
pub(crate) fn raise_limits() {
    for (resource, wanted) in [(Resource::Nofile, Some(MOST_FILES)), (Resource::Memlock, None)] {
        let hard = getrlimit(resource).maximum;
        let set = |limit| setrlimit(resource, Rlimit { current: limit, maximum: limit });
        // What is still too low shows later, as a refusal with its reason.
        let _ = set(hard.zip(wanted).map(|(hard, wanted)| hard.max(wanted))).or_else(|_| set(hard));
    }
}

/// Whether a new descriptor may be kept. The kernel gives out the lowest free number, so all below it are in use.
pub(crate) fn has_room_for(fd: impl AsFd) -> bool {
    let number = fd.as_fd().as_raw_fd() as u64;
    getrlimit(Resource::Nofile).current.is_none_or(|limit| number + SPARE_FILES < limit)
}

/// Where the agent says what it does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Log {
    Stderr,
    Nowhere,
}

impl Log {
    pub fn say(self, line: fmt::Arguments<'_>) {
        if self == Self::Stderr {
            // In one write, and without the panic of `eprintln!` when nobody listens.
            let _ = io::stderr().write_all(format!("sidelane: {line}\n").as_bytes());
        }
    }
}

/// Readable once the agent is told to stop.
pub(crate) struct StopSignals(OwnedFd);

impl StopSignals {
    /// Blocks them in the calling thread, and so in the threads that it starts.
    pub fn block() -> io::Result<Self> {
        // SAFETY: all zeros is an empty set and a valid action, and every pointer is to a local or null.
        let fd = unsafe {
            let (mut set, mut hang_up): (libc::sigset_t, libc::sigaction) = mem::zeroed();
            libc::sigaddset(&mut set, libc::SIGTERM);
            libc::sigaddset(&mut set, libc::SIGINT);
            // A blocked signal is queued even if it is ignored, which would undo `nohup`.
            libc::sigaction(libc::SIGHUP, ptr::null(), &mut hang_up);
            if hang_up.sa_sigaction != libc::SIG_IGN {
                libc::sigaddset(&mut set, libc::SIGHUP);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
            libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new and has no other owner.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Whether one has come since the last call.
    pub fn take(&self) -> bool {
        rustix::io::read(&self.0, &mut [0u8; size_of::<libc::signalfd_siginfo>()]).is_ok()
    }
}

impl AsFd for StopSignals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Runs `spawn` with every signal blocked, so that what it starts never runs one of the application's handlers.
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: all zeros is a valid set, and both pointers are to locals.
    let before = unsafe {
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let outcome = spawn();
    // SAFETY: the set is the one that the kernel gave.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut()) };
    outcome
}

/// Runs `work` in a process that is nobody's child, takes no signal but `SIGKILL`, and has no descriptor but `kept`.
///
/// A fork copies the locks that other threads hold, and a child that needs one hangs. It then ends before `work` begins.
pub(crate) fn fork_apart(name: &CStr, kept: OwnedFd, work: impl FnOnce(OwnedFd)) -> io::Result<()> {
    const START_SECONDS: u32 = 2;
    let run = || -> io::Result<()> {
        // SAFETY: this thread is the only one, and never returns to whatever owns another descriptor.
        let kept = unsafe { detach(name, kept, START_SECONDS) }?;
        // Its helpers will need the locks that this takes.
        let _ = thread::Builder::new().spawn(|| {})?.join();
        // SAFETY: the call takes no pointers.
        unsafe { libc::alarm(0) };
        work(kept);
        Ok(())
    };
    // SAFETY: the children never return to the caller's code. The C library readies its heap for them.
    let child = without_signals(|| unsafe {
        let child = libc::fork();
        if child == 0 {
            if libc::fork() == 0 {
                let _ = catch_unwind(AssertUnwindSafe(run));
            }
            libc::_exit(0);
        }
        Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error)
    })?;
    // The program may ignore `SIGCHLD`, or reap every child itself.
    let _ = waitpid(Some(child), WaitOptions::empty());
    Ok(())
}

/// Writes `name` over the command line, so that a `pkill -f` of the process that forked this one spares it.
fn retitle(name: &CStr) -> Option<()> {
    const ARGUMENTS: usize = 45;
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let mut bounds = stat.rsplit(')').next()?.split_whitespace().skip(ARGUMENTS).flat_map(str::parse::<u64>);
    let (start, end) = (bounds.next()?, bounds.next()?);
    let mut title = name.to_bytes().to_vec();
    title.resize(end.checked_sub(start + 1)? as usize, 0);
    fs::OpenOptions::new().write(true).open("/proc/self/mem").ok()?.write_all_at(&title, start).ok()
}

/// Has a forked child leave its program's session and close every descriptor but `kept`. It is ended after `seconds`,
/// unless it cancels its alarm.
///
/// # Safety
/// No other descriptor that is open now may be used or closed afterwards.
unsafe fn detach(name: &CStr, kept: OwnedFd, seconds: u32) -> io::Result<OwnedFd> {
    // SAFETY: the default action needs no handler, and all zeros is an empty set.
    unsafe {
        let mut alarm = mem::zeroed();
        libc::sigaddset(&mut alarm, libc::SIGALRM);
        libc::signal(libc::SIGALRM, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &alarm, ptr::null_mut());
        libc::alarm(seconds);
    }
    setsid()?;
    rustix::thread::set_name(name)?;
    rustix::process::chdir("/")?;
    let copy = rustix::io::fcntl_dupfd_cloexec(&kept, 3)?;
    drop(kept);
    let number = copy.as_raw_fd() as u32;
    for (first, last) in [(0, number - 1), (number + 1, u32::MAX)] {
        // SAFETY: the caller has given them up.
        if unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    // The message of a panic must not land in whatever would get the standard numbers.
    for _ in 0..3 {
        mem::forget(rustix::fs::open("/", OFlags::PATH, Mode::empty())?);
    }
    retitle(name);
    Ok(copy)
}
