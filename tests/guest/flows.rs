//! Several flows of each protocol to the `mirror` program, so that they spread over a NIC's queues or a bond's ports.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use fastrand::Rng;
use sidelane_testbed::{Host, PATIENCE};
use sidelane_tests::{Echoes, UdpClient, connect};

const EACH: usize = 4;
/// igb rounds its buffers to whole KiB, so one length is on either side of that.
const LENGTHS: [usize; 2] = [32, 1400];

enum Flow {
    Tcp(TcpStream, Rng),
    Udp(UdpClient),
}

impl Flow {
    #[track_caller]
    fn echo(&mut self, length: usize) {
        match self {
            Self::Tcp(stream, rng) => {
                let (mut sent, mut received) = (vec![0; length], vec![0; length]);
                rng.fill(&mut sent);
                let trip = stream.write_all(&sent).and_then(|()| stream.read_exact(&mut received));
                assert!(trip.is_ok() && sent == received, "{length} bytes did not come back over TCP: {trip:?}");
            }
            Self::Udp(client) => assert!(client.is_echoed(length, PATIENCE), "{length} bytes did not come back by UDP"),
        }
    }
}

/// Messages of one length, over some flows in turn.
struct Turns<'a>(&'a mut [Flow], usize);

impl Echoes for Turns<'_> {
    #[track_caller]
    fn echo(&mut self, messages: usize) {
        (0..messages).for_each(|number| self.0[number % self.0.len()].echo(self.1));
    }
}

pub struct Flows {
    tcp: [Flow; EACH],
    udp: [Flow; EACH],
}

impl Flows {
    #[track_caller]
    pub fn new(client: &Host, server: SocketAddr) -> Self {
        Self {
            tcp: std::array::from_fn(|seed| Flow::Tcp(connect(client, server), Rng::with_seed(seed as u64))),
            udp: std::array::from_fn(|_| Flow::Udp(UdpClient::new(client, server))),
        }
    }

    /// One message on each connection. Unlike datagrams, these must survive an outage.
    #[track_caller]
    pub fn echo_tcp(&mut self, length: usize) {
        Turns(&mut self.tcp, length).echo(EACH);
    }

    /// One message on each flow.
    #[track_caller]
    pub fn echo(&mut self, length: usize) {
        self.echo_tcp(length);
        Turns(&mut self.udp, length).echo(EACH);
    }

    /// Asserts that each protocol comes to bypass the `server`'s kernel both ways, with short and with long messages.
    #[track_caller]
    pub fn await_bypass(&mut self, server: &Host) {
        for length in LENGTHS {
            Turns(&mut self.tcp, length).await_bypass(server);
            Turns(&mut self.udp, length).await_bypass(server);
        }
    }
}
