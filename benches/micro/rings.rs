//! The rings of two lanes on a veth pair, driven by one thread.

use std::fs;
use std::io::IoSlice;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use criterion::Criterion;
use sidelane_flow::{Flow, Mode, Options, Path, Protocol};
use sidelane_ring::Rings;
use sidelane_stack::Datagrams;
use sidelane_testbed::{Host, Network};
use sidelane_xdp::Interface;

use crate::stack::Slot;

/// Enough frames for the clock's own cost to vanish.
const BATCH: u32 = 32;

pub fn bench(criterion: &mut Criterion) {
    [Mode::Tc, Mode::Copy].into_iter().for_each(|mode| bench_in(criterion, mode));
}

fn bench_in(criterion: &mut Criterion, mode: Mode) {
    let Network { client, server } = &Network::new();
    let flow = Flow::new(Protocol::Udp, client.address(1), server.address(2));
    let (_attached, mut from) = lane(client, &flow, mode);
    let (_attached, mut to) = lane(server, &flow.reversed(), mode);
    let path = Path { interface: index(client), source: mac(client), next_hop: mac(server), mtu: 1500 };
    let mut slot = Slot::new();
    assert!(Datagrams::new(flow, &path, &Options::default()).send(&[IoSlice::new(&[7; 32])], &mut slot));
    let frame = slot.frame();

    criterion.bench_function(&format!("rings/{mode}/poll while empty"), |bencher| {
        bencher.iter(|| assert!(to.rx.receive().is_none()))
    });
    criterion.bench_function(&format!("rings/{mode}/one frame across"), |bencher| {
        bencher.iter(|| {
            push(&mut from, frame, 1);
            kick(&mut from);
            receive(&mut to, 1);
        });
    });
    for (step, name) in ["push", "kick", "receive and recycle"].into_iter().enumerate() {
        criterion.bench_function(&format!("rings/{mode}/{name}, per frame of {BATCH}"), |bencher| {
            bencher.iter_custom(|batches| {
                let batch = |_| {
                    let steps = [
                        timed(|| push(&mut from, frame, BATCH)),
                        timed(|| kick(&mut from)),
                        timed(|| receive(&mut to, BATCH)),
                    ];
                    steps[step]
                };
                (0..batches).map(batch).sum::<Duration>() / BATCH
            });
        });
    }
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

fn push(rings: &mut Rings<OwnedFd>, frame: &[u8], count: u32) {
    for _ in 0..count {
        assert!(rings.tx.push(frame.len(), |room| room.copy_from_slice(frame)));
    }
}

fn kick(rings: &mut Rings<OwnedFd>) {
    rings.tx.kick();
    rings.tx.reap();
}

fn receive(rings: &mut Rings<OwnedFd>, count: u32) {
    for _ in 0..count {
        // The kick has mostly delivered it, but under load the kernel leaves that to a thread.
        let mut since = None;
        while rings.rx.receive().is_none() {
            assert!(since.get_or_insert_with(Instant::now).elapsed() < Duration::from_secs(5), "a frame was lost");
        }
    }
    rings.rx.recycle();
}

/// Attaches to the host's interface, and steers `flow` to a new lane.
fn lane(host: &Host, flow: &Flow, mode: Mode) -> (Interface, Rings<OwnedFd>) {
    let index = index(host);
    host.run(|| {
        let mut interface = Interface::attach(index, mode.into()).expect("attaching");
        let (grant, fds) = interface.open_lane().expect("opening a lane");
        let latch = interface.new_latch(false).expect("a free latch");
        interface.steer(flow, grant.lane, latch).expect("steering");
        (interface, sidelane_ring::open(&grant, fds).expect("mapping a lane"))
    })
}

fn attribute(host: &Host, name: &str) -> String {
    host.run(|| fs::read_to_string(format!("/sys/class/net/{}/{name}", host.interface()))).expect(name).trim().into()
}

fn index(host: &Host) -> u32 {
    attribute(host, "ifindex").parse().expect("a number")
}

fn mac(host: &Host) -> [u8; 6] {
    let [_, _, mac @ ..] =
        u64::from_str_radix(&attribute(host, "address").replace(':', ""), 16).expect("hex").to_be_bytes();
    mac
}
