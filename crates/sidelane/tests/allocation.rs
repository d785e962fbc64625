//! An exchange in a lane allocates nothing. The runtime belongs to a process, so the test runs itself in a namespace.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;
use std::{env, thread};

use sidelane::net::{TcpStream, UdpSocket};
use sidelane_testbed::{Bypass, Network, Process};

const PEER: &str = "ALLOCATION_TEST_PEER";
const ROUNDS: usize = 2000;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(block, layout) }
    }
}

fn allocations(mut exchange: impl FnMut(&mut [u8])) -> u64 {
    let mut rounds = |count| (0..count).for_each(|round| exchange(&mut [7; 1000][..1 + round % 1000]));
    let start = ALLOCATIONS.get();
    // Each direction is promoted in the background, or by the caller once it has waited long enough.
    for _ in 0..10 {
        rounds(10);
        thread::sleep(Duration::from_millis(10));
    }
    let warm = ALLOCATIONS.get();
    rounds(ROUNDS);
    assert!(start > 0, "the allocator does not count");
    ALLOCATIONS.get() - warm
}

fn client(peer: SocketAddr) {
    let mut stream = TcpStream::connect(peer).unwrap();
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.connect(peer).unwrap();
    let tcp = allocations(|bytes| stream.write_all(bytes).and_then(|()| stream.read_exact(bytes)).unwrap());
    let udp = allocations(|bytes| _ = socket.send(bytes).and_then(|_| socket.recv(bytes)).unwrap());
    assert_eq!((tcp, udp), (0, 0));
}

#[test]
fn an_exchange_allocates_nothing() {
    if let Ok(peer) = env::var(PEER) {
        return client(peer.parse().unwrap());
    }
    let network = Network::new();
    let address = network.server.address(7000);
    let bind = || (std::net::TcpListener::bind(address).unwrap(), std::net::UdpSocket::bind(address).unwrap());
    let (listener, socket) = network.server.run(bind);
    thread::spawn(move || listener.accept().and_then(|(stream, _)| io::copy(&mut &stream, &mut &stream)));
    thread::spawn(move || {
        let mut bytes = [0; 1000];
        while let Ok((len, from)) = socket.recv_from(&mut bytes) {
            socket.send_to(&bytes[..len], from).unwrap();
        }
    });
    let bypass = Bypass::start(&network.client, &network.server);
    let mut command = network.client.command(env::current_exe().unwrap());
    Process::spawn(command.env(PEER, address.to_string()), Duration::from_secs(60)).wait().success();
    assert!(bypass.frames() >= 2 * ROUNDS as u64 && bypass.share() > 0.9, "{}", bypass.share());
}
