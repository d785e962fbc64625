//! A UDP socket.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::{Context, Poll};
use std::time::SystemTime;

use bytes::BufMut;
use tokio::io::{Interest, ReadBuf, Ready};
use tokio::net::{ToSocketAddrs, lookup_host};

use super::common::{each_address, forward, into_buf_mut, into_read_buf, registered_socket};
use crate::net::{self, Datagram, SocketBuilder, invalid};
use crate::tokio::registered::{Registered, Registration, Way};

/// As [`tokio::net::UdpSocket`]. Many tasks may send and receive on one at once.
///
/// Of all `poll_*` calls in one direction, only the waker of the latest is woken.
pub struct UdpSocket {
    socket: net::UdpSocket,
    registration: Registration,
}

registered_socket!(UdpSocket);

/// For each call of the blocking socket, one that waits as a future and one that does not wait.
macro_rules! calls {
    ($($way:ident $method:ident, $attempt:ident($argument:ident: $kind:ty) -> $result:ty;)*) => {$(
        #[doc = concat!("As [`net::UdpSocket::", stringify!($method), "`].")]
        #[inline]
        pub async fn $method(&self, $argument: $kind) -> io::Result<$result> {
            self.io().call(Way::$way, || self.socket.$method($argument)).await
        }

        #[doc = concat!("[`", stringify!($method), "`](Self::", stringify!($method), "), or `WouldBlock`.")]
        #[inline]
        pub fn $attempt(&self, $argument: $kind) -> io::Result<$result> {
            self.io().try_call(Way::$way, || self.socket.$method($argument))
        }
    )*};
}

impl UdpSocket {
    /// Binds to the first of the addresses that can be bound. Port 0 lets the kernel choose.
    pub async fn bind<A: ToSocketAddrs>(addr: A) -> io::Result<Self> {
        let bind = |local| async move { Self::register(SocketBuilder::new().nonblocking(true).bind_udp(local)?) };
        each_address(addr, bind).await
    }

    /// Sets the peer to which [`send`](Self::send) sends, and the only one from which it receives.
    pub async fn connect<A: ToSocketAddrs>(&self, addr: A) -> io::Result<()> {
        each_address(addr, |remote| async move { self.socket.connect(remote) }).await
    }

    calls! {
        Write send, try_send(buf: &[u8]) -> usize;
        Write send_batch, try_send_batch(datagrams: &[(&[u8], Option<SocketAddr>)]) -> usize;
        Read recv, try_recv(buf: &mut [u8]) -> usize;
        Read recv_from, try_recv_from(buf: &mut [u8]) -> (usize, SocketAddr);
        Read recv_from_timestamped, try_recv_from_timestamped(buf: &mut [u8]) -> (usize, SocketAddr, Option<SystemTime>);
        Read recv_batch, try_recv_batch(datagrams: &mut [Datagram]) -> usize;
        Read peek, try_peek(buf: &mut [u8]) -> usize;
        Read peek_from, try_peek_from(buf: &mut [u8]) -> (usize, SocketAddr);
    }

    /// Sends a datagram to the first of the addresses.
    #[inline]
    pub async fn send_to<A: ToSocketAddrs>(&self, buf: &[u8], addr: A) -> io::Result<usize> {
        let target = lookup_host(addr).await?.next().ok_or_else(|| invalid("no addresses to send data to"))?;
        self.io().call(Way::Write, || self.socket.send_to(buf, target)).await
    }

    /// [`send_to`](Self::send_to), or `WouldBlock`.
    #[inline]
    pub fn try_send_to(&self, buf: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.io().try_call(Way::Write, || self.socket.send_to(buf, target))
    }

    /// [`recv`](Self::recv) that appends to `buf`.
    pub async fn recv_buf<B: BufMut>(&self, buf: &mut B) -> io::Result<usize> {
        self.io().call(Way::Read, || into_buf_mut(buf, |room| self.socket.recv(room))).await
    }

    /// [`recv_buf`](Self::recv_buf), or `WouldBlock`.
    pub fn try_recv_buf<B: BufMut>(&self, buf: &mut B) -> io::Result<usize> {
        into_buf_mut(buf, |room| self.try_recv(room))
    }

    /// [`recv_from`](Self::recv_from) that appends to `buf`.
    pub async fn recv_buf_from<B: BufMut>(&self, buf: &mut B) -> io::Result<(usize, SocketAddr)> {
        self.io().call(Way::Read, || into_buf_mut(buf, |room| self.socket.recv_from(room))).await
    }

