//! The agent's heap, under churn. The allocator counts for the whole process, so this test has it to itself.

#[expect(dead_code, reason = "the protocol's tests use the rest")]
#[path = "protocol/rig.rs"]
mod rig;

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_control::Request;
use sidelane_testbed::eventually;

use crate::rig::*;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

/// A client that switches flows of both protocols, and leaves without handing the last ones back.
fn live_and_die(rig: &Rig, interface: u32) {
    let mut client = rig.client();
    assert!(eventually(PATIENCE, || client.open_lane(interface).is_ok()), "no lane came free");
    for round in 0..5 {
        let ((stream, _peer), (socket, peer)) = (rig.tcp(V4), rig.udp(V6));
        let frozen = client.freeze(&stream).unwrap();
        let steered = client.steer(&socket, peer.local_addr().unwrap(), true, None).unwrap();
        client.ask(&Request::Watch { ticket: round, was_passed: false }, &[stream.as_fd()]).unwrap();
        if round < 4 {
            client.thaw(frozen);
            client.order(&Request::Unsteer(vec![steered.flow]));
        }
    }
}

#[test]
fn clients_and_flows_that_have_gone_leave_nothing_on_the_heap() {
    /// 41 bytes for each client, or 4 for each flow.
    const SLACK: usize = 8192;
    let rig = Rig::new();
    let interface = rig.client().freeze(rig.tcp(V4).0).unwrap().path.interface;
    let churn = |clients| (0..clients).for_each(|_| live_and_die(&rig, interface));
    // The threads start, the tables reach their sizes, and the last lanes close.
    churn(40);
    std::thread::sleep(std::time::Duration::from_millis(1200));
    let before = LIVE_BYTES.load(Relaxed);
    churn(200);
    let is_steady = eventually(PATIENCE, || LIVE_BYTES.load(Relaxed) <= before + SLACK);
    println!("{before} bytes became {}", LIVE_BYTES.load(Relaxed));
    assert!(is_steady);
}
