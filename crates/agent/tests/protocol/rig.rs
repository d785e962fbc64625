//! An agent on a thread of its own, and clients that speak to it.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::os::unix::thread::JoinHandleExt;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use sidelane_agent::{Agent, Config};
use sidelane_checkpoint::{Store, Ticket};
use sidelane_control::{ADDRESS, Channel, Error, Hello, LaneId, Notice, Packet, Refusal, Reply, Request};
use sidelane_flow::{Flow, Mode, Options, Path, Reason, Snapshot};
use sidelane_linux::repair::SavedSocket;
use sidelane_ring::Rings;
use sidelane_testbed::{Host, Network, eventually};
pub use sidelane_testbed::{PATIENCE, patient};

pub type Family = fn(&Host) -> IpAddr;
pub const V4: Family = |host| host.ipv4().into();
pub const V6: Family = |host| host.ipv6().into();

pub struct Rig {
    agent: Option<JoinHandle<()>>,
    pub network: Network,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Network::new(), Config::default())
    }

    /// One whose frames arrive by AF_XDP.
    pub fn native() -> Self {
        Self::with(Network::new(), Config { mode: Some(Mode::Copy), ..Config::default() })
    }

    pub fn with(network: Network, config: Config) -> Self {
        let (bound, wait) = mpsc::channel();
        let serve = move || {
            let agent = Agent::bind(config).unwrap();
            bound.send(()).unwrap();
            agent.run().unwrap();
        };
        let agent = Some(network.server.run(|| thread::spawn(serve)));
        wait.recv().unwrap();
        Self { agent, network }
    }

    /// Sends the agent's thread `SIGTERM`.
    pub fn terminate(&self) {
        // SAFETY: the thread has not been joined.
        self.agent.as_ref().map(|agent| unsafe { libc::pthread_kill(agent.as_pthread_t(), libc::SIGTERM) });
    }

    pub fn has_exited(&self) -> bool {
        self.agent.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn dial(&self) -> UnixStream {
        self.network.server.run(dial)
    }

    /// A client that has been welcomed.
    pub fn client(&self) -> Client {
        Client::greet(self.dial().into(), &[]).unwrap()
    }

    /// A connection: the server's end, and the peer's.
    pub fn tcp(&self, family: Family) -> (TcpStream, TcpStream) {
        let server = &self.network.server;
        let listener = server.run(|| TcpListener::bind((family(server), 0)).unwrap());
        self.connect(&listener, listener.local_addr().unwrap())
    }

    pub fn connect(&self, listener: &TcpListener, to: SocketAddr) -> (TcpStream, TcpStream) {
        let peer = self.network.client.run(|| TcpStream::connect_timeout(&to, PATIENCE).unwrap());
        (patient(listener.accept().unwrap().0), patient(peer))
    }

    /// The server's socket and the peer's, which have exchanged a datagram.
    pub fn udp(&self, family: Family) -> (UdpSocket, UdpSocket) {
        let bind = |host: &Host| host.run(|| UdpSocket::bind((family(host), 0)).unwrap());
        let (ours, peer) = (bind(&self.network.server), bind(&self.network.client));
        peer.connect(ours.local_addr().unwrap()).unwrap();
        for (from, to) in [(&ours, &peer), (&peer, &ours)] {
            to.set_read_timeout(Some(PATIENCE)).unwrap();
            from.send_to(b"hello", to.local_addr().unwrap()).unwrap();
            assert_eq!(datagram(to), b"hello");
        }
        (ours, peer)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.terminate();
        let outcome = self.agent.take().map(JoinHandle::join);
        assert!(thread::panicking() || matches!(outcome, Some(Ok(()))), "the agent failed");
    }
}

/// Connects to the agent of the calling thread's namespace.
pub fn dial() -> UnixStream {
    UnixStream::connect_addr(&net::SocketAddr::from_abstract_name(ADDRESS).unwrap()).unwrap()
}

/// Asserts that the kernel carries a connection both ways.
#[track_caller]
pub fn assert_talks(ours: &TcpStream, peer: &TcpStream) {
    for (mut from, to) in [(ours, peer), (peer, ours)] {
        from.write_all(b"hello").unwrap();
        assert_eq!(read(to, 5), b"hello");
    }
}

