//! What connections allocate and keep resident. This is the only test in its process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{IoSlice, IoSliceMut};

use sidelane_flow::{Flow, Options, Path, Protocol, Snapshot, Time, WindowScales};
use sidelane_stack::{Body, Checksums, Connection, MAX_FRAME, Wire, parse};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
thread_local!(static HELD: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD.set(HELD.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HELD.set(HELD.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.set(HELD.get().wrapping_sub(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Frames in memory that was allocated beforehand.
struct Frames(Vec<([u8; MAX_FRAME], usize)>);

impl Wire for Frames {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let mut frame = [0; MAX_FRAME];
        fill(&mut frame[..len]);
        self.0.push((frame, len));
        true
    }
}

/// Sends `message` one way, losing the first frame if `lossy`, and then runs both ends until it is read.
fn carry(ends: &mut [Connection; 2], wires: &mut [Frames; 2], now: &mut Time, message: &[u8], lossy: bool) {
    assert_eq!(ends[0].send(&[IoSlice::new(message)], false, *now, &mut wires[0]), message.len());
    if lossy {
        wires[0].0.remove(0);
    }
    while ends[0].queued() > 0 {
        now.0 += 500_000;
        for end in ends.iter_mut() {
            let [outbound, inbound] = wires;
            serve(end, inbound, outbound, *now);
            wires.swap(0, 1);
        }
    }
    let read: usize = (0..message.len().div_ceil(20_000))
        .map(|_| ends[1].recv(&mut [IoSliceMut::new(&mut [0; 20_000])], false))
        .sum();
    assert_eq!(read, message.len());
}

fn serve(end: &mut Connection, inbound: &mut Frames, outbound: &mut Frames, now: Time) {
    for (frame, len) in inbound.0.drain(..) {
        let Body::Tcp(segment) = parse(&frame[..len], Checksums::Finished).unwrap().body else { panic!("not TCP") };
        end.input(&segment, now, outbound);
    }
    end.poll(now, outbound);
}

fn resident_kb() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_connection_stays_small_and_allocates_only_for_a_large_backlog() {
    const PAIRS: usize = 250;
    let flow = Flow::new(Protocol::Tcp, "198.18.0.1:1".parse().unwrap(), "198.18.0.2:2".parse().unwrap());
    let path = Path { interface: 2, source: [2; 6], next_hop: [4; 6], mtu: 1500 };
    let scales = WindowScales { send: 7, receive: 7 };
    let snapshot = Snapshot { snd_wnd: 65_535, rcv_wnd: 65_535, mss: 1460, scales, sack: true, ..Snapshot::default() };
    let adopt = |flow| Connection::adopt(flow, &path, &snapshot, &Options::default(), Time(0)).unwrap();
    let (mut wires, mut now) = ([(); 2].map(|()| Frames(Vec::with_capacity(64))), Time(0));

    // Once it has unmapped a large block, glibc serves smaller ones from its heap, where zeroing touches every page.
    drop(std::hint::black_box(vec![0u8; 8 << 20]));
    let resident = resident_kb();
    let mut pairs: Vec<_> = (0..PAIRS).map(|_| [adopt(flow), adopt(flow.reversed())]).collect();
    let allocations = ALLOCATIONS.get();
    for ends in &mut pairs {
        for _ in 0..50 {
            carry(ends, &mut wires, &mut now, &[7; 1000], false);
            ends.swap(0, 1);
        }
    }
    assert_eq!(ALLOCATIONS.get(), allocations);
    let each = (resident_kb() - resident) / (2 * PAIRS);
    assert!(each <= 24, "a connection keeps {each} KB resident");

    // A request that stays unread may have drawn a probe.
    let (allocations, probes) = (ALLOCATIONS.get(), pairs[0][0].info().retransmits);
    carry(&mut pairs[0], &mut wires, &mut now, &[7; 20_000], true);
    assert_eq!((ALLOCATIONS.get(), pairs[0][0].info().retransmits), (allocations, probes + 1));

    // A backlog of megabytes takes as much, and gives it back though small messages go on.
    let (ends, message) = (&mut pairs[1], vec![7; 3 << 20]);
    let roomy =
        Options { send_buffer: 4 << 20, receive_buffer: 4 << 20, is_receive_buffer_locked: true, ..Options::default() };
    ends.iter_mut().for_each(|end| end.set_options(&roomy));
    wires.iter_mut().for_each(|wire| wire.0.reserve(4096));
    let held = HELD.get();
    carry(ends, &mut wires, &mut now, &message, false);
    assert!((6 << 20..9 << 20).contains(&HELD.get().wrapping_sub(held)));
    for _ in 0..25 {
        now.0 += 1_000_000_000;
        carry(ends, &mut wires, &mut now, &[7; 1000], false);
    }
    assert_eq!(HELD.get(), held);
}
