//! [`tokio::net`], accelerated. Each type has the methods and traits of its namesake, and is as safe to cancel.
//!
//! A socket of [`crate::net`], such as a [`SocketBuilder`](crate::net::SocketBuilder) makes, converts by `try_from` and
//! stays accelerated. What that module says of [descriptors](crate::net#descriptors) holds here too.

mod common;
mod listener;
mod socket;
mod stream;
mod udp;

pub use tokio::net::{ToSocketAddrs, UnixDatagram, UnixListener, UnixSocket, UnixStream, lookup_host, unix};

pub use self::listener::TcpListener;
pub use self::socket::TcpSocket;
pub use self::stream::TcpStream;
pub use self::udp::UdpSocket;

/// The halves of a [`TcpStream`].
pub mod tcp {
    pub use super::stream::halves::{OwnedReadHalf, OwnedWriteHalf, ReadHalf, ReuniteError, WriteHalf};
}
