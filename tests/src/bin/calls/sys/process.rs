//! Ways to start and end a process.

use std::ffi::{CStr, CString, c_char, c_int};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::ptr;

use super::{Fd, count, done};
use crate::transcript::Errno;

unsafe extern "C" {
    static environ: *const *const c_char;
    fn execveat(
        at: c_int,
        path: *const c_char,
        args: *const *const c_char,
        env: *const *const c_char,
        flags: c_int,
    ) -> c_int;
    fn quick_exit(status: c_int) -> !;
    fn _Exit(status: c_int) -> !;
}

/// A shell can name no descriptor above 9, and bash can.
pub const SHELL: &CStr = c"/bin/bash";

#[must_use]
pub struct Child(pub libc::pid_t);

impl Child {
    pub fn wait(self) -> String {
        let mut status = 0;
        // SAFETY: the status is ours.
        done(unsafe { libc::waitpid(self.0, &mut status, 0) }).unwrap();
        // Whether a core is dumped is the machine's choice.
        ExitStatus::from_raw(status & !0x80).to_string()
    }
}

/// Runs `work` in a forked child, which then exits at once.
pub fn fork(work: impl FnOnce()) -> Child {
    // SAFETY: no case forks while another of its threads is running.
    let pid = count(unsafe { libc::fork() }).unwrap();
    if pid == 0 {
        exit(Exit::Underscore, if catch_unwind(AssertUnwindSafe(work)).is_ok() { 0 } else { 101 });
    }
    Child(pid as libc::pid_t)
}

#[derive(Clone, Copy, Debug)]
pub enum Exit {
    Plain,
    Underscore,
    Capital,
    Quick,
    Syscall,
}

pub fn exit(way: Exit, status: c_int) -> ! {
    // SAFETY: ending the process invalidates nothing that is used later.
    unsafe {
        match way {
            Exit::Plain => libc::exit(status),
            Exit::Underscore => libc::_exit(status),
            Exit::Capital => _Exit(status),
            Exit::Quick => quick_exit(status),
            Exit::Syscall => unreachable!("exit_group gave {}", libc::syscall(libc::SYS_exit_group, status)),
        }
    }
}

pub fn forgo_core_dump() {
    // SAFETY: no memory is passed.
    done(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) }).unwrap();
}

#[derive(Clone, Copy, Debug)]
pub enum Exec {
    L,
    Le,
    Lp,
    V,
    Ve,
    Vp,
    Vpe,
    Fd,
    At,
}

impl Exec {
    pub const ALL: [Self; 9] =
        [Self::L, Self::Le, Self::Lp, Self::V, Self::Ve, Self::Vp, Self::Vpe, Self::Fd, Self::At];
}

/// Replaces the process with `shell -c script`, or returns why not.
pub fn exec(way: Exec, shell: &CStr, script: &str) -> Errno {
    let script = CString::new(script).unwrap();
    let args = [shell.as_ptr(), c"-c".as_ptr(), script.as_ptr(), ptr::null()];
    let [path, flag, script, end] = args;
    // SAFETY: each list is of C strings and ends with null.
    unsafe {
        match way {
            Exec::L => libc::execl(path, path, flag, script, end),
            Exec::Le => libc::execle(path, path, flag, script, end, environ),
            Exec::Lp => libc::execlp(path, path, flag, script, end),
            Exec::V => libc::execv(path, args.as_ptr()),
            Exec::Ve => libc::execve(path, args.as_ptr(), environ),
            Exec::Vp => libc::execvp(path, args.as_ptr()),
            Exec::Vpe => libc::execvpe(path, args.as_ptr(), environ),
            Exec::Fd => libc::fexecve(libc::open(path, libc::O_CLOEXEC), args.as_ptr(), environ),
            Exec::At => execveat(libc::AT_FDCWD, path, args.as_ptr(), environ, 0),
        }
    };
    Errno::last()
}

/// Starts `script` by `posix_spawn`, or `posix_spawnp` if it is to `search`, with `stdio` as its input and output.
pub fn spawn(script: &str, stdio: Option<Fd>, search: bool) -> Child {
    let script = CString::new(script).unwrap();
    let args = [SHELL.as_ptr(), c"-c".as_ptr(), script.as_ptr(), ptr::null()];
    let start = if search { libc::posix_spawnp } else { libc::posix_spawn };
    let mut pid = 0;
    // SAFETY: the actions are initialised before use, and each list is of C strings and ends with null.
    unsafe {
        let mut actions = std::mem::zeroed();
        libc::posix_spawn_file_actions_init(&mut actions);
        if let Some(stdio) = stdio {
            libc::posix_spawn_file_actions_adddup2(&mut actions, stdio.0, 0);
            libc::posix_spawn_file_actions_adddup2(&mut actions, stdio.0, 1);
        }
        assert_eq!(start(&mut pid, args[0], &actions, ptr::null(), args.as_ptr().cast(), environ.cast()), 0);
        libc::posix_spawn_file_actions_destroy(&mut actions);
    }
    Child(pid)
}

pub fn system(command: &CStr) -> c_int {
    // SAFETY: the command is a C string.
    unsafe { libc::system(command.as_ptr()) }
}

/// `daemon` forks and exits by the C library's internal calls.
pub fn daemonise() {
    // SAFETY: no case forks while another of its threads is running.
    done(unsafe { libc::daemon(1, 1) }).unwrap();
}
