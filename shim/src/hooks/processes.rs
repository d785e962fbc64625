//! Forking, spawning, executing and exiting. A fork lends the sockets; the others hand back those that another program may get.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{CLONE_FILES, CLONE_THREAD, CLONE_VFORK, CLONE_VM, FILE, pid_t};
use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_runtime::process::{self, BriefHold};
use sidelane_runtime::{Pollable, Socket};

use crate::errno::{errno, fail};
use crate::inside::{self, Side};
use crate::real::{self, Strings};
use crate::{allocator, file_actions, inherited, inline, life, signals, survey, table};

hooks! {
    fn _Fork() -> pid_t {
        forking(0, || real::_Fork())
    }

    // The constructors of the program's libraries run before ours.
    fn __register_atfork(prepare: usize, in_parent: usize, in_child: usize, library: usize) -> c_int {
        watch_forks();
        real::__register_atfork(prepare, in_parent, in_child, library)
    }

    fn clone | __clone(entry: usize, stack: usize, flags: c_int, argument: usize, parent: usize, tls: usize, child: usize) -> c_int {
        let call = |entry, argument| real::clone(entry, stack, flags, argument, parent, tls, child);
        match flags & (CLONE_VM | CLONE_VFORK | CLONE_FILES | CLONE_THREAD) {
            _ if flags & CLONE_THREAD != 0 || entry == 0 || !life::is_enabled() => call(entry, argument),
            0 | CLONE_VFORK => {
                let start = (entry, argument);
                forking(flags, || call(enter_clone as *const () as usize, (&raw const start).expose_provenance()))
            }
            shared if shared == CLONE_VM | CLONE_VFORK => {
                let is_lent = before_vfork();
                after_lending(is_lent, call(entry, argument))
            }
            _ => {
                inside::run(|| process::forbid(Reason::UnseenUse));
                call(entry, argument)
            }
        }
    }

    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        executing(|| real::execve(path, arguments, environment))
    }

    fn execv(path: *const c_char, arguments: Strings) -> c_int {
        executing(|| real::execv(path, arguments))
    }

    fn execvp(file: *const c_char, arguments: Strings) -> c_int {
        executing(|| real::execvp(file, arguments))
    }

    fn execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int {
        executing(|| real::execvpe(file, arguments, environment))
    }

    fn fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int {
        executing(|| real::fexecve(fd, arguments, environment))
    }

    fn execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int {
        executing(|| real::execveat(folder, path, arguments, environment, flags))
    }

    fn posix_spawn(pid: *mut pid_t, path: *const c_char, actions: usize, attributes: usize, arguments: Strings, environment: Strings) -> c_int {
        spawning(actions, || real::posix_spawn(pid, path, actions, attributes, arguments, environment))
    }

    fn posix_spawnp(pid: *mut pid_t, file: *const c_char, actions: usize, attributes: usize, arguments: Strings, environment: Strings) -> c_int {
        spawning(actions, || real::posix_spawnp(pid, file, actions, attributes, arguments, environment))
    }

    fn pidfd_spawn(pidfd: *mut c_int, path: *const c_char, actions: usize, attributes: usize, arguments: Strings, environment: Strings) -> c_int {
        let call = || real::pidfd_spawn(pidfd, path, actions, attributes, arguments, environment);
        if real::next::pidfd_spawn.is_missing() { libc::ENOSYS } else { spawning(actions, call) }
    }

    fn pidfd_spawnp(pidfd: *mut c_int, file: *const c_char, actions: usize, attributes: usize, arguments: Strings, environment: Strings) -> c_int {
        let call = || real::pidfd_spawnp(pidfd, file, actions, attributes, arguments, environment);
        if real::next::pidfd_spawnp.is_missing() { libc::ENOSYS } else { spawning(actions, call) }
    }

    fn popen(command: *const c_char, mode: *const c_char) -> *mut FILE {
        spawning(0, || real::popen(command, mode))
    }

    fn system(command: *const c_char) -> c_int {
        let hold = life::is_enabled().then(|| inside::run(|| BriefHold::begin(sockets()))).flatten();
        let status = real::system(command);
        hold.and_then(|hold| inside::run(|| hold.end()));
        status
    }

    // Its parent exits by a call that no hook sees.
    fn daemon(stays: c_int, keeps_files: c_int) -> c_int {
        let is_held = life::is_enabled() && inside::run(process::hold).is_some();
        let parent = std::process::id();
        let result = real::daemon(stays, keeps_files);
        if is_held && std::process::id() == parent {
            inside::run(process::release);
        }
        result
    }

    fn _exit | _Exit(status: c_int) -> ! {
        life::before_exit();
        real::_exit(status)
    }

    fn quick_exit(status: c_int) -> ! {
        life::before_exit();
        real::quick_exit(status)
    }
}

/// Keeps the sockets that an exec may pass on in the kernel, for the length of `call`.
pub fn executing<R>(call: impl FnOnce() -> R) -> R {
    under(process::hold_for_exec, call)
}

