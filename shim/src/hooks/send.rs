//! The write and send families.

use std::ffi::{c_int, c_uint, c_void};
use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t};
use rustix::io::Errno;
use rustix::net::sockopt::socket_type;
use sidelane_flow::{Protocol, Reason};
use sidelane_runtime::calls::MSG_WARM;
use sidelane_runtime::{Direction, MOST_MESSAGES, Socket, Stop, calls, send_many};

use crate::call::{self, Served, Trip, by_hint, on_socket, unless_served, with_socket};
use crate::errno::fail;
use crate::message::{self, header, single, with_parts};
use crate::{address, inside, real, table};

hooks! {
    fn write | __write(fd: c_int, buffer: *const c_void, len: usize) -> isize {
        let call = move || real::write(fd, buffer, len);
        unless_served((fd, 0, Direction::Send), call, move || send_followed(fd, &header(&single(buffer, len), 1), 0, call))
    }

    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        if table::is_followed(fd) && message::is_empty(parts, count) {
            return real::writev(fd, parts, count);
        }
        send_message(fd, &header(parts, count as usize), 0, move || real::writev(fd, parts, count))
    }

    fn send | __send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
        let call = move || real::send(fd, buffer, len, flags);
        unless_served((fd, flags, Direction::Send), call, move || send_followed(fd, &header(&single(buffer, len), 1), flags, call))
    }

    fn sendto(fd: c_int, buffer: *const c_void, len: usize, flags: c_int, to: *const sockaddr, length: socklen_t) -> isize {
        let part = single(buffer, len);
        let message = msghdr { msg_name: to.cast_mut().cast(), msg_namelen: length, ..header(&part, 1) };
        send_message(fd, &message, flags, move || real::sendto(fd, buffer, len, flags, to, length))
    }

    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
        let Some(header) = message.as_ref() else { return real::sendmsg(fd, message, flags) };
        give_up_passed(header);
        send_message(fd, header, flags, move || real::sendmsg(fd, message, flags))
    }

    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int {
        let headers = (0..if messages.is_null() { 0 } else { MOST_MESSAGES.min(count as usize) }).map(|at| messages.add(at));
        headers.clone().for_each(|message| give_up_passed(&(*message).msg_hdr));
        let is_odd = messages.is_null() || flags & (libc::MSG_MORE | libc::MSG_OOB) != 0;
        let visit = |socket: &Arc<Socket>| if is_odd { Some(calls::unusual_send(socket, flags)) } else { calls::visit(socket) };
        if (flags & MSG_WARM == 0 || messages.is_null())
            && let Some(trip) = with_socket(fd, |socket| visit(socket).map(Trip::new)).unwrap_or(Some(Trip::UNFOLLOWED))
        {
            let result = real::sendmmsg(fd, messages, count, flags);
            call::touch_kernel();
            trip.end_with(|mut visit| {
                for message in headers.take(result.max(0) as usize).map(|message| &*message) {
                    let to = address::read(message.msg_hdr.msg_name.cast(), message.msg_hdr.msg_namelen);
                    visit.count(Direction::Send, message.msg_len as usize, to);
                }
                visit.finish();
            });
            return result;
        }
        let (protocol, errno) = (with_socket(fd, |socket| socket.protocol()), crate::errno::errno().get());
        let done = send_many(protocol.unwrap_or(Protocol::Tcp), count as usize, flags, |index, flags| {
            let message = &mut *messages.add(index);
            message.msg_len = sendmsg(fd, &raw const message.msg_hdr, flags).try_into().ok()?;
            let lens = (0..message.msg_hdr.msg_iovlen).map(|at| (*message.msg_hdr.msg_iov.add(at)).iov_len);
            Some(message.msg_len as usize == lens.sum::<usize>())
        });
        let Some(done) = done else { return -1 };
        crate::errno::errno().set(errno);
        done as c_int
    }

    fn sendfile | sendfile64(fd: c_int, file: c_int, offset: *mut off_t, count: usize) -> isize {
        let source = call::detour(file, "sendfile");
        let result = match on_socket(fd, |socket| calls::send_file(socket, file, offset.as_mut(), count)) {
            Served::Returned(result) => result,
            Served::Kernel(trip) => trip.moved(Direction::Send, real::sendfile(fd, file, offset, count), || None),
        };
        source.moved(Direction::Receive, result, || None)
    }
}

