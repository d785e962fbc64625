//! Turns price ticks that arrive over UDP into orders on a TCP session, on one thread with the direct API.
//!
//! `order-gateway eth1 192.0.2.1:9000 192.0.2.7:7000 100`
//!
//! A tick is a sequence number and a price. One at or below the limit draws an order: `B`, the tick, and a quantity.
//! Each number is a big-endian `u32`. The exchange acknowledges an order with one byte, and ends the day by closing.

use std::io;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use sidelane::direct::{Event, Prepared, Sockets, Stack, Stream};

const QUANTITY: u32 = 10;
const WARM_EVERY: Duration = Duration::from_micros(100);

struct Gateway {
    session: Stream,
    order: Prepared,
    limit: u32,
    is_open: bool,
    is_over: bool,
    sent: usize,
    acknowledged: usize,
}

impl Gateway {
    fn handle(&mut self, sockets: &mut Sockets, event: Event<'_>) -> io::Result<()> {
        match event {
            Event::Datagram { bytes: tick @ &[_, _, _, _, a, b, c, d], .. }
                if self.is_open && u32::from_be_bytes([a, b, c, d]) <= self.limit =>
            {
                self.order.patch(1, tick);
                sockets.send_prepared(self.session, &self.order)?;
                self.sent += 1;
            }
            Event::Connected(_) => {
                self.is_open = true;
                println!("trading");
            }
            Event::Data { bytes, .. } => self.acknowledged += bytes.len(),
            Event::Finished(_) => (self.is_open, self.is_over) = (false, true),
            Event::Failed { error, .. } => return Err(error),
            _ => {}
        }
        Ok(())
    }
}

fn trade(interface: &str, feed: SocketAddr, exchange: SocketAddr, limit: u32) -> io::Result<()> {
    let mut stack = Stack::open(interface)?;
    stack.bind(feed)?;
    let order = Prepared::new([&b"B"[..], &[0; 8], &QUANTITY.to_be_bytes()].concat());
    let session = stack.connect(exchange)?;
    let mut gateway = Gateway { session, order, limit, is_open: false, is_over: false, sent: 0, acknowledged: 0 };
    let mut warmed = Instant::now();
    while !gateway.is_over {
        let events = stack.poll(|sockets, event| gateway.handle(sockets, event))?;
        // Orders are rare, so without this each would find its code and data evicted from the caches.
        if events == 0 && warmed.elapsed() >= WARM_EVERY {
            stack.warm(session, gateway.order.len());
            warmed = Instant::now();
        }
    }
    println!("{} orders sent, {} acknowledged", gateway.sent, gateway.acknowledged);
    Ok(())
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [interface, feed, exchange, limit] = &arguments[..]
        && let (Ok(feed), Ok(exchange), Ok(limit)) = (feed.parse(), exchange.parse(), limit.parse())
    {
        let outcome = trade(interface, feed, exchange, limit);
        return outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    eprintln!("usage: order-gateway INTERFACE FEED_ADDRESS:PORT EXCHANGE_ADDRESS:PORT LIMIT");
    ExitCode::from(2)
}
