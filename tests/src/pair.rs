//! A connection and a UDP flow to the `mirror` program, and the kernel's word on who carries them.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use fastrand::Rng;
use sidelane_testbed::{Host, Process, eventually};

use crate::{EchoClient, Rig};

/// The launcher's flags for a server that promotes at once and for good, and leaves the cores to its peer while it waits.
pub const EAGER: &str = "--profile latency --spin 20 --keep-bulk";
/// How long anything that is bound to happen may take.
pub const PATIENCE: Duration = Duration::from_secs(15);

/// The exchanges over which a share is taken.
const SAMPLE: usize = 200;

/// A client of an echo server, over either protocol.
pub trait Echoes {
    /// Sends small messages one at a time, and asserts that each comes back.
    fn echo(&mut self, messages: usize);

    /// Of some requests and of their replies, the shares that passed through the stack of the `server`'s kernel.
    fn kernel_shares(&mut self, server: &Host) -> [f64; 2] {
        let count = || {
            let all = server.counters();
            [all.kernel_packets(), all.get("TcpOutSegs") + all.get("UdpOutDatagrams") + all.get("Udp6OutDatagrams")]
        };
        let before = count();
        self.echo(SAMPLE);
        let after = count();
        [0, 1].map(|way| (after[way] - before[way]) as f64 / SAMPLE as f64)
    }

    /// Asserts that in time over 90% goes past the kernel, both ways.
    #[track_caller]
    fn await_bypass(&mut self, server: &Host) {
        let mut shares = [1.0; 2];
        let is_bypassed = eventually(PATIENCE, || {
            shares = self.kernel_shares(server);
            shares.iter().all(|&share| share < 0.1)
        });
        assert!(is_bypassed, "not bypassed: the kernel carried {shares:?}");
    }

    /// Asserts that the kernel carries all, for longer than a promotion takes.
    #[track_caller]
    fn assert_in_kernel(&mut self, server: &Host) {
        for _ in 0..3 {
            let shares = self.kernel_shares(server);
            assert!(shares.iter().all(|&share| share > 0.9), "not in the kernel, which carried {shares:?}");
        }
    }
}

impl Echoes for EchoClient {
    #[track_caller]
    fn echo(&mut self, messages: usize) {
        self.exchange(messages);
    }
}

/// A client of a UDP echo server.
pub struct UdpClient {
    /// Its connected socket.
    pub socket: UdpSocket,
    rng: Rng,
}

impl UdpClient {
    /// Sends from `host`.
    pub fn new(host: &Host, server: SocketAddr) -> Self {
        let any = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = host.run(|| UdpSocket::bind(SocketAddr::new(any, 0))).unwrap();
        socket.connect(server).unwrap();
        Self { rng: Rng::with_seed(socket.local_addr().unwrap().port().into()), socket }
    }

    /// Whether a datagram of `length` bytes comes back within `limit`. No other may.
    #[track_caller]
    pub fn is_echoed(&mut self, length: usize, limit: Duration) -> bool {
        let (mut sent, mut received) = (vec![0; length], vec![0; length + 1]);
        self.rng.fill(&mut sent);
        self.socket.set_read_timeout(Some(limit)).unwrap();
        let Ok(echoed) = self.socket.send(&sent).and_then(|_| self.socket.recv(&mut received)) else { return false };
        assert!(sent == received[..echoed], "{length} bytes came back as {echoed} others");
        true
    }

    /// After an outage, in which datagrams may be lost: repeats one until it comes back, and discards the late ones.
    #[track_caller]
    pub fn recover(&mut self) {
        self.socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let (socket, mut buffer) = (&self.socket, [0; 8]);
        let is_back = eventually(PATIENCE, || socket.send(b"?").and_then(|_| socket.recv(&mut buffer)).is_ok());
        assert!(is_back, "no datagram comes back");
        while !socket.recv(&mut buffer).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {}
    }
}

impl Echoes for UdpClient {
    #[track_caller]
    fn echo(&mut self, messages: usize) {
        for number in 0..messages {
            let length = self.rng.usize(1..=512);
            assert!(self.is_echoed(length, PATIENCE), "datagram {number} did not come back");
        }
    }
}

/// A flow of each protocol to one server.
pub struct Pair {
    /// The connection.
    pub tcp: EchoClient,
    /// The UDP flow.
    pub udp: UdpClient,
}

impl Pair {
    /// Connects from `host`.
    #[track_caller]
    pub fn new(host: &Host, server: SocketAddr) -> Self {
        Self { tcp: EchoClient::new(host, server), udp: UdpClient::new(host, server) }
    }

    /// Connects from `client`, and asserts that both flows come to bypass the `server`'s kernel.
    #[track_caller]
    pub fn bypassing(client: &Host, server: &Host, address: SocketAddr) -> Self {
        let mut pair = Self::new(client, address);
        pair.await_bypass(server);
        pair
    }

    /// [`Echoes::echo`] on both.
    #[track_caller]
    pub fn echo(&mut self, messages: usize) {
        self.tcp.echo(messages);
        self.udp.echo(messages);
    }

    /// [`Echoes::await_bypass`] on both.
    #[track_caller]
    pub fn await_bypass(&mut self, server: &Host) {
        self.tcp.await_bypass(server);
        self.udp.await_bypass(server);
    }

    /// [`Echoes::assert_in_kernel`] on both.
    #[track_caller]
    pub fn assert_in_kernel(&mut self, server: &Host) {
        self.tcp.assert_in_kernel(server);
        self.udp.assert_in_kernel(server);
    }
}

impl Rig {
    /// Starts `mirror PORT OPTIONS` on the server under the launcher's `flags`, and waits until it serves.
    #[track_caller]
    pub fn mirror(&self, flags: &str, port: u16, options: &str) -> Process {
        let mut process = self.launch(&self.server, flags, &format!("./mirror {port} {options}"));
        process.await_output("ready");
        process
    }

    /// [`Pair::bypassing`], to the server's `port` over IPv4.
    #[track_caller]
    pub fn bypassing(&self, port: u16) -> Pair {
        let pair = Pair::bypassing(&self.client, &self.server, self.server.address(port));
        self.assert_mode();
        pair
    }
}
