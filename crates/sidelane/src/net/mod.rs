//! [`std::net`], accelerated. Each type has the stable methods and traits of its namesake, with the same results.
//!
//! # Descriptors
//! While a connection is in a lane its kernel socket is frozen, and a system call on it would go wrong. So
//! [`as_fd`](std::os::fd::AsFd::as_fd), `as_raw_fd` and the conversions to `OwnedFd` and the std types first hand
//! the socket back. It goes on working at the kernel's speed, until its `accelerate` says that the descriptor is no
//! longer used. To stay accelerated, borrow the descriptor by `with_fd`, and wait with a [`Poller`](crate::Poller).
//!
//! A socket that is converted *from* a std type or a descriptor is promoted once no other process holds it. It stays
//! in the kernel if this process has another descriptor for it.
//!
//! # Signals
//! A signal's handler runs at once, but a call that waits in a lane then goes on waiting, as under `SA_RESTART`.
//! A handler must not use these sockets, fork or exit by `exit`.

mod batch;
mod builder;
mod common;
mod followed;
pub(crate) mod handle;
mod listener;
pub(crate) mod options;
pub(crate) mod stream;
mod udp;

use std::io;
pub use std::net::{
    AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, SocketAddrV4, SocketAddrV6, ToSocketAddrs,
};

pub use batch::Datagram;
pub use builder::SocketBuilder;
pub use listener::{Incoming, TcpListener};
pub use stream::TcpStream;
pub use udp::UdpSocket;

/// Tries each address in turn, and gives the first success or the last error.
fn each_address<T>(addr: impl ToSocketAddrs, mut attempt: impl FnMut(SocketAddr) -> io::Result<T>) -> io::Result<T> {
    let mut last = None;
    for address in addr.to_socket_addrs()? {
        match attempt(address) {
            Err(error) => last = Some(error),
            success => return success,
        }
    }
    Err(last.unwrap_or_else(no_address))
}

pub(crate) fn no_address() -> io::Error {
    invalid("could not resolve to any addresses")
}

pub(crate) fn invalid(message: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

const ZERO_TIMEOUT: &str = "cannot set a 0 duration timeout";
