//! `sidelane_event`.

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::IntoRawFd;
use std::ptr::{null, null_mut};

use libc::{sockaddr, socklen_t};
use sidelane::direct::Event;
use socket2::SockAddr;

use crate::failure;
use crate::names::{Name, Names, Socket};

#[derive(Clone, Copy)]
#[repr(C)]
enum Kind {
    Connected = 1,
    Acceptable,
    Data,
    Datagram,
    Writable,
    Finished,
    Failed,
    HandedBack,
}

#[repr(C)]
pub(crate) struct RawEvent {
    kind: Kind,
    error: c_int,
    socket: Name,
    context: *mut c_void,
    bytes: *const c_void,
    len: usize,
    from: *const sockaddr,
    from_len: socklen_t,
    fd: c_int,
    reason: *const c_char,
}

/// What an event points to, beside its bytes.
#[derive(Default)]
pub(crate) struct Room {
    from: Option<SockAddr>,
    reason: Option<CString>,
}

impl RawEvent {
    /// Nothing is told of a socket that the caller has closed. A socket that the event ends loses its name.
    #[inline]
    pub(crate) fn new(event: Event<'_>, names: &mut Names, room: &mut Room) -> Option<Self> {
        let (kind, socket, bytes): (_, _, Option<&[u8]>) = match event {
            Event::Connected(stream) => (Kind::Connected, Socket::Stream(stream), None),
            Event::Acceptable(listener) => (Kind::Acceptable, Socket::Listener(listener), None),
            Event::Data { stream, bytes } => (Kind::Data, Socket::Stream(stream), Some(bytes)),
            Event::Datagram { socket, bytes, .. } => (Kind::Datagram, Socket::Udp(socket), Some(bytes)),
            Event::Writable(stream) => (Kind::Writable, Socket::Stream(stream), None),
            Event::Finished(stream) => (Kind::Finished, Socket::Stream(stream), None),
            Event::Failed { stream, .. } => (Kind::Failed, Socket::Stream(stream), None),
            Event::HandedBack { stream, .. } => (Kind::HandedBack, Socket::Stream(stream), None),
            _ => return None,
        };
        let (bytes, len) = bytes.map_or((null(), 0), |bytes| (bytes.as_ptr().cast(), bytes.len()));
        let (from, reason, context) = (null(), null(), null_mut());
        let mut raw = Self { kind, error: 0, socket: 0, context, bytes, len, from, from_len: 0, fd: -1, reason };
        (raw.socket, raw.context) = names.of(socket)?;
        match event {
            Event::Datagram { from, .. } => {
                let from = room.from.insert(from.into());
                (raw.from, raw.from_len) = (from.as_ptr().cast(), from.len());
            }
            Event::Failed { error, .. } => raw.error = -failure::note(&error),
            Event::HandedBack { socket, reason, .. } => {
                (raw.fd, raw.reason) = (socket.into_raw_fd(), room.reason.insert(failure::text(&reason)).as_ptr());
            }
            _ => {}
        }
        if matches!(kind, Kind::Failed | Kind::HandedBack) {
            names.remove(socket);
        }
        Some(raw)
    }
}
