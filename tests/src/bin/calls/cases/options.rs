//! Socket options.

use std::mem::offset_of;
use std::thread;
use std::time::{Duration, Instant};

use linux_raw_sys::net::tcp_info as Info;

use super::prelude::*;

cases![
    read_back,
    kept_across_hand_back,
    bad_values,
    identity,
    cork,
    quick_ack,
    info,
    keep_alive,
    low_water_mark,
    peek_offset,
    congestion_control,
    unknown_option,
    unsent_limit,
    bytes_left,
    zero_copy,
    counts_go_on_across_switches,
    user_timeout,
    timers_run_on_across_a_hand_back,
    user_timeout_without_timestamps,
];

/// Each with a value that is not its default.
fn usual() -> Vec<(c_int, c_int, c_int)> {
    let mut options = vec![
        (SOL_TCP, TCP_NODELAY, 1),
        (SOL_SOCKET, SO_KEEPALIVE, 1),
        (SOL_TCP, TCP_KEEPIDLE, 300),
        (SOL_TCP, TCP_KEEPINTVL, 100),
        (SOL_TCP, TCP_KEEPCNT, 3),
        (SOL_TCP, TCP_USER_TIMEOUT, 30_000),
        (SOL_SOCKET, SO_SNDBUF, 50_000),
        (SOL_SOCKET, SO_RCVBUF, 100_000),
        (SOL_SOCKET, SO_REUSEADDR, 1),
    ];
    options.extend(match scene().carries_ipv4() {
        true => [(SOL_IP, IP_TOS, 0x10), (SOL_IP, IP_TTL, 9)],
        false => [(SOL_IPV6, IPV6_TCLASS, 0x10), (SOL_IPV6, IPV6_UNICAST_HOPS, 9)],
    });
    options
}

fn set_usual(s: Fd) {
    usual().into_iter().for_each(|(level, name, value)| see!((level, name, s.set(level, name, value))));
    see!(s.set_timeout(SO_RCVTIMEO, 5000), s.set_timeout(SO_SNDTIMEO, 6000));
}

fn get_usual(s: Fd) {
    usual().into_iter().for_each(|(level, name, _)| see!((level, name, s.get(level, name))));
    see!([SO_RCVTIMEO, SO_SNDTIMEO].map(|name| s.get_as::<timeval>(SOL_SOCKET, name).map(|time| time.tv_sec)));
}

fn read_back() {
    let (s, peer) = connect(roomy_socket(), &Peer::listener());
    get_usual(s);
    set_usual(s);
    get_usual(s);
    in_lane(s, &peer);
}

fn kept_across_hand_back() {
    let before = socket(SOCK_STREAM);
    set_usual(before);
    let (before, before_peer) = connect(before, &Peer::listener());
    let (after, after_peer) = accepted();
    set_usual(after);
    see!(fork(|| [before, after].into_iter().for_each(get_usual)).wait());
    for (s, peer) in [(before, before_peer), (after, after_peer)] {
        promoted(s, &peer);
        get_usual(s);
    }
}

fn bad_values() {
    let (s, peer) = accepted();
    see!(s.set(SOL_TCP, TCP_KEEPIDLE, 0), s.set(SOL_TCP, TCP_KEEPCNT, 999), s.set(SOL_IP, IP_TTL, 256));
    see!(s.set(SOL_SOCKET, SO_RCVTIMEO, 1), s.set(SOL_SOCKET, SO_RCVTIMEO, timeval { tv_sec: 0, tv_usec: 2_000_000 }));
    see!(s.set(SOL_SOCKET, SO_ERROR, 1), s.set(SOL_TCP, 9999, 1), s.get(SOL_TCP, 9999), s.get(SOL_TCP, TCP_KEEPIDLE));
    promoted(s, &peer);
}

