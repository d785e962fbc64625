//! A server whose interface is attached, and a client that is plain Linux.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use sidelane_flow::{Flow, Mode, Protocol};
use sidelane_ring::{Grant, Receiver, Rings, Sleep, Transmitter, Watch};
use sidelane_testbed::{Host, Link, Network, eventually};
use sidelane_xdp::{Error, Interface};

pub const PATIENCE: Duration = Duration::from_secs(10);

pub type Family = fn(&Host) -> IpAddr;
pub const V4: Family = |host| host.ipv4().into();
pub const V6: Family = |host| host.ipv6().into();

/// Those that a veth offers.
pub const MODES: [Mode; 2] = [Mode::Tc, Mode::Copy];

pub fn index_of(host: &Host) -> u32 {
    host.ip(&format!("link show {}", host.interface())).split(':').next().unwrap().parse().unwrap()
}

pub fn attach(host: &Host, mode: Mode) -> Result<Interface, Error> {
    let index = index_of(host);
    host.run(|| Interface::attach(index, mode.into()))
}

/// Runs `body` on a new rig for each mode.
pub fn in_each_mode(body: impl Fn(Rig)) {
    for mode in MODES {
        eprintln!("in {mode} mode");
        body(Rig::new(mode));
    }
}

pub struct Rig {
    pub interface: Interface,
    pub network: Network,
}

impl Rig {
    pub fn new(mode: Mode) -> Self {
        Self::with(Link::default(), mode)
    }

    pub fn with(link: Link, mode: Mode) -> Self {
        let network = Network::with(link);
        Self { interface: attach(&network.server, mode).unwrap(), network }
    }

    /// Opens a lane, waiting for a number if all are still closing.
    pub fn lane(&mut self) -> Lane {
        let (grant, fds) = self.network.server.run(|| {
            let mut outcome = Err(Error::NoLane);
            let _ = eventually(PATIENCE, || {
                outcome = self.interface.open_lane();
                !matches!(outcome, Err(Error::NoLane))
            });
            outcome.unwrap()
        });
        Lane::map(grant, fds)
    }

    /// Opens and closes lanes until one gets a number that has been given up.
    pub fn lane_numbered(&mut self, number: u32) -> Lane {
        loop {
            match self.lane() {
                lane if lane.grant.lane == number => return lane,
                other => self.interface.close_lane(other.grant.lane),
            }
        }
    }

    /// Steers a flow with a new, open latch, which it returns.
    pub fn steer(&mut self, flow: &Flow, lane: &Lane) -> u32 {
        let latch = self.interface.new_latch(false).unwrap();
        self.interface.steer(flow, lane.grant.lane, latch).unwrap();
        latch
    }

    /// Two connected sockets that have exchanged a datagram, so that neither has to resolve its neighbour.
    pub fn sockets(&self, family: Family) -> (UdpSocket, UdpSocket) {
        let bind = |host: &Host| host.run(|| UdpSocket::bind((family(host), 0)).unwrap());
        let (ours, peer) = (bind(&self.network.server), bind(&self.network.client));
        for (from, to) in [(&ours, &peer), (&peer, &ours)] {
            from.connect(to.local_addr().unwrap()).unwrap();
            to.set_read_timeout(Some(PATIENCE)).unwrap();
            from.send(b"hello").unwrap();
            assert_eq!(read(to), b"hello");
        }
        (ours, peer)
    }

    /// A wait for the program to have had all that the client has sent. With XDP a veth has a queue of 256 frames, which
    /// another CPU may be emptying when a send returns.
    pub fn barrier(&self) -> impl Fn() + use<> {
        let (ours, peer) = self.sockets(V4);
        move || assert_eq!(peer.send(b"last").map(|_| read(&ours)).unwrap(), b"last")
    }

    pub fn udp(&mut self, family: Family, lane: &Lane) -> Udp {
        let (ours, peer) = self.sockets(family);
        let flow = Flow::new(Protocol::Udp, ours.local_addr().unwrap(), peer.local_addr().unwrap());
        Udp { latch: self.steer(&flow, lane), flow, ours, peer }
    }
}

/// A steered UDP flow, and the kernel's sockets at its ends.
pub struct Udp {
    pub flow: Flow,
    pub latch: u32,
    pub ours: UdpSocket,
    pub peer: UdpSocket,
}

impl Udp {
    /// Has the peer send `payload`, and gives the frame in which it reaches the lane.
    #[track_caller]
    pub fn deliver(&self, lane: &mut Lane, payload: &[u8]) -> Vec<u8> {
        self.peer.send(payload).unwrap();
        let frame = lane.next();
        assert_eq!(&transport(&frame).1[8..], payload);
        frame
    }
}

pub struct Lane {
    pub grant: Grant,
    pub rx: Receiver<OwnedFd>,
    pub tx: Transmitter<OwnedFd>,
    pub watch: Watch<OwnedFd>,
}

