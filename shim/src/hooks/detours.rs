//! Calls that only the kernel serves, and the C library's own ways to a descriptor, which pass no hook.

use std::arch::naked_asm;
use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{FILE, aiocb, iovec, off_t};
use sidelane_flow::Reason;
use sidelane_runtime::Direction;

use crate::call::{detour, pin};
use crate::real::{self, Next, next};
use crate::{inside, table};

hooks! {
    fn splice(from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: usize, flags: c_uint) -> isize {
        let (source, target) = (detour(from, "splice"), detour(to, "splice"));
        let result = real::splice(from, from_offset, to, to_offset, len, flags);
        source.moved(Direction::Receive, target.moved(Direction::Send, result, || None), || None)
    }

    fn preadv2 | preadv64v2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        detour(fd, "preadv2").moved(Direction::Receive, real::preadv2(fd, parts, count, offset, flags), || None)
    }

    fn pwritev2 | pwritev64v2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize {
        detour(fd, "pwritev2").moved(Direction::Send, real::pwritev2(fd, parts, count, offset, flags), || None)
    }

    fn fdopen(fd: c_int, mode: *const c_char) -> *mut FILE {
        pin(fd, Reason::Stdio, "fdopen");
        real::fdopen(fd, mode)
    }

    fn fclose(stream: *mut FILE) -> c_int {
        before_closing(stream);
        real::fclose(stream)
    }

    fn freopen(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE {
        before_closing(stream);
        real::freopen(path, mode, stream)
    }

    fn freopen64(path: *const c_char, mode: *const c_char, stream: *mut FILE) -> *mut FILE {
        before_closing(stream);
        real::freopen64(path, mode, stream)
    }

    fn vdprintf(fd: c_int, format: *const c_char, arguments: *mut c_void) -> c_int {
        pin(fd, Reason::Stdio, "dprintf");
        real::vdprintf(fd, format, arguments)
    }

    fn __vdprintf_chk(fd: c_int, level: c_int, format: *const c_char, arguments: *mut c_void) -> c_int {
        pin(fd, Reason::Stdio, "dprintf");
        real::__vdprintf_chk(fd, level, format, arguments)
    }

    fn aio_read | aio_read64(request: *mut aiocb) -> c_int {
        pin((*request).aio_fildes, Reason::UnseenUse, "POSIX AIO");
        real::aio_read(request)
    }

    fn aio_write | aio_write64(request: *mut aiocb) -> c_int {
        pin((*request).aio_fildes, Reason::UnseenUse, "POSIX AIO");
        real::aio_write(request)
    }

    fn lio_listio | lio_listio64(mode: c_int, requests: *const *mut aiocb, count: c_int, event: *mut c_void) -> c_int {
        for request in (0..count).filter_map(|at| requests.add(at as usize).read().as_ref()) {
            pin(request.aio_fildes, Reason::UnseenUse, "POSIX AIO");
        }
        real::lio_listio(mode, requests, count, event)
    }
}

/// # Safety
/// `stream` is null or open.
unsafe fn before_closing(stream: *mut FILE) {
    if table::end() > 0 && !stream.is_null() {
        let errno = crate::errno::errno().get();
        // SAFETY: the caller vouches for it.
        let fd = unsafe { libc::fileno(stream) };
        crate::errno::errno().set(errno);
        if table::is_followed(fd) {
            inside::run(|| table::remove(fd));
        }
    }
}

extern "C" fn before_printing(fd: c_int, next: &Next) -> *mut c_void {
    pin(fd, Reason::Stdio, "dprintf");
    next.address()
}

/// Exports a variadic function whose first argument is a descriptor. Rust cannot define one, so this saves the
/// argument registers, pins the socket, and jumps to the C library's function with the arguments as they came.
macro_rules! printing {
    ($($name:ident),*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            naked_asm!(
                ".irp register, rax, rdi, rsi, rdx, rcx, r8, r9", "push \\register", ".endr",
                "sub rsp, 128",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps [rsp + 16 * \\n], xmm\\n", ".endr",
                "lea rsi, [rip + {next}]",
                "call {before}",
                "mov r11, rax",
                ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps xmm\\n, [rsp + 16 * \\n]", ".endr",
                "add rsp, 128",
                ".irp register, r9, r8, rcx, rdx, rsi, rdi, rax", "pop \\register", ".endr",
                "jmp r11",
                next = sym next::$name,
                before = sym before_printing,
            )
        }
    )*};
}

printing!(dprintf, __dprintf_chk);