fn identity() {
    for open in [accepted, udp] {
        let (s, peer) = open();
        see!([SO_TYPE, SO_DOMAIN, SO_PROTOCOL, SO_ACCEPTCONN, SO_ERROR].map(|name| s.get(SOL_SOCKET, name)));
        // Rebuilding binds an accepted socket to its address, and a bind to an IPv6 address sets this option.
        if scene().local.to_canonical().is_ipv4() {
            see!(s.get(SOL_IPV6, IPV6_V6ONLY));
        }
        see!(s.get(SOL_TCP, TCP_REPAIR));
        in_lane(s, &peer);
    }
}

fn cork() {
    let (s, peer) = accepted();
    see!(s.set(SOL_TCP, TCP_CORK, 1), s.get(SOL_TCP, TCP_CORK), s.write(b"a"), s.write(b"b"), peer.hears_nothing());
    see!(s.set(SOL_TCP, TCP_CORK, 0), peer.hears_nothing(), peer.recv(2));
    see!(s.set(SOL_TCP, TCP_CORK, 1), s.write(b"at the ceiling"), peer.recv(14), s.set(SOL_TCP, TCP_CORK, 0));
    in_lane(s, &peer);
}

fn quick_ack() {
    let (s, peer) = accepted();
    for value in [1, 0] {
        peer.send(b"ack me");
        see!(s.read(9), s.set(SOL_TCP, TCP_QUICKACK, value));
    }
    in_lane(s, &peer);
}

fn info() {
    let (s, peer) = accepted();
    let info: tcp_info = s.get_as(SOL_TCP, TCP_INFO).unwrap();
    see!(info.tcpi_state, info.tcpi_snd_mss, info.tcpi_pmtu, info.tcpi_retransmits, s.get(SOL_TCP, TCP_MAXSEG));
    see!(info.tcpi_rtt > 0, info.tcpi_snd_cwnd > 0);
    in_lane(s, &peer);
    peer.shutdown();
    see!(s.read(9), s.get_as::<tcp_info>(SOL_TCP, TCP_INFO).map(|info| info.tcpi_state));
}

fn keep_alive() {
    let (s, peer) = accepted();
    see!(s.set(SOL_TCP, TCP_KEEPIDLE, 1), s.set(SOL_SOCKET, SO_KEEPALIVE, 1));
    // A peer under repair goes without a word, so only a probe can draw its host's reset.
    peer.fd().set(SOL_TCP, TCP_REPAIR, 1).unwrap();
    drop(peer);
    see!(s.read(9));
}

fn low_water_mark() {
    let (s, peer) = accepted();
    see!(s.set(SOL_SOCKET, SO_RCVLOWAT, 4));
    peer.send(b"ab");
    see!(s.ready(), during(|| s.await_ready(POLLIN), || peer.send(b"cd")), s.read(9));
    in_kernel(s, &peer);
}

fn peek_offset() {
    let (s, peer) = udp();
    peer.send(b"abcdef");
    see!(s.set(SOL_SOCKET, SO_PEEK_OFF, 0), s.recv(2, MSG_PEEK), s.recv(2, MSG_PEEK), s.read(9));
    in_kernel(s, &peer);
}

fn congestion_control() {
    let (s, peer) = accepted();
    see!(s.set_bytes(SOL_TCP, TCP_CONGESTION, b"cubic"));
    in_lane(s, &peer);
    peer.send(b"unread");
    let reno = c_int::from_ne_bytes(*b"reno");
    see!(s.set(SOL_TCP, TCP_CONGESTION, reno), s.get(SOL_TCP, TCP_CONGESTION) == Ok(reno), s.read(9));
    in_kernel(s, &peer);
}

/// No lane knows this one.
fn unknown_option() {
    let (s, peer) = accepted();
    see!(s.set(SOL_TCP, TCP_THIN_LINEAR_TIMEOUTS, 1));
    in_kernel(s, &peer);

    let (listener, address) = listening();
    see!(listener.set(SOL_TCP, TCP_THIN_LINEAR_TIMEOUTS, 1));
    let (peer, (s, _)) = (dial(address), listener.accept(0).unwrap());
    see!(s.get(SOL_TCP, TCP_THIN_LINEAR_TIMEOUTS));
    in_kernel(s, &peer);
}

