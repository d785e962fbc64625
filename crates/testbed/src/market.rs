//! The market that the example gateways trade on.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, UdpSocket};

use crate::{Bypass, Host, Process, patient};

/// Sends a gateway on the `trader` so many ticks at `ticks_to`, and checks its orders and its end. `start` is given the
/// gateway's last arguments. Returns the count of what the `market` has sent, from before the start.
pub fn trade<'a>(
    (market, trader): (&'a Host, &'a Host),
    ticks_to: SocketAddr,
    ticks: u32,
    start: impl FnOnce(&str) -> Process,
) -> Bypass<'a> {
    const LIMIT: u32 = 100;
    let exchange = market.run(|| TcpListener::bind(market.address(7000)).expect("opening the exchange"));
    let feed = market.run(|| UdpSocket::bind(market.address(0)).expect("opening the feed"));
    let bypass = Bypass::start(trader, market);
    let mut gateway = start(&format!("{ticks_to} {} {LIMIT}", market.address(7000)));
    gateway.await_output("trading");
    let mut session = patient(exchange.accept().expect("the gateway connects").0);
    for sequence in 0..ticks {
        let price = LIMIT - 1 + sequence % 4;
        let tick = [sequence.to_be_bytes(), price.to_be_bytes()].concat();
        feed.send_to(&tick, ticks_to).expect("sending a tick");
        if price <= LIMIT {
            let mut order = [0; 13];
            session.read_exact(&mut order).expect("an order comes");
            assert_eq!(order[..], [&b"B"[..], &tick, &[0, 0, 0, 10]].concat());
            session.write_all(b"A").expect("acknowledging it");
        }
    }
    session.shutdown(Shutdown::Write).expect("closing the market");
    assert_eq!(session.read(&mut [0]).ok(), Some(0), "warming sends nothing, and the gateway closes in order");
    let orders = ticks / 2;
    assert!(gateway.wait().success().stdout.ends_with(&format!("{orders} orders sent, {orders} acknowledged\n")));
    bypass
}
