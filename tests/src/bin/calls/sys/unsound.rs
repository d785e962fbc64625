//! What Rust cannot do soundly is in `programs/unsound.c`, which the suite compiles into the working directory.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute_copy;

use super::Fd;
use super::process::{Child, SHELL};

/// # Safety
/// `F` must be the function's type.
unsafe fn function<F>(name: &CStr) -> F {
    // SAFETY: the library has no constructor, and the caller vouches for the type.
    unsafe {
        let library = libc::dlopen(c"./unsound.so".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "cannot load ./unsound.so");
        let address = libc::dlsym(library, name.as_ptr());
        assert!(!address.is_null(), "./unsound.so lacks {name:?}");
        transmute_copy(&address)
    }
}

/// The calls that block until a socket is readable, in the order of `enum call`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum Call {
    Read,
    Recv,
    Recvmsg,
    Poll,
    Select,
    EpollWait,
}

impl Call {
    pub const ALL: [Self; 6] = [Self::Read, Self::Recv, Self::Recvmsg, Self::Poll, Self::Select, Self::EpollWait];
}

/// When a thread is cancelled, in the order of `enum moment`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub enum Moment {
    WhileBlocked,
    BeforeTheCall,
    WhileDisabled,
}

/// Cancels a thread that makes `call`, and says what became of it.
pub fn cancel(socket: Fd, call: Call, moment: Moment) -> &'static CStr {
    // SAFETY: that is its type, and it returns a string literal.
    unsafe {
        CStr::from_ptr(function::<extern "C" fn(c_int, Call, Moment) -> *const c_char>(c"cancel")(
            socket.0, call, moment,
        ))
    }
}

/// Whether a handler's `siglongjmp` took the thread out of `call`.
pub fn jump_out(socket: Fd, call: Call) -> bool {
    // SAFETY: that is its type.
    unsafe { function::<extern "C" fn(c_int, Call) -> bool>(c"jump_out")(socket.0, call) }
}

/// Starts `script` by `vfork`. The child first moves `stdio` to its input and output, and closes the original.
pub fn vfork(script: &str, stdio: Option<Fd>) -> Child {
    type Start = extern "C" fn(*const c_char, *const c_char, c_int) -> libc::pid_t;
    let script = CString::new(script).unwrap();
    // SAFETY: that is its type, and both are C strings.
    Child(unsafe { function::<Start>(c"vfork_shell")(SHELL.as_ptr(), script.as_ptr(), stdio.map_or(-1, |fd| fd.0)) })
}

/// Runs `work` in a forked child, whose only thread then calls `pthread_exit`.
pub fn fork_until_thread_exit(mut work: &(dyn Fn() + Sync)) -> Child {
    type Start = extern "C" fn(extern "C" fn(*mut c_void), *mut c_void) -> libc::pid_t;
    extern "C" fn run(work: *mut c_void) {
        // SAFETY: it is the reference below, in the child's copy of the memory.
        let work = unsafe { *work.cast::<&(dyn Fn() + Sync)>() };
        work();
    }
    // SAFETY: that is its type.
    Child(unsafe { function::<Start>(c"fork_until_thread_exit")(run, (&raw mut work).cast()) })
}
