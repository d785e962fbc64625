//! The read and receive families.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use libc::{MSG_ERRQUEUE, MSG_PEEK, iovec, mmsghdr, msghdr, sockaddr, socklen_t, timespec};
use sidelane_runtime::{Direction, MOST_MESSAGES, Received, Socket, Stop, Visit, calls, receive_many};

use super::check_room;
use super::poll::duration;
use crate::address::{self, Room};
use crate::call::{self, Served, Trip, by_hint, on_socket, unless_served, with_any_socket, with_socket};
use crate::message::{self, single, with_parts};
use crate::{inherited, inside, life, real, table};

const ODD: &str = "a receive with bad arguments";

hooks! {
    fn read | __read(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
        // An empty read returns before it reaches the protocol.
        let call = move || real::read(fd, buffer, len);
        if len == 0 {
            return call();
        }
        unless_served((fd, 0, Direction::Receive), call, move || receive_parts(fd, &single(buffer, len), 1, 0, call))
    }

    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize {
        if !table::is_followed(fd) || count as usize > message::MOST_PARTS || message::is_empty(parts, count) {
            return real::readv(fd, parts, count);
        }
        let call = move || real::readv(fd, parts, count);
        unless_served((fd, 0, Direction::Receive), call, move || receive_parts(fd, parts, count as usize, 0, call))
    }

    fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
        let call = move || real::recv(fd, buffer, len, flags);
        unless_served((fd, flags, Direction::Receive), call, move || receive_parts(fd, &single(buffer, len), 1, flags, call))
    }

    fn recvfrom(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr, length: *mut socklen_t) -> isize {
        let (part, call) = (single(buffer, len), || real::recvfrom(fd, buffer, len, flags, from, length));
        if from.is_null() || !table::is_followed(fd) {
            return unless_served((fd, flags, Direction::Receive), call, || receive_parts(fd, &part, 1, flags, call));
        }
        if let Some(pass) = table::pass(fd, flags) {
            return pass.moved(Direction::Receive, call());
        }
        let Some(room) = length.as_ref().copied().filter(|room| *room as c_int >= 0) else {
            let trip = call::detour(fd, ODD);
            return trip.moved(Direction::Receive, call(), || None);
        };
        let served = receive(fd, &part, 1, flags, #[inline(always)] move |_, received| {
            address::write(received.from, from, length);
            received.len
        });
        match served {
            Served::Returned(result) => result,
            Served::Kernel(trip) => end(trip, flags, call(), || address::read(from, room.min(*length))),
        }
    }

    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
        if !table::is_followed_in_fact(fd) || message.is_null() {
            let trip = call::detour(fd, ODD);
            let result = end(trip, flags, real::recvmsg(fd, message, flags), || None);
            if result >= 0 && (*message).msg_controllen > 0 && life::is_enabled() {
                inside::run(|| message::passed_fds(&*message).for_each(inherited::adopt_passed));
            }
            return result;
        }
        if let Some(pass) = table::pass(fd, flags) {
            return pass.moved(Direction::Receive, real::recvmsg(fd, message, flags));
        }
        let served = receive(fd, (*message).msg_iov, (*message).msg_iovlen, flags, #[inline(always)] move |socket, received| {
            let header = &mut *message;
            address::write(received.from, header.msg_name.cast(), &raw mut header.msg_namelen);
            header.msg_flags = (flags & libc::MSG_CMSG_CLOEXEC) | (c_int::from(received.truncated) * libc::MSG_TRUNC);
            message::write_controls(socket, received, header);
            received.len
        });
        let trip = match served {
            Served::Returned(result) => return result,
            Served::Kernel(trip) => trip,
        };
        let room = (*message).msg_controllen;
        let offset = if room == 0 { 0 } else { drop_offset(fd, flags) };
        let result = match trip.wants_sender() {
            true => receive_named(trip, fd, &mut *message, flags),
            false => end(trip, flags, real::recvmsg(fd, message, flags), || None),
        };
        if result >= 0 && offset != 0 {
            message::amend_drops(&mut *message, room, |count| tell_drops(fd, count, offset));
        }
        result
    }

    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int {
        let limit = timeout.as_ref().map(duration);
        let is_odd = messages.is_null() || limit == Some(None);
        let haste = if count == 0 || flags & MSG_ERRQUEUE != 0 { libc::MSG_DONTWAIT } else { 0 };
        let begun = on_socket(fd, |socket| {
            if is_odd { Err(Stop::Kernel(calls::detour(socket, ODD))) } else { calls::begin_many(socket, flags | haste) }?;
            // It may have waited, and the number become another's.
            if table::stands_for(fd, socket) { Ok(0) } else { Err(rustix::io::Errno::BADF.into()) }
        });
        if let Served::Returned(..0) = begun {
            return -1;
        }
        if let Served::Kernel(trip) = begun {
            let call = || real::recvmmsg(fd, messages, count, flags, timeout);
            return match if is_odd { 0 } else { drop_offset(fd, flags) } {
                0 => receive_batch(trip, messages, count, flags, call),
                offset => receive_batch(trip, messages, count, flags, || amend_batch(fd, messages, count, offset, call)),
            };
        }
        if flags & MSG_ERRQUEUE == 0 && let Some(error) = with_socket(fd, calls::take_stream_error).flatten() {
            crate::errno::errno().set(error.raw_os_error());
            return -1;
        }
        let (mut left, errno) = (limit.flatten(), crate::errno::errno().get());
        let done = receive_many(count as usize, flags, &mut left, |index, flags| {
            let message = &mut *messages.add(index);
            c_uint::try_from(recvmsg(fd, &raw mut message.msg_hdr, flags)).map(|len| message.msg_len = len).is_ok()
        });
        let Some(done) = done else { return -1 };
        if let Some(left) = left {
            *timeout = timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() };
        }
        crate::errno::errno().set(errno);
        done as c_int
    }

    fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize {
        check_room(len, room);
        read(fd, buffer, len)
    }

    fn __recv_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int) -> isize {
        check_room(len, room);
        recv(fd, buffer, len, flags)
    }

    fn __recvfrom_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize, flags: c_int, from: *mut sockaddr, length: *mut socklen_t) -> isize {
        check_room(len, room);
        recvfrom(fd, buffer, len, flags, from, length)
    }
}