impl Lane {
    pub fn map(grant: Grant, fds: Vec<OwnedFd>) -> Self {
        let Rings { rx, tx, watch } = sidelane_ring::open(&grant, fds).unwrap();
        Self { grant, rx, tx, watch }
    }

    #[track_caller]
    pub fn await_frame(&self) {
        assert!(eventually(PATIENCE, || self.watch.pending()), "no frame came");
    }

    /// Whether a sleep of this kind ends within `limit`.
    pub fn sleep(&self, sleep: Sleep, limit: Duration) -> bool {
        let mut fds = Vec::from_iter(self.watch.wakers(sleep).map(|fd| PollFd::new(fd, PollFlags::IN)));
        poll(&mut fds, Some(&limit.try_into().unwrap())).unwrap() > 0
    }

    #[track_caller]
    pub fn next(&mut self) -> Vec<u8> {
        self.await_frame();
        let frame = self.rx.receive().unwrap().bytes.to_vec();
        self.rx.recycle();
        frame
    }

    #[track_caller]
    pub fn push(&mut self, frame: &[u8]) {
        let deadline = Instant::now() + PATIENCE;
        while !self.tx.push(frame.len(), |place| place.copy_from_slice(frame)) {
            assert!(Instant::now() < deadline, "no TX frame came free");
        }
    }

    pub fn count(&self, latch: u32) -> u32 {
        self.watch.latch(latch).unwrap().load(SeqCst)
    }

    /// Opens a latch, and gives the count that it held.
    pub fn rearm(&self, latch: u32) -> u32 {
        self.watch.latch(latch).unwrap().swap(0, SeqCst)
    }
}

#[track_caller]
pub fn read(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 65_536];
    let len = socket.recv(&mut buffer).unwrap();
    buffer[..len].to_vec()
}

/// A frame's protocol, and what follows its IP header.
pub fn transport(frame: &[u8]) -> (u8, &[u8]) {
    if frame[14] >> 4 == 4 { (frame[23], &frame[34..]) } else { (frame[20], &frame[54..]) }
}

/// The frame of a datagram on `flow`, addressed to the sender of `received`.
pub fn answer(received: &[u8], flow: &Flow, payload: &[u8]) -> Vec<u8> {
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let addresses = [octets(flow.local()), octets(flow.remote())].concat();
    let len = 8 + payload.len() as u16;
    let mut udp = [flow.local().port(), flow.remote().port(), len, 0].map(u16::to_be_bytes).concat();
    udp.extend(payload);
    let sum = checksum(&[&addresses[..], &[0, 17], &len.to_be_bytes(), &udp].concat());
    udp[6..8].copy_from_slice(&if sum == [0; 2] { [0xff; 2] } else { sum });
    let ip = if flow.local().is_ipv4() {
        let mut ip = [&[0x45, 0][..], &(20 + len).to_be_bytes(), &[0, 0, 0, 0, 64, 17, 0, 0], &addresses].concat();
        let sum = checksum(&ip);
        ip[10..12].copy_from_slice(&sum);
        ip
    } else {
        [&[0x60, 0, 0, 0][..], &len.to_be_bytes(), &[17, 64], &addresses].concat()
    };
    [&received[6..12], &received[..6], &received[12..14], &ip, &udp].concat()
}

pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u32 = bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0))).sum();
    (!(((sum - 1) % 0xffff + 1) as u16)).to_be_bytes()
}

pub fn set_option(socket: &impl std::os::fd::AsRawFd, level: i32, name: i32, value: &[u8]) {
    // SAFETY: the pointer and the length are those of `value`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

/// Gives a socket's packets a header that only pads: IPv4 options, or IPv6 destination options.
pub fn add_ip_options(socket: &impl std::os::fd::AsRawFd, flow: &Flow) {
    if flow.local().is_ipv4() {
        set_option(socket, libc::IPPROTO_IP, libc::IP_OPTIONS, &[1, 1, 1, 0]);
    } else {
        set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_DSTOPTS, &[0, 0, 1, 4, 0, 0, 0, 0]);
    }
}

/// Whether `bytes` are anywhere in the most that can be mapped from the start of a descriptor.
pub fn can_read(fd: BorrowedFd<'_>, bytes: &[u8]) -> bool {
    use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
    let size = rustix::fs::fstat(fd).unwrap().st_size as usize;
    let sizes: Vec<_> = if size > 0 { vec![size] } else { (1..=600).rev().map(|pages| pages * 4096).collect() };
    // SAFETY: the mapping is new, is read only within its length, and is not used after it is unmapped.
    unsafe {
        let map = |len| Some((mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, fd, 0).ok()?, len));
        let Some((start, len)) = sizes.into_iter().find_map(map) else { return false };
        let is_there = !libc::memmem(start, len, bytes.as_ptr().cast(), bytes.len()).is_null();
        munmap(start, len).unwrap();
        is_there
    }
}
