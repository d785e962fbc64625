//! The names of a stack's sockets, and what a poll reports about them.

use std::io;
use std::net::{SocketAddr, TcpStream};

use sidelane_flow::Reason;
use sidelane_lane::Handle;

/// Names a TCP connection of one stack. Once that has ended, calls with the name fail with `NotConnected`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stream(pub(super) Handle);

/// Names a listening port of one stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Listener(pub(super) SocketAddr);

impl Listener {
    /// The address that it listens on.
    pub fn local_addr(self) -> SocketAddr {
        self.0
    }
}

/// Names a UDP port of one stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Udp(pub(super) SocketAddr);

impl Udp {
    /// The address that it is bound to.
    pub fn local_addr(self) -> SocketAddr {
        self.0
    }
}

/// What has happened. Its bytes are lent for the length of the handler's call.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A [`connect`](super::Sockets::connect) has succeeded.
    Connected(Stream),
    /// One more connection can be [accepted](super::Sockets::accept).
    Acceptable(Listener),
    /// The next bytes of a stream, which count as read. Those that arrive in order are still in their frame.
    Data {
        /// The stream.
        stream: Stream,
        /// At least one byte.
        bytes: &'a [u8],
    },
    /// A datagram.
    Datagram {
        /// The port that it came to.
        socket: Udp,
        /// Its sender.
        from: SocketAddr,
        /// Its payload.
        bytes: &'a [u8],
    },
    /// A stream that did not take all of a send has room again.
    Writable(Stream),
    /// The peer will send no more. The stream can still send, and must be [closed](super::Sockets::close).
    Finished(Stream),
    /// A stream was refused, reset or timed out, and has ended.
    Failed {
        /// The stream.
        stream: Stream,
        /// The cause.
        error: io::Error,
    },
    /// An adopted stream had to go back to the kernel, with all its bytes. It goes on as `socket`, which can be
    /// adopted again.
    HandedBack {
        /// Its name until now.
        stream: Stream,
        /// The connection.
        socket: TcpStream,
        /// Why it left.
        reason: Reason,
    },
}
