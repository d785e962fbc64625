//! The header's functions, in its order.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::net::TcpStream;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::time::Duration;

use libc::{sockaddr, sockaddr_storage, socklen_t};
use sidelane::Mode;
use sidelane::direct::{Backlog, Prepared, Sockets, Stream};

use crate::convert::{self, Out, given};
use crate::failure::{self, invalid};
use crate::names::{Name, Names, Socket};
use crate::stack::{Handler, Stack};

type Filler = extern "C" fn(*mut c_void, usize, *mut c_void);

/// Makes what C gets of a call.
#[inline]
fn number(call: impl FnOnce() -> io::Result<c_int>) -> c_int {
    call().unwrap_or_else(|error| failure::note(&error))
}

#[inline]
fn status(call: impl FnOnce() -> io::Result<()>) -> c_int {
    number(|| call().map(|()| 0))
}

#[inline]
fn on_sockets(stack: Option<&Stack>, call: impl FnOnce(&mut Sockets, &mut Names) -> io::Result<()>) -> c_int {
    status(|| given(stack)?.with(call))
}

#[inline]
fn on_stream(stack: Option<&Stack>, name: Name, call: impl FnOnce(&mut Sockets, Stream) -> io::Result<()>) -> c_int {
    on_sockets(stack, |sockets, names| call(sockets, names.stream(name)?))
}