fn unsent_limit() {
    const LIMIT: c_int = 16 << 10;
    let (s, peer) = narrow();
    see!(s.set(SOL_TCP, TCP_NOTSENT_LOWAT, LIMIT), s.get(SOL_TCP, TCP_NOTSENT_LOWAT));
    let sent = fill(s);
    // The kernel goes on filling a buffer that it has begun.
    see!(s.ioctl(SIOCOUTQNSD, 0).map(|unsent| (LIMIT / 2..5 * LIMIT).contains(&unsent)), s.ready());
    see!(peer.recv(sent).map(|bytes| bytes.0.len() == sent), s.await_ready(POLLOUT));
    in_lane(s, &peer);
}

fn bytes_left() {
    let (s, peer) = accepted();
    peer.send(b"abcdef");
    see!(s.set(SOL_TCP, TCP_INQ, 1), s.recvmsg(&[2], 64, 0), s.recvmsg(&[2], 64, MSG_PEEK), s.recvmsg(&[9], 64, 0));
    in_lane(s, &peer);
    peer.send(b"last");
    peer.shutdown();
    see!(s.await_ready(POLLRDHUP), s.recvmsg(&[9], 64, 0), s.recvmsg(&[9], 64, 0));
}

fn zero_copy() {
    let (s, peer) = accepted();
    see!(s.set(SOL_SOCKET, SO_ZEROCOPY, 1));
    in_lane(s, &peer);
    see!(s.send(b"lent", MSG_ZEROCOPY), peer.recv(4), s.await_ready(POLLERR), s.recvmsg(&[9], 0, MSG_ERRQUEUE));
    in_kernel(s, &peer);
}

fn counts_go_on_across_switches() {
    const QUIET: u32 = 80;
    let (s, peer) = accepted();
    let read = |offsets: &[usize]| {
        let words: [u32; 58] = s.get_as(SOL_TCP, TCP_INFO).unwrap();
        offsets.iter().map(|offset| words[offset / 4]).collect::<Vec<_>>()
    };
    let counts = [
        offset_of!(Info, tcpi_bytes_sent),
        offset_of!(Info, tcpi_bytes_received),
        offset_of!(Info, tcpi_data_segs_in),
        offset_of!(Info, tcpi_data_segs_out),
        offset_of!(Info, tcpi_bytes_retrans),
        offset_of!(Info, tcpi_total_retrans),
    ];
    let times = [offset_of!(Info, tcpi_last_data_sent), offset_of!(Info, tcpi_last_data_recv)];
    let before = read(&counts);
    let look = || {
        let since: Vec<_> = read(&counts).iter().zip(&before).map(|(now, then)| now - then).collect();
        // A lane probes for a lost tail sooner than the kernel does.
        see!(since[0] - since[4], since[1], since[2], since[3] - since[5]);
        see!(s.get_as::<tcp_info>(SOL_TCP, TCP_INFO).map(|info| info.tcpi_options));
    };
    in_lane(s, &peer);
    look();
    peer.fd().set(SOL_TCP, TCP_QUICKACK, 1).unwrap();
    thread::sleep(Duration::from_millis((QUIET + 20).into()));
    see!(read(&times).iter().all(|&time| time >= QUIET));
    // Only the kernel has this, so the connection stays there.
    see!(s.set(SOL_SOCKET, SO_RCVLOWAT, 2), read(&times).iter().all(|&time| time >= QUIET));
    look();
    ping_pong(s, &peer);
    look();
}

fn user_timeout() {
    const TIMEOUT: Duration = Duration::from_millis(1200);
    let (s, peer) = accepted();
    see!(s.set(SOL_TCP, TCP_USER_TIMEOUT, TIMEOUT.as_millis() as c_int));
    in_lane(s, &peer);
    peer.set_silent(true);
    let start = Instant::now();
    see!(s.write(b"unheard"), s.read(9), (TIMEOUT..2 * TIMEOUT).contains(&start.elapsed()), s.ready());
    peer.reset();
}

