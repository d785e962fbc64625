//! A stats file as its writer and a reader see it, through separate mappings.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::time::Duration;

use sidelane_flow::{Profile, Protocol, Reason};
use sidelane_stats::{
    Captured, Counters, Label, Ledger, Level, Mapped, Mode, Port, SocketState, Taps, create, map_fresh_over,
};

fn state(fd: i32, cause: Reason) -> SocketState {
    SocketState { fd, protocol: Some(Protocol::Tcp), lane: None, reason: Reason::Closing, cause }
}

#[test]
fn totals_keep_what_closed_sockets_carried() {
    let file = create().unwrap();
    let [writer, reader] = [(); 2].map(|()| Mapped::stats(file.as_fd()).unwrap());
    assert!(!reader.is_readable());
    writer.open(Profile::Latency);
    let counters = Counters { packets_in: 3, bytes_in: 30, promotions: 1, ..Counters::default() };
    let rows = [0, 1, 2].map(|index| writer.claim(index).unwrap());
    rows.iter().zip(5..).for_each(|(row, fd)| row.set_state(state(fd, Reason::Loopback)));
    rows[0].set_state(state(5, Reason::Closing));
    rows[0].set_counters(counters);
    let before = reader.totals();
    writer.retire(rows[0]);
    writer.retire(rows[1]);

    assert!(reader.is_readable() && reader.profile() == Profile::Latency);
    assert_eq!(reader.sockets().collect::<Vec<_>>(), [(state(7, Reason::Loopback), Counters::default())]);
    assert_eq!(reader.totals(), before);
    assert_eq!(
        before.to_string(),
        "1 socket accelerated: 3 packets and 30 bytes in, 0 packets and 0 bytes out; retransmits 0, drops 0, promotions 1\n\
         2 sockets in the kernel (Loopback): the peer is on this host, and a pipe cannot serve this socket"
    );
}

#[test]
fn a_child_does_not_write_to_its_parents_stats() {
    let file = create().unwrap();
    let [child, parent] = [(); 2].map(|()| Mapped::stats(file.as_fd()).unwrap());
    let row = child.claim(0).unwrap();
    row.set_state(state(5, Reason::Quiet));
    map_fresh_over(&child, None);
    row.set_state(state(6, Reason::Forked));
    assert_eq!(parent.sockets().map(|(state, _)| state.fd).collect::<Vec<_>>(), [5]);
}

#[test]
fn a_tap_gives_every_frame_in_order_or_counts_it() {
    let file = create().unwrap();
    assert!(Taps::map(file.as_fd(), 0).is_err());
    Taps::make_room(file.as_fd()).unwrap();
    let [writer, reader] = [(); 2].map(|()| Taps::map(file.as_fd(), 63).unwrap());
    let about = |n: u32| Captured { interface: n, outbound: n.is_multiple_of(2), time: Duration::from_nanos(n.into()) };
    let bytes = |n: u32| (0..n % 1500).map(|at| (at ^ n) as u8).collect::<Vec<_>>();
    let mut frame = Vec::new();
    for _ in 0..3 {
        (0..8000).for_each(|n| writer.push(about(n), &bytes(n)));
        let mut numbers = Vec::new();
        while let Some(got) = reader.pop(&mut frame) {
            assert_eq!((got, &frame), (about(got.interface), &bytes(got.interface)));
            numbers.push(got.interface);
        }
        assert!(numbers.is_sorted() && (5000..8000).contains(&numbers.len()));
        assert_eq!(numbers.len() as u64 + reader.take_dropped(), 8000);
    }
}

#[test]
fn a_ledger_tells_a_rows_sockets_apart_and_keeps_their_sum() {
    let mut ledger = Ledger::open(Level::Direct, Port { interface: 2, mode: Mode::Copy, why: None }, 9);
    let files = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| {
        let link = entry.ok()?.path();
        fs::read_link(&link).ok()?.to_str()?.contains(sidelane_stats::NAME).then_some(())?;
        File::options().read(true).write(true).open(link).ok()
    });
    let mut mapped = files.filter_map(|file| Mapped::stats(file.as_fd()).ok());
    let reader = mapped.find(|stats| stats.level() == Level::Direct).unwrap();
    assert_eq!(reader.owner(), Some(std::process::id()));

    for (serial, local, peer) in [(1, "[2001:db8::1:2]:65535", Some("[fd00::7]:1")), (2, "192.0.2.1:53", None)] {
        let (local, peer) = (local.parse().ok(), peer.map(|peer| peer.parse().unwrap()));
        let entry = ledger.enter(Some(Protocol::Udp), local, peer);
        ledger.add(&entry, Counters::received(10));
        let listed: Vec<_> =
            reader.labelled_sockets().map(|(state, it, label)| (state.fd, it.bytes_in, label)).collect();
        assert_eq!(listed, [(9, 10, Label { serial, local, peer })]);
        ledger.retire(entry);
    }
    assert_eq!((reader.sockets().count(), reader.totals().counters.bytes_in), (0, 20));
}
