//! What this process's seccomp filters allow. A process cannot read them, so a child makes the calls in its place.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{fmt, ptr};

use rustix::fs::{AtFlags, CWD, statat};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::process::{DumpableBehavior, Pid, WaitOptions, set_dumpable_behavior, waitpid};
use syscalls::{Sysno, syscall};

use Call::{Needed, Optional, Socket};

/// A system call that sidelane makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// It must reach the kernel.
    Needed(Sysno),
    /// It may fail, but must not kill.
    Optional(Sysno),
    /// `socket` must reach the kernel for this address family.
    Socket(i32, &'static str),
}

macro_rules! calls {
    ($($kind:ident: $($name:ident)*;)* [$($other:expr),*]) => { &[$($($kind(Sysno::$name),)*)* $($other),*] };
}

/// The socket by which the agent is reached.
pub const UNIX_SOCKET: Call = Socket(libc::AF_UNIX, "AF_UNIX");
/// Moving a thread, which systemd counts among `@resources`. It is only made where it is allowed.
pub const SET_AFFINITY: Call = Needed(Sysno::sched_setaffinity);
static ALLOWS_AFFINITY: OnceLock<bool> = OnceLock::new();

/// What printing a notice may call.
pub const PRINTING: &[Call] = calls! {
    Needed: fcntl fstat ppoll write;
    Optional: rt_sigpending rt_sigtimedwait statx;
    []
};

/// What the preload library and its thread may call, apart from [`ASSUMED`] and [`SET_AFFINITY`].
pub const LIBRARY: &[Call] = calls! {
    Needed: bind connect epoll_create1 epoll_ctl epoll_pwait eventfd2 fcntl fstat ftruncate futex geteuid getpeername
        getpid getsockname getsockopt gettid ioctl memfd_create nanosleep ppoll recvfrom recvmsg rt_sigaction
        rt_tgsigqueueinfo sendmsg sendto setsockopt socketpair tgkill write;
    Optional: capget clock_gettime clock_nanosleep clone3 epoll_pwait2 getcpu getrandom lseek madvise mremap open
        readlinkat rt_sigpending rt_sigtimedwait sched_getaffinity stat statx timerfd_create timerfd_settime;
    [UNIX_SOCKET]
};

/// What is not tried: the calls by which the C library starts and ends any program, and those of the trial itself.
pub const ASSUMED: &[Sysno] = {
    use Sysno::*;
    &[
        brk,
        clone,
        close,
        exit,
        exit_group,
        mmap,
        mprotect,
        munmap,
        newfstatat,
        openat,
        prctl,
        pread64,
        prlimit64,
        read,
        rseq,
        rt_sigprocmask,
        rt_sigreturn,
        set_robust_list,
        wait4,
    ]
};

/// What sets an agent apart from the programs that it serves.
pub const AGENT: &[Call] = calls! {
    Needed: bpf;
    Optional: mbind sched_setaffinity;
    [Socket(libc::AF_NETLINK, "AF_NETLINK"), Socket(libc::AF_XDP, "AF_XDP")]
};

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Needed(call) | Optional(call) => f.write_str(call.name()),
            Socket(_, family) => write!(f, "socket({family})"),
        }
    }
}

impl Call {
    /// Makes the call with arguments that the kernel refuses, and returns whether it got that far.
    fn is_allowed(self) -> bool {
        const BAD: usize = usize::MAX;
        let (number, first, second) = match self {
            // An unknown operation would give `ENOSYS`.
            Needed(Sysno::futex) => (Sysno::futex, BAD, libc::FUTEX_WAKE as usize),
            Needed(number) | Optional(number) => (number, BAD, BAD),
            Socket(family, _) => (Sysno::socket, family as usize, BAD),
        };
        // SAFETY: no argument is a valid address, descriptor or process.
        let error = unsafe { syscall!(number, first, second, BAD, BAD, BAD, BAD) }.err().map(syscalls::Errno::into_raw);
        matches!(self, Optional(_))
            || !matches!(error, Some(libc::EPERM | libc::EACCES | libc::ENOSYS | libc::EAFNOSUPPORT))
    }
}

/// The first of [`LIBRARY`] that a filter forbids. The same trial answers [`allows_affinity`].
pub fn first_forbidden_to_library() -> Option<Call> {
    let forbidden = first_forbidden(&[LIBRARY, &[SET_AFFINITY]].concat());
    ALLOWS_AFFINITY.get_or_init(|| forbidden.is_none());
    forbidden.filter(|call| *call != SET_AFFINITY)
}

/// Whether [`SET_AFFINITY`] was allowed when this was first asked.
pub fn allows_affinity() -> bool {
    *ALLOWS_AFFINITY.get_or_init(|| first_forbidden(&[SET_AFFINITY]).is_none())
}

/// The first of `calls` that a filter forbids this thread. Without a filter, this costs one system call.
pub fn first_forbidden(calls: &[Call]) -> Option<Call> {
    // SAFETY: the request takes no pointer.
    if matches!(unsafe { syscall!(Sysno::prctl, libc::PR_GET_SECCOMP) }, Ok(0) | Err(syscalls::Errno::EINVAL)) {
        return None;
    }
    // After `unshare --pid` the child would be the new namespace's first process, whose exit ends that.
    let exists = |path| statat(CWD, path, AtFlags::empty()).is_ok();
    if exists(c"/proc/self/ns/pid") && !exists(c"/proc/self/ns/pid_for_children") {
        return Some(Needed(Sysno::clone));
    }
    count_allowed(calls).map_or(Some(Needed(Sysno::clone)), |count| calls.get(count).copied())
}

/// How many of `calls` a child gets through.
fn count_allowed(calls: &[Call]) -> Result<usize, Errno> {
    let (access, size) = (ProtFlags::READ | ProtFlags::WRITE, size_of::<AtomicUsize>());
    let (all, mut saved) = (u64::MAX, 0u64);
    // SAFETY: the page is new, and zeros are a valid count. Each set is one word. The child has a copy of the memory,
    // runs no handler, and makes only system calls.
    unsafe {
        let page = mmap_anonymous(ptr::null_mut(), size, access, MapFlags::SHARED)?;
        let count = &*page.cast::<AtomicUsize>();
        let _ = syscall!(Sysno::rt_sigprocmask, libc::SIG_SETMASK, &raw const all, &raw mut saved, 8);
        // Without an exit signal, the program neither gets `SIGCHLD` nor can wait for this child by accident.
        let child = syscall!(Sysno::clone, 0, 0, 0, 0, 0);
        if child == Ok(0) {
            let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
            calls.iter().take_while(|call| call.is_allowed()).for_each(|_| _ = count.fetch_add(1, SeqCst));
            let _ = syscall!(Sysno::exit_group, 0);
        }
        let _ = syscall!(Sysno::rt_sigprocmask, libc::SIG_SETMASK, &raw const saved, 0, 8);
        let child = child.map_err(|error| Errno::from_raw_os_error(error.into_raw()));
        let options = WaitOptions::from_bits_retain(libc::__WALL as u32);
        let ended = child.and_then(|child| retry_on_intr(|| waitpid(Pid::from_raw(child as i32), options)));
        let count = count.load(SeqCst);
        munmap(page, size).and(ended).map(|_| count)
    }
}