/// As with a Windows peer. Of three connections that are handed back, one waits for an ACK and one begins to afterwards.
fn user_timeout_without_timestamps() {
    const TIMEOUT: Duration = Duration::from_millis(1200);
    let set_timestamps = |value| std::fs::write("/proc/sys/net/ipv4/tcp_timestamps", value).unwrap();
    set_timestamps("0");
    let flows = [(); 3].map(|()| accepted());
    set_timestamps("1");
    let [(early, _), (late, _), (heard, peer)] = &flows;
    see!([early, late, heard].map(|s| s.set(SOL_TCP, TCP_USER_TIMEOUT, TIMEOUT.as_millis() as c_int)));
    promoted_by(|| flows.iter().for_each(|(s, peer)| ping_pong(*s, peer)));
    flows.iter().for_each(|(_, peer)| peer.set_silent(true));
    let start = Instant::now();
    see!(early.write(b"unheard"), heard.write(&noise(5000)));
    see!([early, late, heard].map(|s| s.set(SOL_TCP, TCP_THIN_DUPACK, 0)), late.write(b"unheard"));
    peer.set_silent(false);
    see!(heard.write(b"more"), peer.recv(5004));
    // A socket that knew no round trip would take 4 s.
    see!([early, late].map(|s| (s.read(9), (TIMEOUT / 2..2 * TIMEOUT).contains(&start.elapsed()))));
    flows.into_iter().for_each(|(_, peer)| peer.reset());
}

/// Two connections wait for an ACK, and two are idle. They are handed back 2.1 s into that, and one of each then hears
/// from its peer.
fn timers_run_on_across_a_hand_back() {
    let flows = [(); 4].map(|()| accepted());
    let [waiting, spared, idle, woken] = flows.each_ref().map(|(s, _)| *s);
    see!(waiting.set(SOL_TCP, TCP_USER_TIMEOUT, 3000), spared.set(SOL_TCP, TCP_USER_TIMEOUT, 12_000));
    for s in [idle, woken] {
        see!(
            [(TCP_KEEPIDLE, 3), (TCP_KEEPINTVL, 1), (TCP_KEEPCNT, 1)].map(|(name, value)| s.set(SOL_TCP, name, value))
        );
        see!(s.set(SOL_SOCKET, SO_KEEPALIVE, 1));
    }
    promoted_by(|| flows.iter().for_each(|(s, peer)| ping_pong(*s, peer)));
    flows.iter().for_each(|(_, peer)| peer.fd().set(SOL_TCP, TCP_QUICKACK, 1).unwrap());
    pause();
    flows[..3].iter().for_each(|(_, peer)| peer.set_silent(true));
    see!(waiting.write(b"unheard"), spared.write(b"late"));
    thread::sleep(Duration::from_millis(2100));

    let start = Instant::now();
    see!([waiting, spared, idle, woken].map(|s| s.set(SOL_TCP, TCP_THIN_DUPACK, 0)));
    see!(waiting.get(SOL_TCP, TCP_USER_TIMEOUT), idle.get(SOL_TCP, TCP_KEEPIDLE));
    flows[1].1.set_silent(false);
    flows[3].1.send(b"here");
    // Timers that began anew would take 4 s and 7 s more.
    see!([(idle, 3000), (waiting, 3000)].map(|(s, most)| (s.read(9), start.elapsed().as_millis() < most)));
    see!(flows[1].1.recv(4));
    // Another program reads the kernel's own values.
    thread::sleep(Duration::from_millis(100));
    for (s, name) in [(spared, TCP_USER_TIMEOUT), (woken, TCP_KEEPIDLE)] {
        let script = format!("import socket; print(socket.socket(fileno={}).getsockopt(6, {name}))", s.0);
        see!(process::spawn(&format!("LD_PRELOAD= python3 -S -c '{script}'"), None, false).wait());
    }
    flows.into_iter().for_each(|(_, peer)| peer.reset());
}
