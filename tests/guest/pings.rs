//! A steady stream of pings that fill the MTU, and the account of each.

use std::io::Read;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use sidelane_testbed::{Network, PATIENCE, eventually};
use socket2::{Domain, Protocol, Socket, Type};

use crate::machine;

const INTERVAL: Duration = Duration::from_millis(25);
const IP_HEADER: usize = 20;
const ECHO_REQUEST: u8 = 8;

/// By sequence number, whether each ping has been answered.
type Answers = Mutex<Vec<bool>>;

/// From the client's kernel to the server's, until it is dropped.
pub struct Pings {
    answers: Arc<Answers>,
    /// The first that must be answered.
    first: usize,
}

impl Pings {
    /// Returns once they are answered.
    #[track_caller]
    pub fn start(Network { client, server }: &Network) -> Self {
        client.sysctl("net.ipv4.ping_group_range", "0 0");
        let socket = client.run(|| Socket::new(Domain::IPV4, Type::DGRAM, Some(Protocol::ICMPV4))).unwrap();
        socket.set_nonblocking(true).unwrap();
        let (answers, to) = (Arc::default(), server.address(0));
        let (shared, length) = (Arc::downgrade(&answers), machine::attribute(client, client.interface(), "mtu"));
        thread::spawn(move || keep_pinging(&socket, to, length - IP_HEADER, &shared));
        let mut pings = Self { answers, first: 0 };
        pings.resume("at the start");
        pings
    }

    /// After an outage that is allowed: waits for a new ping to be answered, and forgets those before it.
    #[track_caller]
    pub fn resume(&mut self, when: &str) {
        let sent = self.answers.lock().unwrap().len();
        let answered = || self.answers.lock().unwrap().iter().skip(sent).rposition(|&is_answered| is_answered);
        assert!(eventually(PATIENCE, || answered().is_some()), "no full-sized ping is answered {when}");
        self.first = sent + answered().unwrap();
    }

    /// Asserts that all so far are answered, and some more. An answer may be late, since the guest may be stalled.
    #[track_caller]
    pub fn assert_none_lost(&self, when: &str) {
        let wanted = self.first..self.answers.lock().unwrap().len() + 10;
        let lost = || {
            let answers = self.answers.lock().unwrap();
            Vec::from_iter(wanted.clone().filter(|&number| answers.get(number) != Some(&true)))
        };
        let _ = eventually(PATIENCE, || lost().is_empty());
        let lost = lost();
        assert!(lost.is_empty(), "{} of pings {wanted:?} were lost {when}, from {} on", lost.len(), lost[0]);
    }
}

fn keep_pinging(mut socket: &Socket, to: SocketAddr, length: usize, answers: &Weak<Answers>) {
    // The kernel fills in the identifier and the checksum.
    let (mut request, mut reply) = (vec![0xa5; length], vec![0; length + 1]);
    request[..2].copy_from_slice(&[ECHO_REQUEST, 0]);
    while let Some(answers) = answers.upgrade() {
        let mut answers = answers.lock().unwrap();
        while let Ok(received) = socket.read(&mut reply) {
            let number = usize::from(u16::from_be_bytes([reply[6], reply[7]]));
            answers[number] |= reply[8..received] == request[8..];
        }
        request[6..8].copy_from_slice(&u16::try_from(answers.len()).unwrap().to_be_bytes());
        answers.push(false);
        drop(answers);
        // One that cannot be sent counts as lost.
        let _ = socket.send_to(&request, &to.into());
        thread::sleep(INTERVAL);
    }
}
