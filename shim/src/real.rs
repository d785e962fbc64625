//! The functions that the hooks stand in for: the next of each name in the loader's order.
//!
//! That is the C library's, unless another library displaces it. Such a library may do its work by a second name of the
//! function or by `syscall`, which leads to the same hook again. The hook must not then pass the call back to it.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_ulong, c_void};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{
    FILE, aiocb, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pid_t, pollfd, pthread_t, sighandler_t,
    sigset_t, sockaddr, socklen_t, timespec, timeval, uid_t,
};
use sidelane_divert::Object;

pub type Strings = *const *const c_char;

/// A function that is looked up when first needed, which may be before any constructor has run.
pub struct Next {
    name: &'static CStr,
    /// Its address, if it is not displaced.
    usual: AtomicPtr<c_void>,
    next: AtomicPtr<c_void>,
    in_libc: AtomicPtr<c_void>,
}

/// How a hook was reached, other than by its own name.
#[derive(Clone, Copy)]
pub enum Entry {
    Alias { of: &'static Next, alias: &'static Next },
    SystemCall,
}

thread_local! {
    static ENTRY: Cell<Option<Entry>> = const { Cell::new(None) };
}

impl Entry {
    /// Calls `hook`, and has it pass its call on as this way of calling asks.
    #[inline]
    pub fn lead_to<R>(self, hook: impl FnOnce() -> R) -> R {
        ENTRY.set(Some(self));
        let result = hook();
        ENTRY.set(None);
        result
    }
}

impl Next {
    /// The function of this name, which ends with a zero byte.
    pub const fn named(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("the name is no C string") };
        const fn unknown() -> AtomicPtr<c_void> {
            AtomicPtr::new(ptr::null_mut())
        }
        Self { name, usual: unknown(), next: unknown(), in_libc: unknown() }
    }

    #[inline]
    pub fn address(&self) -> *mut c_void {
        let address = self.usual.load(Relaxed);
        if address.is_null() { self.choose() } else { address }
    }

    /// Whether neither the C library nor the next one has it.
    pub fn is_missing(&self) -> bool {
        self.next() == missing as *mut c_void
    }

    #[cold]
    fn choose(&self) -> *mut c_void {
        let next = self.next();
        match self.usual.load(Relaxed).is_null().then(|| ENTRY.take()).flatten() {
            Some(Entry::Alias { of, alias }) if ptr::eq(of, self) => alias.next(),
            Some(Entry::SystemCall) => self.in_libc(),
            _ => next,
        }
    }

    fn next(&self) -> *mut c_void {
        remembered(&self.next, || {
            let address = self.find_in(libc::RTLD_NEXT);
            if is_in_libc(address) {
                self.usual.store(address, Relaxed);
            }
            address
        })
    }

    fn in_libc(&self) -> *mut c_void {
        // SAFETY: the name is a C string, and nothing is loaded.
        let library = || unsafe { dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        remembered(&self.in_libc, || self.find_in(library()))
    }

    /// For a function of the unwinder's, which is not hooked. That is `libgcc_s`, unless the program has its own.
    pub fn in_unwinder(&self) -> *mut c_void {
        // SAFETY: the name is a C string.
        let load = || self.find_in(unsafe { dlopen(c"libgcc_s.so.1".as_ptr(), libc::RTLD_LAZY) });
        let find = || Some(self.find_in(libc::RTLD_DEFAULT)).filter(|found| *found != missing as *mut c_void);
        remembered(&self.next, || find().unwrap_or_else(load))
    }

    fn find_in(&self, handle: *mut c_void) -> *mut c_void {
        // SAFETY: the name is a C string.
        let found = unsafe { libc::dlsym(handle, self.name.as_ptr()) };
        if found.is_null() { missing as *mut c_void } else { found }
    }
}

fn remembered(place: &AtomicPtr<c_void>, find: impl FnOnce() -> *mut c_void) -> *mut c_void {
    if place.load(Relaxed).is_null() {
        place.store(find(), Relaxed);
    }
    place.load(Relaxed)
}

fn is_in_libc(address: *mut c_void) -> bool {
    static LANDMARK: Next = Next::named("gnu_get_libc_version\0");
    let (landmark, mut is_there) = (remembered(&LANDMARK.next, || LANDMARK.find_in(libc::RTLD_NEXT)), false);
    Object::each(|object| is_there |= object.contains(landmark.addr()) && object.contains(address.addr()));
    is_there
}

/// Looks every function up, so that no signal handler ever has to.
pub fn look_up_all() {
    addresses().for_each(drop);
    // A function that is missing would leave its message for the program's first `dlerror`.
    // SAFETY: the call has no preconditions.
    unsafe { libc::dlerror() };
}

/// Where the hooks pass their calls on to.
pub fn addresses() -> impl Iterator<Item = usize> {
    ALL.iter().map(|function| function.next().addr())
}

/// Stands in for a function that an older C library lacks. Most of those return -1 on failure.
extern "C" fn missing() -> isize {
    crate::errno::fail(rustix::io::Errno::NOSYS)
}

