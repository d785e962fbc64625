//! A copy over a plain connection, to the server and back, of which every byte is checked.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{panic, thread};

use sidelane_testbed::{Network, PATIENCE, patient};
use sidelane_tests::{connect, duplex};

/// Enough for a driver to size its buffers for bulk.
const BULK: usize = 3 << 20;
const WINDOW: usize = 64 << 10;
/// Between the pieces of a copy that is to leave the CPUs to something else.
const PAUSE: Duration = Duration::from_millis(10);

pub struct Bystander(TcpStream);

impl Bystander {
    pub fn connect(Network { client, server }: &Network) -> Self {
        let listener = server.run(|| TcpListener::bind(server.address(0))).unwrap();
        let near = connect(client, listener.local_addr().unwrap());
        let mut far = patient(listener.accept().unwrap().0);
        far.set_read_timeout(None).unwrap();
        thread::spawn(move || {
            let mut buffer = vec![0; WINDOW];
            while let Ok(length @ 1..) = far.read(&mut buffer) {
                far.write_all(&buffer[..length]).unwrap();
            }
        });
        Self(near)
    }

    /// Copies some megabytes as fast as they will go.
    #[track_caller]
    pub fn copy(&self) {
        let deadline = Instant::now() + PATIENCE;
        let copied = duplex(&self.0, WINDOW, |copied| copied < BULK && Instant::now() < deadline).expect("copying");
        assert!(copied >= BULK, "the copy crawls: {copied} bytes in {PATIENCE:?}");
    }

    /// Keeps copying from before `work` until after it.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let is_over = AtomicBool::new(false);
        let more = |copied| {
            thread::sleep(PAUSE);
            copied == 0 || !is_over.load(Ordering::Relaxed)
        };
        thread::scope(|scope| {
            scope.spawn(|| duplex(&self.0, WINDOW, more).expect("copying"));
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(work));
            is_over.store(true, Ordering::Relaxed);
            outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }
}