    /// [`recv_buf_from`](Self::recv_buf_from), or `WouldBlock`.
    pub fn try_recv_buf_from<B: BufMut>(&self, buf: &mut B) -> io::Result<(usize, SocketAddr)> {
        into_buf_mut(buf, |room| self.try_recv_from(room))
    }

    /// The sender of the next datagram, which stays unread.
    pub async fn peek_sender(&self) -> io::Result<SocketAddr> {
        self.peek_from(&mut []).await.map(|(_, sender)| sender)
    }

    /// [`peek_sender`](Self::peek_sender), or `WouldBlock`.
    pub fn try_peek_sender(&self) -> io::Result<SocketAddr> {
        self.try_peek_from(&mut []).map(|(_, sender)| sender)
    }

    /// [`readable`](Self::readable) as a poll.
    pub fn poll_recv_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_ready(cx, Way::Read)
    }

    /// [`writable`](Self::writable) as a poll.
    pub fn poll_send_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_ready(cx, Way::Write)
    }

    /// [`send`](Self::send) as a poll.
    pub fn poll_send(&self, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.io().poll_call(cx, Way::Write, || self.socket.send(buf))
    }

    /// [`send_to`](Self::send_to) as a poll.
    pub fn poll_send_to(&self, cx: &mut Context<'_>, buf: &[u8], target: SocketAddr) -> Poll<io::Result<usize>> {
        self.io().poll_call(cx, Way::Write, || self.socket.send_to(buf, target))
    }

    /// [`recv`](Self::recv) as a poll.
    pub fn poll_recv(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll_recv_from(cx, buf).map_ok(drop)
    }

    /// [`recv_from`](Self::recv_from) as a poll.
    pub fn poll_recv_from(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<SocketAddr>> {
        let receive = || into_read_buf(buf, |room| self.socket.recv_from(room));
        self.io().poll_call(cx, Way::Read, receive).map_ok(|(_, sender)| sender)
    }

    /// [`peek`](Self::peek) as a poll.
    pub fn poll_peek(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll_peek_from(cx, buf).map_ok(drop)
    }

    /// [`peek_from`](Self::peek_from) as a poll.
    pub fn poll_peek_from(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<SocketAddr>> {
        let peek = || into_read_buf(buf, |room| self.socket.peek_from(room));
        self.io().poll_call(cx, Way::Read, peek).map_ok(|(_, sender)| sender)
    }

    /// [`peek_sender`](Self::peek_sender) as a poll.
    pub fn poll_peek_sender(&self, cx: &mut Context<'_>) -> Poll<io::Result<SocketAddr>> {
        self.poll_peek_from(cx, &mut ReadBuf::new(&mut []))
    }

    /// As [`net::UdpSocket::join_multicast_v4`].
    pub fn join_multicast_v4(&self, multiaddr: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.socket.join_multicast_v4(&multiaddr, &interface)
    }

    /// As [`net::UdpSocket::leave_multicast_v4`].
    pub fn leave_multicast_v4(&self, multiaddr: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.socket.leave_multicast_v4(&multiaddr, &interface)
    }

    forward! { UdpSocket:
        fn accelerate() -> Result<(), crate::Error>;
        fn broadcast() -> io::Result<bool>;
        fn set_broadcast(on: bool) -> io::Result<()>;
        fn multicast_loop_v4() -> io::Result<bool>;
        fn set_multicast_loop_v4(on: bool) -> io::Result<()>;
        fn multicast_ttl_v4() -> io::Result<u32>;
        fn set_multicast_ttl_v4(ttl: u32) -> io::Result<()>;
        fn multicast_loop_v6() -> io::Result<bool>;
        fn set_multicast_loop_v6(on: bool) -> io::Result<()>;
        fn join_multicast_v6(multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()>;
        fn leave_multicast_v6(multiaddr: &Ipv6Addr, interface: u32) -> io::Result<()>;
        fn join_multicast_source(multiaddr: IpAddr, source: IpAddr, interface: u32) -> io::Result<()>;
        fn leave_multicast_source(multiaddr: IpAddr, source: IpAddr, interface: u32) -> io::Result<()>;
        fn set_multicast_if_v4(interface: &Ipv4Addr) -> io::Result<()>;
        fn set_multicast_if_v6(interface: u32) -> io::Result<()>;
        fn set_multicast_hops_v6(hops: u32) -> io::Result<()>;
    }
}