/// # Safety
/// The header is valid.
#[inline(always)]
unsafe fn send_message(fd: c_int, message: &msghdr, flags: c_int, call: impl Fn() -> isize + Copy) -> isize {
    // SAFETY: the caller vouches for the header.
    let serves = || unsafe { send_followed(fd, message, flags, call) };
    if message.msg_controllen > 0 && table::is_followed(fd) {
        return serves();
    }
    unless_served((fd, flags, Direction::Send), call, serves)
}

/// # Safety
/// The header is valid.
#[inline(always)]
unsafe fn send_followed(fd: c_int, message: &msghdr, flags: c_int, call: impl FnOnce() -> isize) -> isize {
    // SAFETY: the caller vouches for the header.
    unsafe {
        let served = match send_by_hint(fd, message, flags) {
            Some(Served::Returned(result)) => return result,
            served => served,
        };
        if flags & MSG_WARM != 0 {
            return pretend(fd, message);
        }
        if served.is_none()
            && message.msg_controllen == 0
            && let Some(trip) = call::in_kernel(fd, flags)
        {
            return trip.moved(Direction::Send, call(), || None);
        }
        send_anyhow(served, fd, *message, flags, call)
    }
}

/// The short way. One copy of it serves every hook, so that a warming send warms them all.
///
/// # Safety
/// The header is valid.
#[inline(never)]
unsafe fn send_by_hint(fd: c_int, message: &msghdr, flags: c_int) -> Option<Served> {
    // SAFETY: the caller vouches for the header.
    unsafe {
        let bytes = message::sole_part(message.msg_iov, message.msg_iovlen).filter(|_| message.msg_controllen == 0)?;
        let peer = |socket: &Socket| message::peer(socket, message);
        by_hint(
            fd,
            #[inline(always)]
            |hint| hint.send(|socket| table::stands_for(fd, socket), &*bytes, flags, peer),
        )
    }
}

/// Ends a warming send that no lane has taken. The kernel would ignore the flag, and send.
///
/// # Safety
/// The header is valid.
#[cold]
unsafe fn pretend(fd: c_int, message: &msghdr) -> isize {
    let total = |parts: &mut [IoSlice<'_>]| parts.iter().map(|part| part.len() as isize).sum();
    // Finding the socket also brings its hint up to date.
    let is_socket = with_socket(fd, |_| Ok(())).unwrap_or_else(|| {
        // SAFETY: the number is only passed to the kernel.
        (fd >= 0).then(|| socket_type(unsafe { BorrowedFd::borrow_raw(fd) })).ok_or(Errno::BADF)?.map(drop)
    });
    // SAFETY: the caller vouches for the header.
    let len = unsafe { with_parts(message.msg_iov, message.msg_iovlen, total) };
    is_socket.and(len.ok_or(Errno::INVAL)).unwrap_or_else(fail)
}

/// Goes on with a send that the short way has not `served`, or has left to the kernel.
///
/// # Safety
/// The header is valid.
#[inline(never)]
unsafe fn send_anyhow(
    served: Option<Served>,
    fd: c_int,
    message: msghdr,
    flags: c_int,
    call: impl FnOnce() -> isize,
) -> isize {
    // SAFETY: the caller vouches for the header.
    let attempt = |socket: &Arc<Socket>| unsafe {
        let destination = match socket.protocol() {
            Protocol::Tcp => (message.msg_controllen == 0).then(Default::default),
            Protocol::Udp => message::destination(socket, &message),
        };
        destination
            .and_then(|to| {
                with_parts(message.msg_iov, message.msg_iovlen, |parts| calls::send(socket, parts, &to, flags))
            })
            .unwrap_or_else(|| Err(Stop::Kernel(calls::unusual_send(socket, flags))))
    };
    if message.msg_iovlen > message::MOST_PARTS {
        return call();
    }
    match served.unwrap_or_else(|| on_socket(fd, attempt)) {
        Served::Returned(result) => result,
        Served::Kernel(trip) => {
            // SAFETY: the caller vouches for the header.
            trip.moved(Direction::Send, call(), || unsafe {
                address::read(message.msg_name.cast(), message.msg_namelen)
            })
        }
    }
}

/// Leaves to the kernel whatever a message passes to another process.
///
/// # Safety
/// The header is valid.
#[inline]
unsafe fn give_up_passed(message: &msghdr) {
    if message.msg_controllen > 0 {
        // SAFETY: the caller vouches for the header.
        for fd in unsafe { message::passed_fds(message) }.filter(|fd| table::is_followed(*fd)) {
            inside::run(|| table::get(fd).into_iter().for_each(|object| table::give_up(&object, Reason::Passed)));
        }
    }
}