#[track_caller]
pub fn read(mut stream: &TcpStream, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

#[track_caller]
pub fn datagram(socket: &UdpSocket) -> Vec<u8> {
    let mut buffer = vec![0; 65_536];
    let length = socket.recv(&mut buffer).unwrap();
    buffer[..length].to_vec()
}

#[track_caller]
pub fn set_option<T>(socket: impl AsFd, level: i32, name: i32, value: T) {
    let (fd, pointer) = (socket.as_fd().as_raw_fd(), (&raw const value).cast());
    // SAFETY: the pointer and the length are those of `value`.
    let result = unsafe { libc::setsockopt(fd, level, name, pointer, size_of::<T>() as _) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}

/// The fields of [`Reply::Frozen`].
#[derive(Debug)]
pub struct Frozen {
    pub flow: Flow,
    pub path: Path,
    pub ticket: Ticket,
    pub socket: SavedSocket,
    pub snapshot: Snapshot,
    pub options: Options,
}

/// The fields of [`Reply::Steered`].
#[derive(Debug)]
pub struct Steered {
    pub flow: Flow,
    pub latch: u32,
    pub inbound: bool,
}

pub struct Client {
    pub requests: Channel,
    pub notices: Channel,
    pub obstacle: Option<Refusal>,
    pub lanes: Vec<(LaneId, Rings<OwnedFd>)>,
    /// The checkpoints of the first lane, and their file.
    pub store: Option<(Store, File)>,
}

impl Client {
    pub fn greet(socket: OwnedFd, interfaces: &[&str]) -> Result<Self, Refusal> {
        let mut requests = Channel::new(socket);
        let interfaces = interfaces.iter().map(|&name| name.into()).collect();
        requests.send(&Hello { interfaces, ..Hello::default() }, &[]).unwrap();
        match requests.wait(PATIENCE).unwrap() {
            (Reply::Welcome { obstacle }, mut fds) => Ok(Self {
                requests,
                notices: Channel::new(fds.pop().unwrap()),
                obstacle,
                lanes: Vec::new(),
                store: None,
            }),
            (Reply::Refused(refusal), _) => Err(refusal),
            other => panic!("{other:?} answered a hello"),
        }
    }

    #[track_caller]
    pub fn ask(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<Reply, Refusal> {
        self.requests.send(request, fds).unwrap();
        match self.requests.wait(PATIENCE).unwrap() {
            (Reply::Refused(refusal), _) => Err(refusal),
            (reply, _) => Ok(reply),
        }
    }

    /// Asks for what must be [`Reply::Done`].
    #[track_caller]
    pub fn order(&mut self, request: &Request) {
        assert!(matches!(self.ask(request, &[]).unwrap(), Reply::Done));
    }

    pub fn open_lane(&mut self, interface: u32) -> Result<LaneId, Refusal> {
        self.requests.send(&Request::OpenLane { interface }, &[]).unwrap();
        match self.requests.wait(PATIENCE).unwrap() {
            (Reply::Lane(grant), mut fds) => {
                let _standby = fds.pop();
                if self.lanes.is_empty() {
                    let file = File::from(fds.pop().unwrap());
                    self.store = Some((sidelane_ring::open_store(file.try_clone().unwrap()).unwrap(), file));
                }
                let lane = LaneId { interface, number: grant.lane };
                self.lanes.push((lane, sidelane_ring::open(&grant, fds).unwrap()));
                Ok(lane)
            }
            (Reply::Refused(refusal), _) => Err(refusal),
            other => panic!("{other:?} answered a request for a lane"),
        }
    }

    pub fn close_lanes(&mut self) {
        std::mem::take(&mut self.lanes).into_iter().for_each(|(lane, _)| self.order(&Request::CloseLane(lane)));
    }

    pub fn lane_ids(&self) -> Vec<LaneId> {
        self.lanes.iter().map(|(id, _)| *id).collect()
    }

    /// Repeats a request until its interface is attached and has a lane.
    fn promote(&mut self, socket: BorrowedFd<'_>, request: impl Fn(Vec<LaneId>) -> Request) -> Result<Reply, Refusal> {
        let mut outcome = Ok(Reply::Done);
        let is_settled = || loop {
            outcome = self.ask(&request(self.lane_ids()), &[socket]);
            match &outcome {
                Ok(Reply::NeedLane { interface }) => drop(self.open_lane(*interface).unwrap()),
                Err(refusal) => return refusal.reason != Reason::Attaching,
                Ok(_) => return true,
            }
        };
        assert!(eventually(PATIENCE, is_settled), "the interface is still being attached");
        outcome
    }

    pub fn freeze(&mut self, socket: impl AsFd) -> Result<Frozen, Refusal> {
        match self.promote(socket.as_fd(), |lanes| Request::Freeze { lanes })? {
            Reply::Frozen { flow, path, ticket, socket, snapshot, options, .. } => {
                match self.requests.wait(PATIENCE).unwrap().0 {
                    Reply::Done => Ok(Frozen { flow, path, ticket, socket, snapshot, options }),
                    other => panic!("{other:?} ended a freeze"),
                }
            }
            other => panic!("{other:?} answered a freeze"),
        }
    }

    #[track_caller]
    pub fn refusal(&mut self, socket: impl AsFd) -> Reason {
        self.freeze(socket).unwrap_err().reason
    }

    /// Thaws, and re-injects what the rings have caught.
    #[track_caller]
    pub fn thaw(&mut self, Frozen { flow, snapshot, options, .. }: Frozen) {
        self.order(&Request::Thaw { flow, snapshot, options });
        let caught = self.caught();
        if !caught.is_empty() {
            self.order(&Request::Reinject(caught));
        }
    }

    pub fn steer(
        &mut self,
        socket: impl AsFd,
        remote: SocketAddr,
        inbound: bool,
        latch: Option<u32>,
    ) -> Result<Steered, Refusal> {
        match self.promote(socket.as_fd(), |lanes| Request::Steer { remote, inbound, latch, lanes })? {
            Reply::Steered { flow, latch, inbound, .. } => Ok(Steered { flow, latch, inbound }),
            other => panic!("{other:?} answered a request to steer"),
        }
    }

    /// Empties the rings.
    pub fn caught(&mut self) -> Vec<Packet> {
        let mut packets = Vec::new();
        for (_, rings) in &mut self.lanes {
            while let Some(frame) = rings.rx.receive() {
                packets.push(frame.bytes[14..].to_vec().into());
            }
            rings.rx.recycle();
        }
        packets
    }

    #[track_caller]
    pub fn notice(&mut self) -> Notice {
        self.notices.wait(PATIENCE).unwrap().0
    }

    /// The flows of the next notice, which must have them handed back for `expected`.
    #[track_caller]
    pub fn recalled(&mut self, expected: Reason) -> Vec<Flow> {
        match self.notice() {
            Notice::HandBack { flows, reason } if reason == expected => flows,
            other => panic!("{other:?} came, and no hand-back for {expected:?}"),
        }
    }

    #[track_caller]
    pub fn assert_no_notice(&mut self, milliseconds: u64) {
        let outcome = self.notices.wait::<Notice>(Duration::from_millis(milliseconds));
        assert!(matches!(outcome, Err(Error::TimedOut)), "{outcome:?}");
    }
}
