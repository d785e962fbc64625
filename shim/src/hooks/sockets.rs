//! Making, connecting and describing sockets.

use std::ffi::{c_int, c_void};
use std::slice;

use libc::{sockaddr, socklen_t};
use rustix::io::Errno;
use sidelane_flow::{Protocol, Reason};
use sidelane_runtime::process::Epoch;
use sidelane_runtime::{Socket, calls};

use crate::call::{Trip, touch_kernel, with_any_socket, with_socket};
use crate::errno::fail;
use crate::{inside, life, real, survey, table};

hooks! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
        let born = sidelane_runtime::process::epoch();
        let fd = real::socket(domain, kind, protocol);
        let protocol = match (kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC), protocol) {
            _ if ![libc::AF_INET, libc::AF_INET6].contains(&domain) => None,
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Some(Protocol::Tcp),
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Some(Protocol::Udp),
            _ => None,
        };
        if fd >= 0 && life::is_enabled() {
            inside::run(|| match protocol {
                Some(protocol) => survey::follow(fd, Socket::new(fd, protocol, domain == libc::AF_INET6, born)),
                None => table::remove(fd),
            });
        }
        fd
    }

    fn accept(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
        accepted(fd, sidelane_runtime::process::epoch(), real::accept(fd, address, length))
    }

    fn accept4(fd: c_int, address: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int {
        accepted(fd, sidelane_runtime::process::epoch(), real::accept4(fd, address, length, flags))
    }

    fn connect | __connect(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
        let begin = || table::socket(fd).map(|socket| Trip::new(calls::connecting(&socket)));
        let trip = table::is_followed(fd).then(|| inside::run(begin)).flatten().flatten().unwrap_or(Trip::UNFOLLOWED);
        let mut result = checked(real::connect(fd, address, length)).map(drop);
        touch_kernel();
        trip.end_with(|visit| {
            result = visit.amend_connect(result);
            visit.connected();
        });
        result.map_or_else(fail, |()| 0)
    }

    fn bind(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
        let result = real::bind(fd, address, length);
        if result == 0 {
            with_socket(fd, calls::bound);
        }
        result
    }

    fn listen(fd: c_int, backlog: c_int) -> c_int {
        let call = || real::listen(fd, backlog);
        let listen = |socket: &std::sync::Arc<Socket>| {
            let outcome = calls::steadily(socket, || checked(call()));
            outcome.inspect(|_| calls::hand_back(socket, Reason::Listening))
        };
        with_socket(fd, listen).map_or_else(call, unchecked)
    }

    fn shutdown(fd: c_int, how: c_int) -> c_int {
        let call = || real::shutdown(fd, how);
        let shut_down = |socket: &std::sync::Arc<Socket>| calls::shut_down(socket, || checked(call()));
        touch_kernel();
        let is_valid = (libc::SHUT_RD..=libc::SHUT_RDWR).contains(&how);
        is_valid.then(|| with_socket(fd, shut_down)).flatten().map_or_else(call, unchecked)
    }

    fn getsockname(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
        steadily(fd, || real::getsockname(fd, address, length))
    }

    fn getpeername(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int {
        steadily(fd, || real::getpeername(fd, address, length))
    }

    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int {
        let call = || real::setsockopt(fd, level, name, value, length);
        if value.is_null() || (length as c_int) < 0 {
            return steadily(fd, call);
        }
        let value = slice::from_raw_parts(value.cast(), length as usize);
        with_any_socket(fd, |socket| calls::set_option(socket, level, name, value)).map_or_else(call, |result| result.map_or_else(fail, |()| 0))
    }

    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int {
        let call = || real::getsockopt(fd, level, name, value, length);
        if !table::is_followed(fd) || value.is_null() || length.is_null() || (*length as c_int) < 0 {
            return steadily(fd, call);
        }
        let answer = |socket: &std::sync::Arc<Socket>| {
            calls::option(socket, level, name, slice::from_raw_parts_mut(value.cast(), *length as usize)).map(|len| *length = len as socklen_t)
        };
        with_any_socket(fd, answer).map_or_else(call, |result| result.map_or_else(fail, |()| 0))
    }
}

fn accepted(listener: c_int, born: Epoch, fd: c_int) -> c_int {
    if fd >= 0 && life::is_enabled() {
        inside::run(|| {
            let socket = match table::socket(listener) {
                Some(listener) => Some(Socket::new(fd, Protocol::Tcp, listener.is_ipv6(), born))
                    .inspect(|socket| calls::inherit_options(socket, &listener)),
                // The listener may have been passed in by another process.
                None => Socket::identify(fd, born),
            };
            let Some(socket) = socket else { return table::remove(fd) };
            survey::follow(fd, socket.clone());
            calls::established(&socket);
        });
    }
    fd
}

/// Makes a call that neither waits nor is a cancellation point, while the socket is not in mid-switch.
pub fn steadily(fd: c_int, call: impl Fn() -> c_int) -> c_int {
    with_socket(fd, |socket| calls::steadily(socket, || checked(call()))).map_or_else(call, unchecked)
}

/// Keeps the `errno` of a call that is made inside, which the way out would overwrite.
fn checked(result: c_int) -> Result<c_int, Errno> {
    if result < 0 { Err(Errno::from_raw_os_error(crate::errno::errno().get())) } else { Ok(result) }
}

fn unchecked(outcome: Result<c_int, Errno>) -> c_int {
    outcome.unwrap_or_else(fail)
}