/// For a call that makes a socket.
fn name(stack: Option<&Stack>, out: Out<Name>, make: impl FnOnce(&mut Sockets, &Names) -> io::Result<Socket>) -> c_int {
    on_sockets(stack, |sockets, names| {
        let (out, socket) = (given(out)?, make(sockets, names)?);
        out.write(names.add(socket));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_error() -> *const c_char {
    failure::latest()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_stack_open(interface: *const c_char, stack: Out<Box<Stack>>) -> c_int {
    status(|| {
        // SAFETY: the header asks for a string.
        let interface = given((!interface.is_null()).then(|| unsafe { CStr::from_ptr(interface) }))?;
        given(stack)?.write(Box::new(Stack::open(&interface.to_string_lossy())?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_stack_close(stack: *mut Stack) -> c_int {
    status(|| {
        // SAFETY: it came from `sidelane_stack_open`, and it is freed only if no call on it is under way.
        unsafe {
            if stack.as_ref().map(|stack| stack.whole().map(drop)).transpose()?.is_some() {
                drop(Box::from_raw(stack));
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_stack_poll(stack: Option<&Stack>, handler: Option<Handler>, argument: *mut c_void) -> c_int {
    number(|| given(stack)?.poll(given(handler)?, argument))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_stack_wait(stack: Option<&Stack>, nanoseconds: u64) -> c_int {
    status(|| given(stack)?.whole().map(|mut stack| stack.wait(Duration::from_nanos(nanoseconds))))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_stack_mode(stack: Option<&Stack>) -> *const c_char {
    match given(stack).and_then(|stack| stack.with(|sockets, _| Ok(sockets.mode()))) {
        Ok(Mode::ZeroCopy) => c"zero-copy".as_ptr(),
        Ok(Mode::Copy) => c"copy".as_ptr(),
        Ok(Mode::Tc) => c"tc".as_ptr(),
        Ok(Mode::Pipe) => c"pipe".as_ptr(),
        Err(error) => {
            failure::note(&error);
            std::ptr::null()
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_socket_set_context(stack: Option<&Stack>, socket: Name, context: *mut c_void) -> c_int {
    on_sockets(stack, |_, names| names.set_context(socket, context))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_socket_local_address(stack: Option<&Stack>, socket: Name, out: Out<sockaddr_storage>) -> c_int {
    on_sockets(stack, |sockets, names| {
        given(out)?.write(convert::stored(match names.socket(socket)? {
            Socket::Stream(stream) => sockets.local_addr(stream)?,
            Socket::Listener(listener) => listener.local_addr(),
            Socket::Udp(port) => port.local_addr(),
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_socket_close(stack: Option<&Stack>, socket: Name) -> c_int {
    on_sockets(stack, |sockets, names| {
        let socket = names.socket(socket)?;
        match socket {
            Socket::Stream(stream) => sockets.close(stream),
            Socket::Listener(listener) => sockets.unlisten(listener),
            Socket::Udp(port) => sockets.unbind(port),
        }
        names.remove(socket);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_tcp_connect(
    stack: Option<&Stack>,
    peer: *const sockaddr,
    len: socklen_t,
    stream: Out<Name>,
) -> c_int {
    // SAFETY: the header asks for an address of that length.
    let peer = unsafe { convert::address(peer, len) };
    name(stack, stream, |sockets, _| sockets.connect(peer?).map(Socket::Stream))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_tcp_listen(
    stack: Option<&Stack>,
    local: *const sockaddr,
    len: socklen_t,
    established: c_uint,
    listener: Out<Name>,
) -> c_int {
    // SAFETY: the header asks for an address of that length.
    let (local, usual) = (unsafe { convert::address(local, len) }, Backlog::default());
    let backlog = if established == 0 { usual } else { Backlog { established: established as usize, ..usual } };
    name(stack, listener, |sockets, _| sockets.listen(local?, backlog).map(Socket::Listener))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_accept(stack: Option<&Stack>, listener: Name, stream: Out<Name>) -> c_int {
    name(stack, stream, |sockets, names| {
        Ok(Socket::Stream(sockets.accept(names.listener(listener)?).ok_or(io::ErrorKind::WouldBlock)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_tcp_adopt(stack: Option<&Stack>, fd: c_int, stream: Out<Name>) -> c_int {
    name(stack, stream, |sockets, _| {
        // SAFETY: it takes no pointer.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is open, and the caller gives it up unless this fails.
        sockets.adopt(unsafe { TcpStream::from_raw_fd(fd) }).map(Socket::Stream).map_err(|refused| {
            let _callers = refused.socket.into_raw_fd();
            refused.error
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_hand_back(stack: Option<&Stack>, stream: Name) -> c_int {
    number(|| {
        given(stack)?.with(|sockets, names| {
            let stream = names.stream(stream)?;
            let socket = sockets.hand_back(stream)?;
            names.remove(Socket::Stream(stream));
            Ok(socket.into_raw_fd())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_peer_address(stack: Option<&Stack>, stream: Name, out: Out<sockaddr_storage>) -> c_int {
    on_stream(stack, stream, |sockets, stream| {
        given(out)?.write(convert::stored(sockets.peer_addr(stream)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_tcp_send(stack: Option<&Stack>, stream: Name, bytes: *const c_void, len: usize) -> isize {
    // SAFETY: the header asks for so many bytes.
    let (bytes, mut taken) = (unsafe { convert::bytes(bytes, len) }, 0);
    match on_stream(stack, stream, |sockets, stream| sockets.send(stream, bytes?).map(|len| taken = len)) {
        0 => taken.cast_signed(),
        failure => failure as isize,
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_send_with(
    stack: Option<&Stack>,
    stream: Name,
    len: usize,
    fill: Option<Filler>,
    argument: *mut c_void,
) -> c_int {
    on_stream(stack, stream, |sockets, stream| {
        let fill = given(fill)?;
        sockets.send_with(stream, len, |room| fill(room.as_mut_ptr().cast(), room.len(), argument))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_send_prepared(stack: Option<&Stack>, stream: Name, message: Option<&Prepared>) -> c_int {
    on_stream(stack, stream, |sockets, stream| sockets.send_prepared(stream, given(message)?))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_warm(stack: Option<&Stack>, stream: Name, len: usize) -> c_int {
    number(|| given(stack)?.with(|sockets, names| Ok(sockets.warm(names.stream(stream)?, len).into())))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_set_paused(stack: Option<&Stack>, stream: Name, is_paused: c_int) -> c_int {
    on_stream(stack, stream, |sockets, stream| sockets.set_paused(stream, is_paused != 0))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_shutdown(stack: Option<&Stack>, stream: Name) -> c_int {
    on_stream(stack, stream, Sockets::shutdown)
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_tcp_abort(stack: Option<&Stack>, stream: Name) -> c_int {
    on_sockets(stack, |sockets, names| {
        let stream = names.stream(stream)?;
        sockets.abort(stream);
        names.remove(Socket::Stream(stream));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_udp_bind(
    stack: Option<&Stack>,
    local: *const sockaddr,
    len: socklen_t,
    port: Out<Name>,
) -> c_int {
    // SAFETY: the header asks for an address of that length.
    let local = unsafe { convert::address(local, len) };
    name(stack, port, |sockets, _| sockets.bind(local?).map(Socket::Udp))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_udp_join(
    stack: Option<&Stack>,
    group: *const sockaddr,
    source: *const sockaddr,
    len: socklen_t,
    port: Out<Name>,
) -> c_int {
    // SAFETY: the header asks for addresses of that length.
    let (group, source) =
        unsafe { (convert::address(group, len), (!source.is_null()).then(|| convert::address(source, len))) };
    let sources = source.transpose().map(|source| source.map(|source| source.ip()));
    name(stack, port, |sockets, _| sockets.join(group?, sources?.as_slice()).map(Socket::Udp))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_udp_send_to(
    stack: Option<&Stack>,
    port: Name,
    bytes: *const c_void,
    len: usize,
    peer: *const sockaddr,
    peer_len: socklen_t,
) -> c_int {
    // SAFETY: the header asks for so many bytes, and for an address of that length.
    let (bytes, peer) = unsafe { (convert::bytes(bytes, len), convert::address(peer, peer_len)) };
    on_sockets(stack, |sockets, names| sockets.send_to(names.udp(port)?, bytes?, peer?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_prepared_new(bytes: *const c_void, len: usize, message: Out<Box<Prepared>>) -> c_int {
    status(|| {
        // SAFETY: the header asks for so many bytes.
        given(message)?.write(Box::new(Prepared::new(unsafe { convert::bytes(bytes, len) }?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sidelane_prepared_patch(
    message: Option<&mut Prepared>,
    offset: usize,
    bytes: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: the header asks for so many bytes.
        let (message, bytes) = (given(message)?, unsafe { convert::bytes(bytes, len) }?);
        let fits = offset.checked_add(len).is_some_and(|end| end <= message.len());
        fits.then(|| message.patch(offset, bytes)).ok_or_else(|| invalid("the patch reaches beyond the message"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_prepared_free(_message: Option<Box<Prepared>>) {}