/// Serves a receive if `fd` is a socket which may be outside the kernel. `finish` makes the call's result.
///
/// # Safety
/// The vectors describe memory that may be written.
#[inline(always)]
unsafe fn receive(
    fd: c_int,
    parts: *const iovec,
    count: usize,
    flags: c_int,
    finish: impl Fn(&Socket, &Received) -> usize + Copy,
) -> Served {
    #[inline(never)]
    unsafe fn anyhow(
        fd: c_int,
        parts: *const iovec,
        count: usize,
        flags: c_int,
        finish: &dyn Fn(&Socket, &Received) -> usize,
    ) -> Served {
        on_socket(fd, |socket| {
            // SAFETY: the caller vouches for them.
            let outcome = unsafe { with_parts(parts, count, |parts| calls::receive(socket, parts, flags)) };
            outcome
                .unwrap_or_else(|| Err(Stop::Kernel(calls::detour(socket, ODD))))
                .map(|received| finish(socket, &received))
        })
    }
    if !table::is_followed(fd) {
        return Served::Kernel(Trip::UNFOLLOWED);
    }
    // SAFETY: the caller vouches for them.
    unsafe {
        if let Some(buffer) = message::sole_part(parts, count)
            && let Some(served) = by_hint(
                fd,
                #[inline(always)]
                |hint| hint.receive(|socket| table::stands_for(fd, socket), &mut *buffer, flags, finish),
            )
        {
            return served;
        }
        call::in_kernel(fd, flags).map_or_else(|| anyhow(fd, parts, count, flags, &{ finish }), Served::Kernel)
    }
}

/// Serves a call that does not ask for the sender.
///
/// # Safety
/// The vectors describe memory that may be written.
#[inline(always)]
unsafe fn receive_parts(
    fd: c_int,
    parts: *const iovec,
    count: usize,
    flags: c_int,
    call: impl FnOnce() -> isize,
) -> isize {
    // SAFETY: the caller vouches for them.
    unsafe {
        match receive(fd, parts, count, flags, |_, received| received.len) {
            Served::Returned(result) => result,
            Served::Kernel(trip) if trip.wants_sender() => {
                receive_named(trip, fd, &mut message::header(parts, count), flags)
            }
            Served::Kernel(trip) => end(trip, flags, call(), || None),
        }
    }
}

