//! Socket options by name. Each macro gives its methods to a type that has `handle`.

/// A setter and a getter for each integer option.
macro_rules! integer_options {
    ($($(#[$doc:meta])* $setter:ident, $getter:ident: $kind:ty = $level:ident, $name:ident;)*) => {$(
        #[doc = concat!("Sets `", stringify!($name), "`,")]
        $(#[$doc])*
        pub fn $setter(&self, value: $kind) -> io::Result<()> {
            self.set_option(libc::$level, libc::$name, value as i32)
        }

        #[doc = concat!("Reads `", stringify!($name), "`.")]
        pub fn $getter(&self) -> io::Result<$kind> {
            self.option(libc::$level, libc::$name).map($crate::net::options::FromInteger::from_integer)
        }
    )*};
}

/// What TCP and UDP sockets have alike.
macro_rules! socket_options {
    () => {
        /// The address of this end.
        pub fn local_addr(&self) -> io::Result<SocketAddr> {
            self.handle().local_addr()
        }

        /// Takes `SO_ERROR`, the error that the next call would give.
        pub fn take_error(&self) -> io::Result<Option<io::Error>> {
            let code = self.option(libc::SOL_SOCKET, libc::SO_ERROR)?;
            Ok((code != 0).then(|| io::Error::from_raw_os_error(code)))
        }

        /// Sets an integer option that has no method of its own, as `setsockopt` does.
        ///
        /// Unlike a call on the descriptor, it leaves the socket accelerated if a lane can honour the option.
        pub fn set_option(&self, level: i32, name: i32, value: i32) -> io::Result<()> {
            self.handle().set_option(level, name, &value.to_ne_bytes())
        }

        /// Reads an integer option, as `getsockopt` does.
        pub fn option(&self, level: i32, name: i32) -> io::Result<i32> {
            self.handle().int_option(level, name)
        }

        /// Sets `SO_BINDTODEVICE`, which keeps the socket to the interface of this name, and a connection in the kernel.
        /// `None` frees it.
        pub fn bind_device(&self, interface: Option<&[u8]>) -> io::Result<()> {
            self.handle().set_option(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, interface.unwrap_or_default())
        }

        /// Reads `SO_BINDTODEVICE`.
        pub fn device(&self) -> io::Result<Option<Vec<u8>>> {
            let mut name = [0; libc::IFNAMSIZ];
            let len = self.handle().option(libc::SOL_SOCKET, libc::SO_BINDTODEVICE, &mut name)?;
            Ok(name[..len].split_last().map(|(_nul, name)| name.to_vec()))
        }

        /// Lends the descriptor to `work`, as for `socket2::SockRef`, and goes on accelerated afterwards.
        ///
        /// The kernel has the socket meanwhile, so any call on the descriptor is right. `work` must not pass it to
        /// another process or add it to an epoll set. A duplicate that outlives `work` keeps the socket in the kernel.
        pub fn with_fd<R>(&self, work: impl FnOnce(std::os::fd::BorrowedFd<'_>) -> R) -> R {
            self.handle().with_fd(work)
        }

        $crate::net::options::integer_options! {
            /// the time to live of the IPv4 packets that it sends.
            set_ttl, ttl: u32 = IPPROTO_IP, IP_TTL;
            /// the hop limit of the IPv6 packets that it sends.
            set_unicast_hops_v6, unicast_hops_v6: u32 = IPPROTO_IPV6, IPV6_UNICAST_HOPS;
            /// the type of service of the IPv4 packets that it sends.
            set_tos_v4, tos_v4: u32 = IPPROTO_IP, IP_TOS;
            /// the traffic class of the IPv6 packets that it sends.
            set_tclass_v6, tclass_v6: u32 = IPPROTO_IPV6, IPV6_TCLASS;
            /// which keeps an IPv6 socket that is yet to be bound from serving IPv4 too.
            set_only_v6, only_v6: bool = IPPROTO_IPV6, IPV6_V6ONLY;
            /// in bytes. Linux doubles the value.
            set_send_buffer_size, send_buffer_size: u32 = SOL_SOCKET, SO_SNDBUF;
            /// in bytes. Linux doubles the value.
            set_recv_buffer_size, recv_buffer_size: u32 = SOL_SOCKET, SO_RCVBUF;
            /// with which a port can be bound while connections in TIME-WAIT still have it.
            set_reuseaddr, reuseaddr: bool = SOL_SOCKET, SO_REUSEADDR;
            /// with which several sockets bind one port, and share its peers out.
            set_reuseport, reuseport: bool = SOL_SOCKET, SO_REUSEPORT;
            /// with which the timestamped receives tell when their data arrived.
            set_timestamps, timestamps: bool = SOL_SOCKET, SO_TIMESTAMPNS;
        }
    };
}

/// What only TCP sockets have.
macro_rules! tcp_options {
    () => {
        /// Sets `SO_LINGER`: how long, in whole seconds, a drop waits for the peer to acknowledge what was sent.
        pub fn set_linger(&self, dur: Option<Duration>) -> io::Result<()> {
            self.handle().set_option(libc::SOL_SOCKET, libc::SO_LINGER, &$crate::net::options::linger(dur))
        }

        /// Makes a drop reset the connection.
        pub fn set_zero_linger(&self) -> io::Result<()> {
            self.set_linger(Some(Duration::ZERO))
        }

        /// Reads `SO_LINGER`.
        pub fn linger(&self) -> io::Result<Option<Duration>> {
            let mut fields = [[0; 4]; 2];
            self.handle().option(libc::SOL_SOCKET, libc::SO_LINGER, fields.as_flattened_mut())?;
            let [is_on, seconds] = fields.map(u32::from_ne_bytes);
            Ok((is_on != 0).then(|| Duration::from_secs(seconds.into())))
        }

        $crate::net::options::integer_options! {
            /// with which a small write is sent at once even while earlier ones are unacknowledged.
            set_nodelay, nodelay: bool = IPPROTO_TCP, TCP_NODELAY;
            /// with which the next segments are acknowledged at once. It wears off by itself.
            set_quickack, quickack: bool = IPPROTO_TCP, TCP_QUICKACK;
            /// with which a silent peer is probed.
            set_keepalive, keepalive: bool = SOL_SOCKET, SO_KEEPALIVE;
        }
    };
}

pub(crate) use {integer_options, socket_options, tcp_options};

/// What an integer option is read as.
pub(crate) trait FromInteger {
    fn from_integer(value: i32) -> Self;
}

impl FromInteger for bool {
    fn from_integer(value: i32) -> Self {
        value != 0
    }
}

impl FromInteger for u32 {
    fn from_integer(value: i32) -> Self {
        value.cast_unsigned()
    }
}

/// A `struct linger`.
pub(crate) fn linger(span: Option<std::time::Duration>) -> Vec<u8> {
    let seconds = span.unwrap_or_default().as_secs().try_into().unwrap_or(i32::MAX);
    [span.is_some().into(), seconds].map(i32::to_ne_bytes).concat()
}
