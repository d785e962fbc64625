//! An exchange that sends ticks by UDP, and a trader that answers each with an order by TCP. Both poll without blocking.

use std::ffi::c_int;
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use sidelane_testbed::patient;

use super::echo::unless_empty;
use super::stages::{Outcome, READY, SWEPT, Terms, histogram, pause};

const MESSAGE: [u8; 32] = [7; 32];
const WARM_EVERY: Duration = Duration::from_micros(50);
/// The fewest ticks of a turn, however far apart they are.
const LEAST: u32 = 3;

/// Sends a tick after each `gap`, and times it until its order has come.
pub fn send(terms: &Terms, gap: Duration) -> io::Result<()> {
    let (feed, mut orders) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, patient(TcpStream::connect(terms.server)?));
    feed.connect(terms.server).and(orders.set_nonblocking(true))?;
    let mut tick = |gap: Duration| -> io::Result<Duration> {
        let (start, mut order) = (Instant::now(), [0; MESSAGE.len()]);
        while start.elapsed() < gap {
            assert_eq!(unless_empty(orders.read(&mut order))?, None, "an order without a tick");
        }
        let sent = Instant::now();
        feed.send(&MESSAGE)?;
        while unless_empty(orders.read(&mut order))?.is_none() {}
        Ok(sent.elapsed()).inspect(|_| assert_eq!(order, MESSAGE))
    };
    (0..300).try_for_each(|_| tick(Duration::from_millis(1)).map(drop))?;
    pause(READY)?;
    let (start, mut latencies) = (Instant::now(), histogram());
    for _ in 0..LEAST.max(terms.span().div_duration_f64(gap) as u32) {
        latencies.saturating_record(tick(gap)?.as_nanos() as u64);
    }
    Outcome::of(&latencies, start).report()?;
    pause(SWEPT)
}

/// If it `warms`, it calls `sidelane_warm` while it waits. After each order it reads a `book` of so many bytes.
pub fn trade(port: u16, warms: bool, book: usize) -> io::Result<()> {
    let book = vec![1u8; book];
    let address = (Ipv4Addr::UNSPECIFIED, port);
    let (listener, feed) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
    let mut orders = patient(listener.accept()?.0);
    feed.set_nonblocking(true)?;
    // SAFETY: the name is a C string, and the preload library's function of that name has this type.
    let warm: Option<extern "C" fn(c_int) -> c_int> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"sidelane_v1_warm".as_ptr())) };
    let (warm, mut warmed, mut tick) = (warms.then(|| warm.expect("it runs under sidelane")), Instant::now(), MESSAGE);
    loop {
        if unless_empty(feed.recv(&mut tick))?.is_some() {
            orders.write_all(&tick)?;
            book.iter().step_by(64).for_each(|level| _ = black_box(*level));
        } else if let Some(warm) = warm.filter(|_| warmed.elapsed() > WARM_EVERY) {
            warm(orders.as_raw_fd());
            warmed = Instant::now();
        }
    }
}
