//! What the ends of every row share.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

/// In each turn.
pub const EXCHANGES: usize = 1200;
const WARM_UP: usize = 200;
pub const SERVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 18, 0, 2), 7000);

pub type Message = [u8; 32];
/// Takes a turn. On the client it gives the round trips.
pub type Player = Box<dyn FnMut() -> io::Result<Vec<Duration>>>;

pub enum Seat {
    Client,
    Server(TcpListener),
}

impl Seat {
    pub fn take(is_client: bool) -> io::Result<Self> {
        if is_client { Ok(Self::Client) } else { TcpListener::bind(SERVER).map(Self::Server) }
    }

    pub fn is_client(&self) -> bool {
        matches!(self, Self::Client)
    }

    /// The next row's connection.
    pub fn meet(&self, is_blocking: bool) -> io::Result<TcpStream> {
        let stream = match self {
            Self::Client => TcpStream::connect(SERVER)?,
            Self::Server(listener) => listener.accept()?.0,
        };
        stream.set_nodelay(true).and(stream.set_nonblocking(!is_blocking)).map(|()| stream)
    }
}

/// One turn on a stream, whose calls are followed by `$wait`.
macro_rules! turn {
    ($is_client:expr, $stream:expr, $($wait:tt)*) => {{
        let (mut pinger, mut message) = ($crate::game::Pinger::new(), $crate::game::Message::default());
        for _ in 0..$crate::game::EXCHANGES {
            if $is_client {
                $stream.write_all(&pinger.ping())$($wait)*?;
                $stream.read_exact(&mut message)$($wait)*?;
                pinger.pong(&message);
            } else {
                $stream.read_exact(&mut message)$($wait)*?;
                $stream.write_all(&message)$($wait)*?;
            }
        }
        std::io::Result::Ok(pinger.times)
    }};
}

pub(crate) use turn;

pub struct Pinger {
    sent_at: Instant,
    message: Message,
    pub times: Vec<Duration>,
}

impl Pinger {
    pub fn new() -> Self {
        Self { sent_at: Instant::now(), message: Message::default(), times: Vec::with_capacity(EXCHANGES) }
    }

    /// The message to send now.
    #[inline]
    pub fn ping(&mut self) -> Message {
        self.message[0] = self.message[0].wrapping_add(1);
        self.sent_at = Instant::now();
        self.message
    }

    #[inline]
    pub fn pong(&mut self, echo: &Message) {
        self.times.push(self.sent_at.elapsed());
        assert_eq!(*echo, self.message);
    }
}

/// What one end saw of a turn: half round trips in nanoseconds, and the packets that its kernel received.
#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub p50: f64,
    pub p99: f64,
    pub kernel_packets: u64,
}

impl Figures {
    pub fn of(mut times: Vec<Duration>, kernel_packets: u64) -> Self {
        let times = times.get_mut(WARM_UP..).unwrap_or_default();
        times.sort();
        let half =
            |percent: usize| times.get(times.len() * percent / 100).map_or(0.0, |time| time.as_nanos() as f64 / 2.0);
        Self { p50: half(50), p99: half(99), kernel_packets }
    }
}