macro_rules! next {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)* ... $($variadic:ident),*) => {
        #[allow(non_upper_case_globals)]
        pub mod next {
            use super::*;

            $(next!(@ $name);)*
            $(next!(@ $variadic);)*
        }

        $(
            #[inline]
            #[allow(non_snake_case)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                // SAFETY: this is the function's type, and the caller keeps its contract.
                unsafe { std::mem::transmute::<*mut c_void, Function>(next::$name.address())($($argument),*) }
            }
        )*

        static ALL: &[&Next] = &[$(&next::$name,)* $(&next::$variadic),*];
    };
    (@ $name:ident) => {
        pub static $name: Next = Next::named(concat!(stringify!($name), "\0"));
    };
}

// `fcntl`, `ioctl`, `prctl` and `clone` are variadic, but take only integers, which this ABI passes as it does fixed ones.
next! {
    socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    accept(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int;
    accept4(fd: c_int, address: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int;
    bind(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int;
    connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int;
    listen(fd: c_int, backlog: c_int) -> c_int;
    shutdown(fd: c_int, how: c_int) -> c_int;
    getsockname(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int;
    getpeername(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int;
    getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int;
    setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int;

    read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
    readv(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize;
    recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, length: *mut socklen_t) -> isize;
    recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize;
    recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int;
    write(fd: c_int, buffer: *const c_void, len: usize) -> isize;
    writev(fd: c_int, parts: *const iovec, count: c_int) -> isize;
    send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize;
    sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, length: socklen_t) -> isize;
    sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize;
    sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int;
    sendfile(fd: c_int, file: c_int, offset: *mut off_t, count: usize) -> isize;

    splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: usize, flags: c_uint) -> isize;
    preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize;
    fdopen(fd: c_int, mode: *const c_char) -> *mut FILE;
    freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE;
    freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE;
    fclose(stream: *mut FILE) -> c_int;
    vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int;
    __vdprintf_chk(fd: c_int, level: c_int, format: *const c_char, arguments: *mut c_void) -> c_int;
    aio_read(request: *mut aiocb) -> c_int;
    aio_write(request: *mut aiocb) -> c_int;
    lio_listio(mode: c_int, requests: *const *mut aiocb, count: c_int, event: *mut c_void) -> c_int;

    close(fd: c_int) -> c_int;
    closefrom(first: c_int) -> ();
    dup(fd: c_int) -> c_int;
    dup2(fd: c_int, target: c_int) -> c_int;
    dup3(fd: c_int, target: c_int, flags: c_int) -> c_int;
    fcntl(fd: c_int, command: c_int, argument: usize) -> c_int;
    ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int;

    poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    select(count: c_int, read: *mut fd_set, write: *mut fd_set, urgent: *mut fd_set, timeout: *mut timeval) -> c_int;
    pselect(count: c_int, read: *mut fd_set, write: *mut fd_set, urgent: *mut fd_set, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    epoll_create(size: c_int) -> c_int;
    epoll_create1(flags: c_int) -> c_int;
    epoll_ctl(epoll: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int;
    epoll_wait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int;
    epoll_pwait(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: *const sigset_t) -> c_int;
    epoll_pwait2(epoll: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: *const sigset_t) -> c_int;

    sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    sigset(signal: c_int, handler: sighandler_t) -> sighandler_t;
    pthread_cancel(thread: pthread_t) -> c_int;
    pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    pthread_testcancel() -> ();

    setrlimit(resource: c_uint, limit: *const libc::rlimit) -> c_int;
    prlimit(process: pid_t, resource: c_uint, limit: *const libc::rlimit, old: *mut libc::rlimit) -> c_int;
    mlockall(flags: c_int) -> c_int;
    setuid(user: uid_t) -> c_int;
    seteuid(effective: uid_t) -> c_int;
    setreuid(user: uid_t, effective: uid_t) -> c_int;
    setresuid(user: uid_t, effective: uid_t, saved: uid_t) -> c_int;
    prctl(option: c_int, a: usize, b: usize, c: usize, d: usize) -> c_int;

    _Fork() -> pid_t;
    __register_atfork(prepare: usize, in_parent: usize, in_child: usize, library: usize) -> c_int;
    clone(entry: usize, stack: usize, flags: c_int, argument: usize, parent: usize, tls: usize, child: usize) -> c_int;
    execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    execv(path: *const c_char, arguments: Strings) -> c_int;
    execvp(file: *const c_char, arguments: Strings) -> c_int;
    execvpe(file: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    fexecve(fd: c_int, arguments: Strings, environment: Strings) -> c_int;
    execveat(folder: c_int, path: *const c_char, arguments: Strings, environment: Strings, flags: c_int) -> c_int;
    posix_spawn(pid: *mut pid_t, path: *const c_char, actions: usize, attributes: usize, arguments: Strings, environment: Strings) -> c_int;
    posix_spawnp(pid: *mut pid_t, file: *const c_char, actions: usize, attributes: usize, arguments: Strings, environment: Strings) -> c_int;
    pidfd_spawn(pidfd: *mut c_int, path: *const c_char, actions: usize, attributes: usize, arguments: Strings, environment: Strings) -> c_int;
    pidfd_spawnp(pidfd: *mut c_int, file: *const c_char, actions: usize, attributes: usize, arguments: Strings, environment: Strings) -> c_int;
    system(command: *const c_char) -> c_int;
    daemon(stays: c_int, keeps_files: c_int) -> c_int;
    popen(command: *const c_char, mode: *const c_char) -> *mut FILE;
    _exit(status: c_int) -> !;
    quick_exit(status: c_int) -> !;
    dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    __chk_fail() -> !;

    ... dprintf, __dprintf_chk, dlmopen
}
