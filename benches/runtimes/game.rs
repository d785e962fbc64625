//! What the ends of every row share.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub const LISTENING: &str = "listening";
/// It covers attaching and the promotions.
const WARM_UP: Duration = Duration::from_millis(250);
const MEASURED: Duration = Duration::from_millis(250);

pub type Message = [u8; 32];

#[derive(Serialize, Deserialize)]
pub struct Seat {
    pub is_client: bool,
    pub interface: String,
    pub own: Ipv4Addr,
    pub server: SocketAddr,
}

/// Half round trips, in nanoseconds.
#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub p50: f64,
    pub p99: f64,
}

/// The client's side of the game.
pub struct Pinger {
    began: Instant,
    sent_at: Instant,
    message: Message,
    times: Vec<Duration>,
}

impl Pinger {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { began: now, sent_at: now, message: Message::default(), times: Vec::with_capacity(1 << 20) }
    }

    /// The message to send now. At the end there is none, and the figures have been printed.
    #[inline]
    pub fn ping(&mut self) -> Option<Message> {
        self.message[0] = self.message[0].wrapping_add(1);
        self.sent_at = Instant::now();
        if self.sent_at - self.began < WARM_UP + MEASURED || self.times.is_empty() {
            return Some(self.message);
        }
        self.times.sort();
        let [p50, p99] = [50, 99].map(|percent| self.times[self.times.len() * percent / 100].as_nanos() as f64 / 2.0);
        println!("{}", serde_json::to_string(&Figures { p50, p99 }).unwrap());
        None
    }

    #[inline]
    pub fn pong(&mut self, echo: &Message) {
        let took = self.sent_at.elapsed();
        assert_eq!(*echo, self.message);
        if self.sent_at - self.began >= WARM_UP {
            self.times.push(took);
        }
    }
}
