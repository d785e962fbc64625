//! Sockets whose options must be set before they bind or connect.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
use sidelane_flow::Protocol;

use super::handle::Handle;
use super::{TcpListener, TcpStream, UdpSocket, each_address, invalid, options};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 4096;

/// The options of a socket that is yet to be made. One builder can make many.
///
/// ```no_run
/// use sidelane::net::SocketBuilder;
///
/// let options = SocketBuilder::new().nodelay(true).tos(0xb8);
/// let session = options.clone().local_addr("192.0.2.1:4000".parse().unwrap()).connect("192.0.2.7:7000")?;
/// let listener = options.reuseport(true).listen("0.0.0.0:7001")?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "it makes no socket until it connects, listens or binds"]
pub struct SocketBuilder {
    settings: Vec<Setting>,
    local: Option<SocketAddr>,
    backlog: Option<u32>,
    connect_timeout: Option<Duration>,
    is_nonblocking: bool,
}

#[derive(Clone, Debug)]
struct Setting {
    /// For an error's message.
    label: &'static str,
    level: i32,
    name: i32,
    value: Vec<u8>,
}

macro_rules! settings {
    ($($(#[$doc:meta])* $method:ident: $kind:ty = $($level:ident $name:ident),+;)*) => {$(
        $(#[$doc])*
        pub fn $method(self, value: $kind) -> Self {
            self$(.integer(stringify!($name), $level, libc::$name, value.into()))+
        }
    )*};
}

impl SocketBuilder {
    /// With nothing set, it makes blocking sockets with the options that std gives them.
    pub fn new() -> Self {
        Self::default()
    }

    settings! {
        /// `SO_REUSEADDR`: the port can be bound while connections in TIME-WAIT still have it. A listener has it
        /// unless this says otherwise.
        reuseaddr: bool = SOL_SOCKET SO_REUSEADDR;
        /// `SO_REUSEPORT`: several sockets bind one port, and the kernel shares its peers out among them.
        reuseport: bool = SOL_SOCKET SO_REUSEPORT;
        /// `SO_SNDBUF`, in bytes.
        send_buffer_size: u32 = SOL_SOCKET SO_SNDBUF;
        /// `SO_RCVBUF`, in bytes.
        recv_buffer_size: u32 = SOL_SOCKET SO_RCVBUF;
        /// `SO_BROADCAST`: datagrams may be sent to a broadcast address.
        broadcast: bool = SOL_SOCKET SO_BROADCAST;
        /// `SO_TIMESTAMPNS`: the timestamped receives tell when their data arrived.
        timestamps: bool = SOL_SOCKET SO_TIMESTAMPNS;
        /// `TCP_NODELAY`: a small write is sent at once even while earlier ones are unacknowledged.
        nodelay: bool = IPPROTO_TCP TCP_NODELAY;
        /// `IPV6_V6ONLY`: an IPv6 socket does not serve IPv4 too.
        only_v6: bool = IPPROTO_IPV6 IPV6_V6ONLY;
        /// The time to live or the hop limit of the packets that it sends.
        ttl: u8 = IPPROTO_IP IP_TTL, IPPROTO_IPV6 IPV6_UNICAST_HOPS;
        /// The type of service or the traffic class of the packets that it sends.
        tos: u8 = IPPROTO_IP IP_TOS, IPPROTO_IPV6 IPV6_TCLASS;
    }

    /// Probes a peer that has been silent for `idle`, at each `interval`, and gives up after so many `probes`. The
    /// spans count in whole seconds, from one.
    pub fn keepalive(self, idle: Duration, interval: Duration, probes: u8) -> Self {
        self.integer("SO_KEEPALIVE", SOL_SOCKET, libc::SO_KEEPALIVE, 1)
            .integer("TCP_KEEPIDLE", IPPROTO_TCP, libc::TCP_KEEPIDLE, idle.as_secs().into())
            .integer("TCP_KEEPINTVL", IPPROTO_TCP, libc::TCP_KEEPINTVL, interval.as_secs().into())
            .integer("TCP_KEEPCNT", IPPROTO_TCP, libc::TCP_KEEPCNT, probes.into())
    }

    /// `TCP_USER_TIMEOUT`: the connection fails once data has gone unacknowledged for so long.
    pub fn user_timeout(self, timeout: Duration) -> Self {
        self.integer("TCP_USER_TIMEOUT", IPPROTO_TCP, libc::TCP_USER_TIMEOUT, timeout.as_millis())
    }

    /// `SO_LINGER`: how long, in whole seconds, a drop waits for what was sent. With zero it resets the connection.
    pub fn linger(self, span: Duration) -> Self {
        self.with("SO_LINGER", SOL_SOCKET, libc::SO_LINGER, options::linger(Some(span)))
    }

    /// `SO_BINDTODEVICE`: the socket keeps to the interface of this name. A connection then stays in the kernel.
    pub fn device(self, interface: &str) -> Self {
        self.with("SO_BINDTODEVICE", SOL_SOCKET, libc::SO_BINDTODEVICE, interface.into())
    }

    /// An integer option that has no method of its own. One that no lane honours keeps the socket in the kernel.
    pub fn option(self, level: i32, name: i32, value: i32) -> Self {
        self.with("an option", level, name, value.to_ne_bytes().into())
    }

    /// The address that [`connect`](Self::connect) binds to first.
    pub fn local_addr(mut self, local: SocketAddr) -> Self {
        self.local = Some(local);
        self
    }

    /// How many connections may wait to be accepted. The default is 4,096.
    pub fn backlog(mut self, backlog: u32) -> Self {
        self.backlog = Some(backlog);
        self
    }

    /// How long a blocking [`connect`](Self::connect) waits for each address. Zero is an error.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout);
        self
    }

    /// Makes the socket's calls fail with [`io::ErrorKind::WouldBlock`] rather than wait.
    ///
    /// [`connect`](Self::connect) then returns while the handshake goes on. That has ended once the stream is writable,
    /// and [`TcpStream::take_error`] tells how.
    pub fn nonblocking(mut self, nonblocking: bool) -> Self {
        self.is_nonblocking = nonblocking;
        self
    }

    /// Connects to the first of the addresses that answers.
    pub fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<TcpStream> {
        each_address(addr, |remote| {
            let handle = self.configure(Handle::open(remote, Protocol::Tcp)?, remote)?;
            if let Some(local) = self.local {
                let is_alike = local.is_ipv4() == remote.is_ipv4();
                is_alike
                    .then_some(())
                    .ok_or_else(|| invalid("the local address is of another family than the peer's"))?;
                handle.bind(local)?;
            }
            TcpStream::dial(handle, remote, self.connect_timeout.filter(|_| !self.is_nonblocking))
        })
    }

    /// Listens on the first of the addresses that can be bound. Its connections inherit the options, but they block.
    pub fn listen<A: ToSocketAddrs>(&self, addr: A) -> io::Result<TcpListener> {
        each_address(addr, |local| {
            let handle = Handle::open(local, Protocol::Tcp)?;
            handle.set_option(SOL_SOCKET, libc::SO_REUSEADDR, &1_i32.to_ne_bytes())?;
            let handle = self.configure(handle, local)?;
            handle.bind(local)?;
            TcpListener::listen(handle, self.backlog.unwrap_or(BACKLOG))
        })
    }

    /// Makes a UDP socket on the first of the addresses that can be bound.
    pub fn bind_udp<A: ToSocketAddrs>(&self, addr: A) -> io::Result<UdpSocket> {
        each_address(addr, |local| {
            let handle = self.configure(Handle::open(local, Protocol::Udp)?, local)?;
            handle.bind(local).map(|()| UdpSocket(handle))
        })
    }

    fn configure(&self, handle: Handle, address: SocketAddr) -> io::Result<Handle> {
        let applies = |setting: &&Setting| setting.level != IPPROTO_IPV6 || address.is_ipv6();
        for Setting { label, level, name, value } in self.settings.iter().filter(applies) {
            let name_it = |error: io::Error| io::Error::new(error.kind(), format!("cannot set {label}: {error}"));
            handle.set_option(*level, *name, value).map_err(name_it)?;
        }
        if self.is_nonblocking {
            handle.set_nonblocking(true)?;
        }
        Ok(handle)
    }

    fn integer(self, label: &'static str, level: i32, name: i32, value: u128) -> Self {
        self.with(label, level, name, i32::try_from(value).unwrap_or(i32::MAX).to_ne_bytes().into())
    }

    fn with(mut self, label: &'static str, level: i32, name: i32, value: Vec<u8>) -> Self {
        self.settings.push(Setting { label, level, name, value });
        self
    }
}
