//! The other end of a flow: a plain Linux socket on the other host.
//!
//! It lives in this process, so that a case reads as one script, but makes its sockets inline, so no shim follows them.
//! In a piped scene it is on this host, and is followed like any other.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::thread;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::scene::{pause, scene};
use crate::sys::Fd;
use crate::transcript::{Address, Bytes, Errno, Outcome};

/// A call that takes longer fails, so that the transcript shows where.
const PATIENCE: Duration = Duration::from_secs(4);
const SIOCOUTQNSD: Opcode = 0x894b;

pub struct Peer {
    socket: OwnedFd,
    kind: SocketType,
    addressed: bool,
}

impl Peer {
    pub fn new(kind: SocketType) -> Self {
        Self::on_port(kind, 0)
    }

    pub fn on_port(kind: SocketType, port: u16) -> Self {
        Self::at(kind, SocketAddr::new(scene().peer.to_canonical(), port))
    }

    pub fn at(kind: SocketType, address: SocketAddr) -> Self {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let open = |path: &str| rustix::fs::open(path, OFlags::CLOEXEC, Mode::empty()).unwrap();
        let enter = |host: OwnedFd| move_into_link_name_space(host.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        let home = open("/proc/thread-self/ns/net");
        let socket = if scene().piped {
            let fd = Fd::socket(family.as_raw().into(), kind.as_raw() as i32 | libc::SOCK_CLOEXEC).unwrap();
            // SAFETY: it is new.
            unsafe { OwnedFd::from_raw_fd(fd.0) }
        } else {
            enter(open(&scene().peer_namespace));
            let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None).unwrap();
            enter(home);
            socket
        };

        net::bind(&socket, &address).unwrap();
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE)).unwrap();
        sockopt::set_socket_timeout(&socket, Timeout::Send, Some(PATIENCE)).unwrap();
        if kind == SocketType::STREAM {
            // Neither Nagle's rule nor pacing may hold back what a case has sent.
            sockopt::set_tcp_nodelay(&socket, true).unwrap();
            sockopt::set_tcp_congestion(&socket, if scene().piped { "cubic" } else { "reno" }).unwrap();
        }
        let peer = Self { socket, kind, addressed: false };
        peer.address().introduce();
        peer
    }

    /// A TCP listener.
    pub fn listener() -> Self {
        let peer = Self::new(SocketType::STREAM);
        net::listen(&peer.socket, 16).unwrap();
        peer
    }

    /// Keeps the window of the connections to come small, so that what is sent to them queues up at the sender.
    pub fn narrow(self) -> Self {
        sockopt::set_socket_recv_buffer_size(&self.socket, 8192).unwrap();
        self
    }

    /// Marks it as the peer of an unconnected socket.
    pub fn addressed(self) -> Self {
        Self { addressed: true, ..self }
    }

    pub fn is_addressed(&self) -> bool {
        self.addressed
    }

    pub fn accept(&self) -> Self {
        Self { socket: net::accept_with(&self.socket, SocketFlags::CLOEXEC).unwrap(), ..*self }
    }

    pub fn connect(self, to: Address) -> Self {
        self.reconnect(to);
        self
    }

    pub fn reconnect(&self, to: Address) {
        net::connect(&self.socket, &to.canonical()).unwrap();
    }

    /// Has it drop every segment without a word, or stop that.
    pub fn set_silent(&self, is_silent: bool) {
        let (level, name) = match scene().carries_ipv4() {
            true => (libc::SOL_IP, libc::IP_MINTTL),
            false => (libc::SOL_IPV6, libc::IPV6_MINHOPCOUNT),
        };
        self.fd().set(level, name, if is_silent { 255 } else { 0 }).unwrap();
    }

    /// Its address, in the form that the socket under test uses.
    pub fn address(&self) -> Address {
        let bound = SocketAddr::try_from(net::getsockname(&self.socket).unwrap()).unwrap();
        Address((scene().peer, bound.port()).into())
    }

    pub fn fd(&self) -> Fd {
        Fd(self.socket.as_raw_fd())
    }

    /// Returns once the bytes have arrived: a veth delivers inside the call that transmits.
    pub fn send(&self, bytes: &[u8]) {
        assert_eq!(self.try_send(bytes), Ok(bytes.len()));
        while self.kind == SocketType::STREAM && self.unsent() > 0 {
            // They leave from another context, which may not have finished when the count drops.
            while self.unsent() > 0 {
                thread::sleep(Duration::from_micros(200));
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    pub fn try_send(&self, bytes: &[u8]) -> Outcome<usize> {
        Ok(net::send(&self.socket, bytes, SendFlags::NOSIGNAL)?)
    }

    pub fn send_urgent(&self, bytes: &[u8]) {
        assert_eq!(net::send(&self.socket, bytes, SendFlags::OOB), Ok(bytes.len()));
    }

    fn unsent(&self) -> i32 {
        // SAFETY: this request stores one int.
        unsafe { ioctl(&self.socket, Getter::<SIOCOUTQNSD, i32>::new()) }.unwrap()
    }

    /// Waits for `len` bytes or the end of the stream, or for one datagram of at most `len` bytes.
    pub fn recv(&self, len: usize) -> Outcome<Bytes> {
        let (mut buffer, mut filled) = (vec![0; len], 0);
        loop {
            match net::recv(&self.socket, &mut buffer[filled..], RecvFlags::empty()) {
                Ok((got, _)) if got == 0 || filled + got == len || self.kind == SocketType::DGRAM => {
                    return Ok(Bytes::first(buffer, filled + got));
                }
                Ok((got, _)) => filled += got,
                Err(rustix::io::Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Reads up to the end of the stream.
    pub fn rest(&self) -> Outcome<Bytes> {
        self.recv(1 << 20)
    }

    /// Whether it has nothing to read, not even the end of the stream, after a pause.
    pub fn hears_nothing(&self) -> bool {
        pause();
        net::recv(&self.socket, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT) == Err(rustix::io::Errno::AGAIN)
    }

    /// The hop limit and the traffic class of the datagram that `send` makes arrive.
    pub fn header_of(&self, send: impl FnOnce()) -> Outcome<Vec<(i32, i32, Bytes)>> {
        let options = match scene().peer.to_canonical().is_ipv4() {
            true => [(libc::SOL_IP, libc::IP_RECVTTL), (libc::SOL_IP, libc::IP_RECVTOS)],
            false => [(libc::SOL_IPV6, libc::IPV6_RECVHOPLIMIT), (libc::SOL_IPV6, libc::IPV6_RECVTCLASS)],
        };
        // rustix knows neither these options nor their messages. The shim passes on a descriptor that it never saw made.
        options.into_iter().try_for_each(|(level, name)| self.fd().set(level, name, 1))?;
        send();
        Ok(self.fd().recvmsg(&[2048], 128, 0)?.control)
    }

    pub fn shutdown(&self) {
        net::shutdown(&self.socket, Shutdown::Write).unwrap();
    }

    pub fn reset(self) {
        sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO)).unwrap();
    }

    /// The error that is pending on it after a pause.
    pub fn error(&self) -> Outcome<()> {
        pause();
        sockopt::socket_error(&self.socket).unwrap().map_err(Errno::from)
    }
}
