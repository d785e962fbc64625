//! Clients on the plain kernel, inside the test's own process.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use fastrand::Rng;
use sidelane_testbed::{Host, PATIENCE, patient};

use crate::{Rig, Share};

const LONGEST: usize = 512;

/// A connection from `host` on which a silent peer is an error rather than a hang.
#[track_caller]
pub fn connect(host: &Host, address: SocketAddr) -> TcpStream {
    patient(host.run(|| TcpStream::connect_timeout(&address, PATIENCE)).expect("connecting"))
}

/// Bytes in which a lost, repeated or moved piece shows. The same length gives the same bytes.
pub fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// A client of an echo server.
pub struct EchoClient {
    /// Its connection.
    pub stream: TcpStream,
    rng: Rng,
}

impl EchoClient {
    /// Connects from `host`.
    #[track_caller]
    pub fn new(host: &Host, address: SocketAddr) -> Self {
        let stream = connect(host, address);
        // Connections that carry different bytes show a delivery to the wrong one.
        Self { rng: Rng::with_seed(stream.local_addr().unwrap().port().into()), stream }
    }

    /// Sends small messages one at a time, and asserts that each comes back.
    #[track_caller]
    pub fn exchange(&mut self, messages: usize) {
        for _ in 0..messages {
            let length = self.rng.usize(1..=LONGEST);
            self.exchange_sized(length, 1);
        }
    }

    /// As [`exchange`](Self::exchange), with messages of one length.
    #[track_caller]
    pub fn exchange_sized(&mut self, length: usize, messages: usize) {
        let (sent, received) = (&mut vec![0; length], &mut vec![0; length]);
        for _ in 0..messages {
            self.rng.fill(sent);
            let trip = self.stream.write_all(sent).and_then(|()| self.stream.read_exact(received));
            assert!(trip.is_ok(), "a message did not come back: {trip:?}");
            assert_eq!(sent, received, "a message came back changed");
        }
    }

    /// Ends the sending half, and asserts that the server closes with nothing more to say.
    #[track_caller]
    pub fn finish(mut self) {
        self.stream.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(self.stream.read(&mut [0]).expect("waiting for the server to close"), 0);
    }
}

impl Rig {
    /// Has `client` exchange a few thousand messages with the server, and returns the server's share of them.
    pub fn exchange(&self, client: &mut EchoClient) -> Share {
        Share::during(&self.server, &self.client, || client.exchange(3000))
    }

    /// One whole connection to the echo server that has `port`, or is about to.
    #[track_caller]
    pub fn echo_session(&self, port: u16) -> Share {
        self.server.await_port(port);
        let mut client = EchoClient::new(&self.client, self.server.address(port));
        let mut share = self.exchange(&mut client);
        // The background thread may have needed some hundreds of messages' time to open a lane.
        if !share.is_bypassed() && !share.is_in_kernel() {
            share = Some(self.exchange(&mut client)).filter(Share::is_bypassed).unwrap_or(share);
        }
        client.finish();
        share
    }
}
