//! Receive timestamps.

use std::ops::RangeInclusive;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use super::prelude::*;

cases![
    of_datagrams,
    of_unread_datagrams,
    of_a_stream,
    beside_packet_info,
    turned_off,
    by_ioctl,
    of_hardware,
    of_sending
];

const SO_TIMESTAMP_NEW: c_int = 63;
const SO_TIMESTAMPNS_NEW: c_int = 64;
const SO_TIMESTAMPING_NEW: c_int = 65;
const SOFTWARE: c_int = (SOF_TIMESTAMPING_RX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE) as c_int;

const OPTIONS: [(c_int, c_int); 6] = [
    (SO_TIMESTAMP, 1),
    (SO_TIMESTAMPNS, 1),
    (SO_TIMESTAMPING, SOFTWARE),
    (SO_TIMESTAMP_NEW, 1),
    (SO_TIMESTAMPNS_NEW, 1),
    (SO_TIMESTAMPING_NEW, SOFTWARE),
];

/// Sends, and returns the microseconds within which the bytes arrived.
pub fn timed(send: impl FnOnce()) -> RangeInclusive<u64> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    let before = now();
    send();
    before..=now()
}

fn timed_send(peer: &Peer, bytes: &[u8]) -> RangeInclusive<u64> {
    timed(|| peer.send(bytes))
}

/// Reads, and gives each control message's type and length, and whether it has a time within `sent`.
pub fn stamps(socket: Fd, len: usize, flags: c_int, sent: &RangeInclusive<u64>) -> Vec<(c_int, usize, bool)> {
    let judge = |(level, kind, Bytes(data)): (c_int, c_int, Bytes)| {
        let word = |at: usize| u64::from_ne_bytes(data[at..at + 8].try_into().unwrap());
        let unit = if [SO_TIMESTAMP, SO_TIMESTAMP_NEW].contains(&kind) { 1 } else { 1000 };
        (kind, data.len(), level == SOL_SOCKET && sent.contains(&(word(0) * 1_000_000 + word(8) / unit)))
    };
    socket.recvmsg(&[len], 256, flags).unwrap().control.into_iter().map(judge).collect()
}

/// The kernel begins to take times a moment after the first socket asks.
#[track_caller]
fn ask(socket: Fd, peer: &Peer, (name, value): (c_int, c_int)) {
    see!(socket.set(SOL_SOCKET, name, value));
    pause();
    promoted(socket, peer);
}

fn of_datagrams() {
    for option in OPTIONS {
        let (s, peer) = udp();
        ask(s, &peer, option);
        let (first, second) = (timed_send(&peer, b"one"), timed_send(&peer, b"two"));
        sleep(Duration::from_millis(50));
        see!(stamps(s, 9, MSG_PEEK, &first), stamps(s, 9, 0, &first), stamps(s, 9, 0, &second));
        let prompt = timed_send(&peer, b"three");
        see!(stamps(s, 9, 0, &prompt));
        in_lane(s, &peer);
    }
}

/// The third is fragmented, and so waits in the kernel's half of the socket.
fn of_unread_datagrams() {
    for option in OPTIONS {
        let (s, peer) = udp();
        ask(s, &peer, option);
        let sent = [3, 3, 4000].map(|len| timed_send(&peer, &noise(len)));
        pause();
        see!(s.set(SOL_SOCKET, SO_NO_CHECK, 0), sent.each_ref().map(|sent| stamps(s, 4000, 0, sent)));
    }
}

fn of_a_stream() {
    for option in OPTIONS {
        let (s, peer) = connected();
        ask(s, &peer, option);
        let late = timed_send(&peer, b"abcdef");
        sleep(Duration::from_millis(50));
        see!(stamps(s, 2, MSG_PEEK, &late), stamps(s, 2, 0, &late));
        let last = timed_send(&peer, b"gh");
        see!(stamps(s, 9, 0, &last));
        let prompt = timed_send(&peer, b"ij");
        see!(stamps(s, 9, 0, &prompt));
        in_lane(s, &peer);
    }
}

fn by_ioctl() {
    const SIOCGSTAMP: Ioctl = 0x8906;
    let (s, peer) = udp();
    let ask = || {
        let mut time = timeval { tv_sec: 0, tv_usec: 0 };
        // SAFETY: the request writes a `timeval`.
        unsafe { ioctl(s.0, SIOCGSTAMP, &raw mut time) };
        (time.tv_sec * 1_000_000 + time.tv_usec).cast_unsigned()
    };
    // The first call turns the timestamps on.
    ask();
    in_kernel(s, &peer);
    let sent = timed_send(&peer, b"when");
    pause();
    see!(s.read(9), sent.contains(&ask()));
}

fn beside_packet_info() {
    let (s, peer) = udp();
    let (level, name) = if scene().local.is_ipv4() { (SOL_IP, IP_PKTINFO) } else { (SOL_IPV6, IPV6_RECVPKTINFO) };
    see!(s.set(level, name, 1), s.set(SOL_SOCKET, SO_TIMESTAMPING, SOFTWARE));
    ask(s, &peer, (SO_TIMESTAMPNS, 1));
    let sent = timed_send(&peer, b"all");
    see!(stamps(s, 9, MSG_PEEK, &sent), s.recvmsg(&[9], 16, 0));
    in_lane(s, &peer);
    // A fragmented datagram comes by the kernel's half of the socket.
    let sent = timed_send(&peer, &noise(4000));
    pause();
    see!(stamps(s, 4000, 0, &sent));
    promoted(s, &peer);
}

fn turned_off() {
    for open in [udp, connected] {
        let (s, peer) = open();
        ask(s, &peer, (SO_TIMESTAMP, 1));
        ask(s, &peer, (SO_TIMESTAMP, 0));
        let sent = timed_send(&peer, b"bare");
        see!(stamps(s, 9, 0, &sent));
        in_lane(s, &peer);
    }
}

/// A veth has no clock, so the kernel gives no time for it.
fn of_hardware() {
    const HARDWARE: c_int = (SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE) as c_int;
    for (open, flags) in [udp, connected].into_iter().flat_map(|open| [(open, HARDWARE), (open, HARDWARE | SOFTWARE)]) {
        let (s, peer) = open();
        ask(s, &peer, (SO_TIMESTAMPING, flags));
        let sent = timed_send(&peer, b"when");
        see!(stamps(s, 9, 0, &sent));
        in_lane(s, &peer);
    }
}

/// Only the kernel's error queue has a transmit timestamp.
fn of_sending() {
    for open in [udp, connected] {
        let (s, peer) = open();
        let flags = SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_OPT_TSONLY;
        see!(s.set(SOL_SOCKET, SO_TIMESTAMPING, SOFTWARE | flags as c_int));
        for _ in 0..3 {
            see!(s.write(b"out"), peer.recv(3), s.recvmsg(&[9], 256, MSG_ERRQUEUE).map(|sent| sent.control.len()));
            pause();
        }
    }
}
