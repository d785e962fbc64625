//! A wire that mistreats frames, and a feed that outruns its reader.

use std::io::{Read, Write};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fastrand::Rng;
use sidelane_testbed::{Process, Signal, eventually};
use sidelane_tests::{EAGER, EchoClient, Echoes, Fate, Middle, PATIENCE, PORT, Rig, Share, UdpClient, duplex};

use crate::serve;

#[test]
fn a_stream_is_exact_under_loss_repetition_reordering_and_damage() {
    let (rig, middle) = Rig::around(Middle::between);
    let (rig, _server) = serve(rig);
    let fate = |number| match Rng::with_seed(number).u8(..100) {
        _ if number < 300 => Fate::Sound,
        0..2 => Fate::Lost,
        2..5 => Fate::Repeated,
        5..9 => Fate::Overtaken,
        9 => Fate::Damaged,
        _ => Fate::Sound,
    };
    let (share, mistreated) = middle.relay(&rig, fate, || {
        let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
        client.await_bypass(&rig.server);
        let stream = || _ = duplex(&client.stream, 100_000, |read| read < 2_000_000).unwrap();
        let share = Share::during(&rig.server, &rig.client, stream);
        client.finish();
        share
    });
    share.assert_bypassed();
    assert!(mistreated > 200, "only {mistreated} frames were mistreated");
}

#[test]
fn one_percent_of_loss_costs_no_more_than_on_the_kernel() {
    let (rig, middle) = Rig::around(Middle::between);
    let (rig, _server) = serve(rig);
    let mut plain = rig.start(&rig.server, &format!("./mirror {}", PORT + 1));
    plain.await_output("ready");
    let time = |port| {
        let fate = |number| if number % 100 == 0 { Fate::Lost } else { Fate::Sound };
        let exchange = || {
            let mut client = EchoClient::new(&rig.client, rig.server.address(port));
            client.exchange(10);
            let start = Instant::now();
            let share = Share::during(&rig.server, &rig.client, || client.exchange(1000));
            (start.elapsed(), share)
        };
        middle.relay(&rig, fate, exchange).0
    };
    let ((ours, bypassed), (kernels, in_kernel)) = (time(PORT), time(PORT + 1));
    eprintln!("1,000 exchanges with 1% loss: {ours:?}, and {kernels:?} on the kernel");
    bypassed.assert_bypassed();
    in_kernel.assert_in_kernel();
    assert!(ours <= kernels.mul_f64(1.5));
}

#[test]
fn a_flow_whose_frames_keep_failing_is_counted_and_handed_back() {
    let (rig, middle) = Rig::around(Middle::between);
    let (rig, _server) = serve(rig);
    let is_damaging = AtomicBool::new(false);
    let fate = |_| if is_damaging.load(SeqCst) { Fate::Damaged } else { Fate::Sound };
    middle.relay(&rig, fate, || {
        let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
        client.await_bypass(&rig.server);
        is_damaging.store(true, SeqCst);
        client.stream.write_all(b"at last").unwrap();
        let status = || rig.start(&rig.server, "./sidelane status --json").wait().success().stdout;
        assert!(eventually(PATIENCE, || status().contains("BadFrames")), "{}", status());
        let census: serde_json::Value = serde_json::from_str(&status()).unwrap();
        assert!(census["processes"][0]["counters"]["drops"].as_u64() >= Some(3), "{census}");

        is_damaging.store(false, SeqCst);
        let mut echoed = [0; 7];
        client
            .stream
            .set_read_timeout(Some(3 * PATIENCE))
            .and_then(|()| client.stream.read_exact(&mut echoed))
            .unwrap();
        assert_eq!(&echoed, b"at last");
        client.await_bypass(&rig.server);
    });
}

/// Numbered datagrams for `slow-reader`.
struct Feed {
    rig: Rig,
    reader: Process,
    socket: UdpSocket,
    sent: u32,
}

fn next_datagram(sent: &mut u32, length: usize) -> Vec<u8> {
    *sent += 1;
    let mut datagram = vec![*sent as u8; length];
    datagram[..4].copy_from_slice(&sent.to_be_bytes());
    datagram
}

impl Feed {
    fn new(buffer: usize) -> Self {
        let rig = Rig::new().with_program("slow-reader");
        let mut reader = rig.launch(&rig.server, EAGER, &format!("./slow-reader {PORT} {buffer}"));
        reader.await_output("ready");
        let socket = UdpClient::new(&rig.client, rig.server.address(PORT)).socket;
        socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
        // Datagrams that wait for ARP are dropped beyond a short queue.
        rig.client.tool("ping", &format!("-c 1 -w 10 {}", rig.server.ipv4()));
        Self { rig, reader, socket, sent: 0 }
    }

    /// From one CPU, since the kernel keeps the order only of what arrives on one.
    fn send(&mut self, lengths: impl IntoIterator<Item = usize> + Send) {
        self.rig.client.run_pinned(|| {
            for length in lengths {
                self.socket.send(&next_datagram(&mut self.sent, length)).unwrap();
            }
        });
    }