/// Has the kernel receive a datagram and name its sender, even if the program does not care.
///
/// # Safety
/// The header is valid.
unsafe fn receive_named(trip: Trip, fd: c_int, header: &mut msghdr, flags: c_int) -> isize {
    let mut room = Room::new();
    let mut copy = match header.msg_name.is_null() {
        true => msghdr { msg_name: room.pointer().cast(), msg_namelen: room.length, ..*header },
        false => *header,
    };
    let offered = copy.msg_namelen;
    // SAFETY: the copy is as valid as the header.
    let result = unsafe { real::recvmsg(fd, &raw mut copy, flags) };
    (header.msg_controllen, header.msg_flags) = (copy.msg_controllen, copy.msg_flags);
    if !header.msg_name.is_null() {
        header.msg_namelen = copy.msg_namelen;
    }
    // SAFETY: the kernel has written that much.
    end(trip, flags, result, || unsafe { address::read(copy.msg_name.cast(), offered.min(copy.msg_namelen)) })
}

/// Has the kernel receive a batch, and name the first sender even if the program does not care.
///
/// # Safety
/// The headers are valid or null.
unsafe fn receive_batch(
    trip: Trip,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    call: impl FnOnce() -> c_int,
) -> c_int {
    let mut room = Room::new();
    // SAFETY: the caller vouches for the headers. The kernel has filled in as many as it says.
    unsafe {
        let first = messages.as_mut().filter(|_| count > 0 && trip.wants_sender()).map(|first| &raw mut first.msg_hdr);
        let lent = first.filter(|first| (**first).msg_name.is_null()).map(|first| {
            (*first).msg_name = room.pointer().cast();
            (first, std::mem::replace(&mut (*first).msg_namelen, room.length))
        });
        let result = call();
        trip.end_with(|mut visit| {
            for message in (0..result).filter(|_| consumes(flags)).map(|at| &*messages.add(at as usize)) {
                let from = address::read(message.msg_hdr.msg_name.cast(), message.msg_hdr.msg_namelen);
                visit.count(Direction::Receive, message.msg_len as usize, from);
            }
            visit.finish();
        });
        if let Some((first, length)) = lent {
            ((*first).msg_name, (*first).msg_namelen) = (ptr::null_mut(), length);
        }
        result
    }
}

/// What to add to the counts of drops that the kernel gives with the datagrams of `fd`.
fn drop_offset(fd: c_int, flags: c_int) -> u32 {
    let offset = |socket: &Arc<Socket>| socket.habits.drop_offset() * u32::from(socket.habits.tells_drops());
    with_any_socket(fd, offset).filter(|_| flags & MSG_ERRQUEUE == 0).unwrap_or(0)
}

fn tell_drops(fd: c_int, count: u32, offset: u32) -> u32 {
    with_any_socket(fd, |socket| socket.habits.tell_drops(count.wrapping_add(offset))).unwrap_or(count)
}

/// Makes a `call` that receives a batch, and adds `offset` to each count of drops.
///
/// # Safety
/// The headers are valid.
#[cold]
unsafe fn amend_batch(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    offset: u32,
    call: impl FnOnce() -> c_int,
) -> c_int {
    let mut rooms = [0u16; MOST_MESSAGES];
    // SAFETY: the caller vouches for the headers. The kernel has filled in as many as it says.
    unsafe {
        for (at, room) in rooms.iter_mut().enumerate().take(count as usize) {
            *room = (*messages.add(at)).msg_hdr.msg_controllen.try_into().unwrap_or(u16::MAX);
        }
        let result = call();
        for (at, room) in rooms.into_iter().enumerate().take(result.max(0) as usize).filter(|(_, room)| *room > 0) {
            message::amend_drops(&mut (*messages.add(at)).msg_hdr, room.into(), |count| tell_drops(fd, count, offset));
        }
        result
    }
}

fn consumes(flags: c_int) -> bool {
    flags & (MSG_PEEK | MSG_ERRQUEUE) == 0
}

#[inline]
fn end(trip: Trip, flags: c_int, result: isize, sender: impl FnOnce() -> Option<std::net::SocketAddr>) -> isize {
    if consumes(flags) {
        return trip.moved(Direction::Receive, result, sender);
    }
    trip.end_with(Visit::finish);
    result
}
