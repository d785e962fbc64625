//! Where a case runs, and the flows that it starts from.

use std::net::IpAddr;
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use libc::{SO_RCVBUF, SO_SNDBUF, SOCK_DGRAM, SOCK_STREAM, SOL_SOCKET};
use rustix::net::SocketType;

use crate::bypass::promoted;
use crate::peer::Peer;
use crate::sys::Fd;
use crate::transcript::Address;

#[derive(clap::Args)]
pub struct Scene {
    /// This host's address. A v4-mapped one makes the sockets dual-stack
    #[arg(long)]
    pub local: IpAddr,
    /// This host's interface
    #[arg(long)]
    pub interface: String,
    /// The other host's address, in the same form
    #[arg(long)]
    pub peer: IpAddr,
    /// A path to the other host's network namespace
    #[arg(long)]
    pub peer_namespace: String,
    /// Wait for flows to be promoted
    #[arg(long)]
    pub accelerated: bool,
    /// The peer is on this host, and its connections are followed too
    #[arg(long)]
    pub piped: bool,
    /// The seed of the random cases
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

static SCENE: OnceLock<Scene> = OnceLock::new();

impl Scene {
    pub fn enter(self) {
        assert!(SCENE.set(self).is_ok());
    }

    /// Whether the packets are IPv4, whatever the family of the socket.
    pub fn carries_ipv4(&self) -> bool {
        self.local.to_canonical().is_ipv4()
    }
}

pub fn scene() -> &'static Scene {
    SCENE.get().expect("a case is running")
}

pub fn socket(kind: i32) -> Fd {
    Fd::socket(if scene().local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }, kind).unwrap()
}

/// A socket on a free port of the wildcard address, and the address at which the peer finds it.
pub fn bound(kind: i32) -> (Fd, Address) {
    let socket = socket(kind);
    let any = if scene().local.is_ipv4() { IpAddr::from([0u8; 4]) } else { IpAddr::from([0u8; 16]) };
    socket.bind(Address((any, 0).into())).unwrap();
    (socket, Address((scene().local, socket.local().unwrap().0.port()).into()).introduce())
}

pub fn listening() -> (Fd, Address) {
    let (listener, address) = bound(SOCK_STREAM);
    listener.listen().unwrap();
    (listener, address)
}

pub fn dial(address: Address) -> Peer {
    Peer::new(SocketType::STREAM).connect(address)
}

#[track_caller]
fn once_promoted(socket: Fd, peer: Peer) -> (Fd, Peer) {
    promoted(socket, &peer);
    (socket, peer)
}

/// A promoted connection that we accepted.
#[track_caller]
pub fn accepted() -> (Fd, Peer) {
    let (listener, address) = listening();
    let peer = dial(address);
    let (socket, _) = listener.accept(0).unwrap();
    listener.close().unwrap();
    once_promoted(socket, peer)
}

#[track_caller]
pub fn connect(socket: Fd, listener: &Peer) -> (Fd, Peer) {
    socket.connect(listener.address()).unwrap();
    socket.local().unwrap().introduce();
    once_promoted(socket, listener.accept())
}

/// A promoted connection that we opened.
#[track_caller]
pub fn connected() -> (Fd, Peer) {
    connect(socket(SOCK_STREAM), &Peer::listener())
}

/// More than a narrow peer takes, and less than a [`roomy_socket`] holds.
pub const BACKLOG: usize = 60_000;

/// A TCP socket whose buffers do not depend on the kernel's tuning.
pub fn roomy_socket() -> Fd {
    let socket = socket(SOCK_STREAM);
    socket.set(SOL_SOCKET, SO_SNDBUF, 128 << 10).unwrap();
    socket.set(SOL_SOCKET, SO_RCVBUF, 128 << 10).unwrap();
    socket
}

/// A promoted connection to a peer with a small window.
#[track_caller]
pub fn narrow() -> (Fd, Peer) {
    connect(roomy_socket(), &Peer::listener().narrow())
}

/// A connected UDP socket whose flow is steered.
#[track_caller]
pub fn udp() -> (Fd, Peer) {
    let (socket, address) = bound(SOCK_DGRAM);
    let peer = Peer::new(SocketType::DGRAM).connect(address);
    socket.connect(peer.address()).unwrap();
    once_promoted(socket, peer)
}

/// A new peer of the unconnected UDP socket at `address`.
pub fn udp_peer(address: Address) -> Peer {
    Peer::new(SocketType::DGRAM).connect(address).addressed()
}

/// An unconnected UDP socket with one steered flow.
#[track_caller]
pub fn udp_unconnected() -> (Fd, Peer) {
    let (socket, address) = bound(SOCK_DGRAM);
    once_promoted(socket, udp_peer(address))
}

/// Bytes in which a loss, a repeat or a swap shows.
pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Long enough for another thread to block, or for a packet to be answered.
pub fn pause() {
    thread::sleep(Duration::from_millis(25));
}

/// Makes `call`, while another thread does `action` once the call has had time to block.
pub fn during<T>(call: impl FnOnce() -> T, action: impl FnOnce() + Send) -> T {
    let (calling, called) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            called.recv().unwrap();
            pause();
            action();
        });
        calling.send(()).unwrap();
        call()
    })
}

/// Sends zeros until the socket stays full, and returns how many. That count depends on the stack, so do not print it.
pub fn fill(socket: Fd) -> usize {
    let mut total = 0;
    loop {
        let before = total;
        while let Ok(sent) = socket.send(&[0; 8192], libc::MSG_DONTWAIT) {
            total += sent;
        }
        if total == before {
            return total;
        }
        // Longer than the peer may delay an ACK, which makes room.
        thread::sleep(Duration::from_millis(60));
    }
}