    /// The same by `UDP_SEGMENT`, with 32 datagrams of 32 bytes in each call.
    fn send_merged(&mut self, calls: usize) {
        let fd = self.socket.as_raw_fd();
        // SAFETY: the option is an integer.
        let set =
            |size: i32| unsafe { libc::setsockopt(fd, libc::SOL_UDP, libc::UDP_SEGMENT, (&raw const size).cast(), 4) };
        assert_eq!(set(32), 0);
        self.rig.client.run_pinned(|| {
            for _ in 0..calls {
                self.socket.send(&[(); 32].map(|()| next_datagram(&mut self.sent, 32)).concat()).unwrap();
            }
        });
        assert_eq!(set(0), 0);
    }

    /// Waits until the reader has caught up, and returns how many datagrams it has read.
    #[track_caller]
    fn read(&mut self) -> u32 {
        let mut answer = [0; 8];
        let has_caught_up = eventually(PATIENCE, || {
            self.send([4]);
            let is_latest = |answer: &[u8]| answer[..4] == self.sent.to_be_bytes();
            std::iter::from_fn(|| self.socket.recv(&mut answer).ok().map(|_| is_latest(&answer))).any(|latest| latest)
        });
        assert!(has_caught_up, "the reader does not answer");
        u32::from_be_bytes(*answer.last_chunk().unwrap())
    }

    /// The drops that the kernel and `sidelane status` have counted.
    fn drops(&self) -> u64 {
        let status = self.rig.start(&self.rig.server, "./sidelane status --prometheus").wait().success().stdout;
        let line = status.lines().find(|line| line.starts_with("sidelane_process_drops_total")).expect("a count");
        let in_lane: u64 = line.rsplit(' ').next().unwrap().parse().unwrap();
        let kernel = self.rig.server.counters();
        in_lane + kernel.get("UdpRcvbufErrors") + kernel.get("Udp6RcvbufErrors")
    }

    /// Sends so many rounds of 20 datagrams, and waits after each. Returns how many the kernel carried.
    fn calm_rounds(&mut self, rounds: usize) -> u64 {
        let before = self.rig.server.counters().kernel_packets();
        for _ in 0..rounds {
            self.send([100; 20]);
            self.read();
        }
        self.rig.server.counters().kernel_packets() - before
    }

    /// The first promotion is made in the background, which a busy machine may delay.
    fn await_bypass(&mut self) {
        assert!(eventually(PATIENCE, || self.calm_rounds(5) == 0), "the flow stays in the kernel");
    }

    #[track_caller]
    fn assert_bypassed_when_calm(&mut self) {
        let (before, carried) = (self.sent, self.calm_rounds(20));
        assert!(carried < u64::from(self.sent - before) / 10, "the kernel still carried {carried}");
    }
}

#[test]
fn datagrams_keep_their_order_across_steering_and_latching() {
    let (mut feed, mut rng) = (Feed::new(64 << 20), Rng::with_seed(1));
    for round in 0..12 {
        // A fragmented datagram latches the flow, and so does the full ring of a reader that is stopped.
        let is_stopped = round % 3 == 2;
        let length = |_| if round % 3 == 1 && rng.u8(..100) == 0 { 3000 } else { rng.usize(5..1400) };
        let lengths: Vec<usize> = (0..3000).map(length).collect();
        let before = feed.rig.server.counters().kernel_packets();
        is_stopped.then(|| feed.reader.signal(Signal::STOP));
        feed.send(lengths[..2000].iter().copied());
        is_stopped.then(|| feed.reader.signal(Signal::CONT));
        feed.send(lengths[2000..].iter().copied());
        assert_eq!(feed.read(), feed.sent, "datagrams were lost in round {round}");
        assert!(round % 3 == 0 || feed.rig.server.counters().kernel_packets() > before, "the flow was not latched");
    }
    feed.assert_bypassed_when_calm();
}

#[test]
fn merged_datagrams_bypass_the_kernel_and_a_full_ring_loses_none() {
    // The kernel doubles this, and would hold some 5,000 of them.
    let mut feed = Feed::new(2 << 20);
    feed.await_bypass();
    for (calls, fits_ring) in [(100, true), (350, false), (100, true)] {
        let before = feed.rig.server.counters().kernel_packets();
        feed.reader.signal(Signal::STOP);
        feed.send_merged(calls);
        feed.reader.signal(Signal::CONT);
        assert_eq!(feed.read(), feed.sent, "datagrams were lost from {calls} calls");
        assert_eq!(feed.rig.server.counters().kernel_packets() - before < 32, fits_ring, "{calls} calls");
        feed.assert_bypassed_when_calm();
    }
}

#[test]
fn what_a_slow_reader_loses_is_counted_and_the_rest_is_in_order() {
    let mut feed = Feed::new(100_000);
    feed.await_bypass();
    feed.send(std::iter::repeat_n(500, 30_000));
    let lost = u64::from(feed.read().abs_diff(feed.sent));
    assert!(lost > 0, "the reader kept up");
    assert!(eventually(PATIENCE, || feed.drops() == lost), "{lost} were lost, and {} counted", feed.drops());
    feed.assert_bypassed_when_calm();
}
