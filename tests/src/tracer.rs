//! Holds one thread of a process still, or lets it go on by single system calls.

use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// The calls with which the agent examines a socket. They change nothing.
const EXAMINING: [libc::c_long; 7] = {
    use libc::*;
    [SYS_fcntl, SYS_fstat, SYS_getpeername, SYS_getsockname, SYS_getsockopt, SYS_prlimit64, SYS_socket]
};

/// A traced thread, which is stopped between calls of these methods. It runs free once this is dropped.
pub struct Tracer {
    thread: libc::pid_t,
    /// The kernel takes requests only from the thread that attached.
    _fixed: PhantomData<*const ()>,
}

impl Tracer {
    /// Stops the thread.
    #[track_caller]
    pub fn seize(thread: u32) -> Self {
        let tracer = Self { thread: thread as libc::pid_t, _fixed: PhantomData };
        tracer.request(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD).expect("attaching");
        tracer.request(libc::PTRACE_INTERRUPT, 0).expect("interrupting");
        tracer.await_stop();
        tracer
    }

    /// Lets it run until it is about to make a system call. Returns the call's number and arguments.
    #[track_caller]
    pub fn step(&self) -> (libc::c_long, [u64; 6]) {
        loop {
            self.request(libc::PTRACE_SYSCALL, 0).expect("resuming");
            self.await_stop();
            let mut info = MaybeUninit::<libc::ptrace_syscall_info>::zeroed();
            // SAFETY: the kernel writes no more than the given size, zeros are valid, and `op` selects the variant.
            unsafe {
                libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, self.thread, size_of_val(&info), info.as_mut_ptr());
                let info = info.assume_init();
                if info.op == libc::PTRACE_SYSCALL_INFO_ENTRY {
                    return (info.u.entry.nr as libc::c_long, info.u.entry.args);
                }
            }
        }
    }

    /// The same, past the calls that only examine a socket.
    pub fn step_to_change(&self) -> (libc::c_long, [u64; 6]) {
        std::iter::repeat_with(|| self.step()).find(|(call, _)| !EXAMINING.contains(call)).unwrap()
    }

    /// Lets it run up to any `call` on the socket option that has this level and name.
    pub fn run_to_option(&self, call: libc::c_long, option: [i32; 2]) {
        let is_there =
            |(made, arguments): (_, [u64; 6])| made == call && arguments[1..3] == option.map(|word| word as u64);
        while !is_there(self.step()) {}
    }

    fn request(&self, request: libc::c_uint, data: libc::c_int) -> io::Result<()> {
        // SAFETY: no request that is made here takes a pointer.
        let result = unsafe { libc::ptrace(request, self.thread, 0usize, data as usize) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    #[track_caller]
    fn await_stop(&self) {
        let mut status = 0;
        // SAFETY: the call writes one integer.
        let thread = unsafe { libc::waitpid(self.thread, &raw mut status, libc::__WALL) };
        assert!(thread == self.thread && libc::WIFSTOPPED(status), "the traced thread has ended");
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        // It may have been killed.
        let _ = self.request(libc::PTRACE_DETACH, 0);
    }
}