/// The same for the sockets that the child of a `posix_spawn` with these file actions gets.
///
/// # Safety
/// `actions` is zero, or the address of an initialised `posix_spawn_file_actions_t`.
unsafe fn spawning<R>(actions: usize, call: impl FnOnce() -> R) -> R {
    // SAFETY: the caller vouches for it.
    let copied = || unsafe { file_actions::copied(std::ptr::with_exposed_provenance(actions)) };
    under(|| copied().map_or_else(process::hold, |copied| process::hold_for_spawn(sockets(), &copied)), call)
}

fn under<R>(hold: impl FnOnce(), call: impl FnOnce() -> R) -> R {
    let is_held = life::is_enabled() && inside::run(hold).is_some();
    let result = call();
    if is_held {
        inside::run(process::release);
    }
    result
}

fn sockets() -> impl Iterator<Item = Arc<Socket>> {
    table::all().filter_map(|object| if let Pollable::Socket(socket) = object { Some(socket) } else { None })
}

thread_local! {
    /// Whether this thread holds the locks for a fork.
    static FORKING: Cell<bool> = const { Cell::new(false) };
}

/// Has the C library's `fork` call on us. We register before anyone else, and so are last to prepare and first to resume.
pub fn watch_forks() {
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if IS_WATCHING.swap(true, Relaxed) {
        return;
    }
    extern "C" fn in_parent() {
        after_fork(false);
    }
    extern "C" fn in_child() {
        after_fork(true);
    }
    // SAFETY: the handlers live as long as the process.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

extern "C" fn before_fork() {
    if life::is_enabled() && inside::border().enter() {
        survey::before_fork();
        inherited::LOCK.acquire();
        process::before_fork();
        inline::LOCK.acquire();
        signals::LOCK.acquire();
        allocator::LOCK.acquire();
        FORKING.set(true);
    }
}

fn after_fork(is_child: bool) {
    if FORKING.take() {
        let saved = errno().get();
        // SAFETY: `before_fork` took these locks on this thread.
        unsafe {
            allocator::LOCK.release();
            signals::LOCK.release();
            inline::LOCK.release();
            inherited::LOCK.release();
            if is_child {
                table::forked();
                process::after_fork_in_child(table::all());
                table::end_inherited_passthrough();
            } else {
                process::after_fork_in_parent();
            }
        }
        inside::border().leave();
        errno().set(saved);
    }
}

/// Makes a call that forks, with these `CLONE_*` flags, without running the C library's handlers.
pub fn forking<R: Copy + Default + PartialEq>(flags: c_int, call: impl FnOnce() -> R) -> R {
    // A parent that waits for its child with every lock held can hand nothing back to it.
    let is_held = flags & CLONE_VFORK != 0 && life::is_enabled() && inside::run(process::hold).is_some();
    before_fork();
    let result = call();
    after_fork(result == R::default());
    if is_held && result != R::default() {
        inside::run(process::release);
    }
    result
}

/// Where the child of a `clone` begins. It has a copy of the parent's stack, where `start` lies.
unsafe extern "C" fn enter_clone(start: &(usize, usize)) -> c_int {
    after_fork(true);
    // SAFETY: this is the function and the argument that the program gave `clone`.
    let status = unsafe { std::mem::transmute::<usize, extern "C" fn(usize) -> c_int>(start.0)(start.1) };
    life::before_exit();
    status
}

/// Returns whether the thread's state is lent to the child, and must be taken back.
extern "C" fn before_vfork() -> bool {
    let is_held = life::is_enabled() && inside::run(|| process::hold_for_vfork(sockets())).is_some();
    if is_held {
        inside::border().side.set(Side::Borrowed);
    }
    is_held
}

fn after_lending(is_lent: bool, result: c_int) -> c_int {
    if is_lent {
        inside::border().side.set(Side::Outside);
        inside::run(process::release);
    }
    result
}

extern "C" fn after_vfork(result: c_int, is_lent: bool) -> pid_t {
    after_lending(is_lent, if result < 0 { fail(Errno::from_raw_os_error(-result)) } else { result })
}

/// The child returns first and overwrites the stack, so all that the parent needs waits in registers.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn vfork() -> pid_t {
    naked_asm!(
        "push rax", "call {before}", "pop rdx",
        "movzx esi, al",
        "pop rdx",
        "mov eax, {number}", "syscall",
        "push rdx",
        "mov edi, eax",
        "test eax, eax", "jnz {after}",
        "ret",
        before = sym before_vfork,
        after = sym after_vfork,
        number = const libc::SYS_vfork,
    )
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn __vfork() -> pid_t {
    naked_asm!("jmp {}@PLT", sym vfork)
}

unsafe extern "C-unwind" fn execle_listed(path: *const c_char, list: Strings) -> c_int {
    // SAFETY: the list ends with a null, and the environment follows that.
    unsafe {
        let end = (0..).take_while(|at| !list.add(*at).read().is_null()).count();
        execve(path, list, list.add(end + 1).read().cast())
    }
}

/// Exports a function that takes its arguments as a variadic list. Pushing the registers in place of the return
/// address joins them to those on the stack, which makes the list an array.
macro_rules! listing {
    ($($name:ident => $vectored:ident),*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            naked_asm!(
                "pop r11",
                "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp",
                "push r11", "call {vectored}@PLT", "pop r11",
                "add rsp, 40",
                "push r11", "ret",
                vectored = sym $vectored,
            )
        }
    )*};
}

listing!(execl => execv, execlp => execvp, execle => execle_listed);
