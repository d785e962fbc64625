//! What the socket types have in common.

/// The methods that `TcpStream` and `UdpSocket` share, for a tuple struct around a `Handle`.
macro_rules! socket_methods {
    () => {
        /// How the socket is accelerated just now, or why it is not and what to do about that.
        pub fn acceleration(&self) -> Result<$crate::Mode, $crate::Error> {
            self.0.acceleration()
        }

        /// The address to which it is connected.
        pub fn peer_addr(&self) -> io::Result<SocketAddr> {
            self.0.peer_addr()
        }

        /// Another handle to the same socket, with the same data, options and acceleration.
        pub fn try_clone(&self) -> io::Result<Self> {
            self.0.try_clone().map(Self)
        }

        /// Makes calls fail with [`io::ErrorKind::WouldBlock`] rather than wait.
        pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
            self.0.set_nonblocking(nonblocking)
        }

        /// Limits how long a read waits before it fails with [`io::ErrorKind::WouldBlock`]. Zero is an error.
        pub fn set_read_timeout(&self, dur: Option<Duration>) -> io::Result<()> {
            self.0.set_timeout(libc::SO_RCVTIMEO, dur)
        }

        /// Limits how long a write waits before it fails with [`io::ErrorKind::WouldBlock`]. Zero is an error.
        pub fn set_write_timeout(&self, dur: Option<Duration>) -> io::Result<()> {
            self.0.set_timeout(libc::SO_SNDTIMEO, dur)
        }

        /// How long a read waits, if not for ever.
        pub fn read_timeout(&self) -> io::Result<Option<Duration>> {
            self.0.timeout(rustix::net::sockopt::Timeout::Recv)
        }

        /// How long a write waits, if not for ever.
        pub fn write_timeout(&self) -> io::Result<Option<Duration>> {
            self.0.timeout(rustix::net::sockopt::Timeout::Send)
        }

        #[inline]
        pub(crate) fn handle(&self) -> &Handle {
            &self.0
        }

        $crate::net::options::socket_options!();
    };
}

/// The conversions of a type that has `AsFd`, and converts from and to `OwnedFd`.
macro_rules! conversions {
    ($name:ident) => {
        impl From<std::net::$name> for $name {
            fn from(socket: std::net::$name) -> Self {
                OwnedFd::from(socket).into()
            }
        }

        impl From<$name> for std::net::$name {
            fn from(socket: $name) -> Self {
                OwnedFd::from(socket).into()
            }
        }

        impl std::os::fd::AsRawFd for $name {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                std::os::fd::AsRawFd::as_raw_fd(&self.as_fd())
            }
        }

        impl std::os::fd::IntoRawFd for $name {
            fn into_raw_fd(self) -> std::os::fd::RawFd {
                std::os::fd::IntoRawFd::into_raw_fd(OwnedFd::from(self))
            }
        }

        impl std::os::fd::FromRawFd for $name {
            unsafe fn from_raw_fd(fd: std::os::fd::RawFd) -> Self {
                // SAFETY: the caller passes an open descriptor that nothing else owns.
                unsafe { <OwnedFd as std::os::fd::FromRawFd>::from_raw_fd(fd) }.into()
            }
        }
    };
}

/// The conversions of a tuple struct around a `Handle`.
macro_rules! handle_conversions {
    ($name:ident, $protocol:expr) => {
        /// Hands the socket back to the kernel, where it stays: see [the module](crate::net#descriptors).
        impl AsFd for $name {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.lend()
            }
        }

        impl From<OwnedFd> for $name {
            fn from(fd: OwnedFd) -> Self {
                Self(Handle::adopt(fd, $protocol))
            }
        }

        impl From<$name> for OwnedFd {
            fn from(socket: $name) -> Self {
                socket.0.into_fd()
            }
        }

        $crate::net::common::conversions!($name);
    };
}

pub(super) use {conversions, handle_conversions, socket_methods};
