//! Driving a stack while a peer runs on another thread.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use sidelane::direct::{Event, Sockets, Stack, Stream};
use sidelane_testbed::Host;
pub use sidelane_testbed::{PATIENCE, patient};

pub use crate::service::Service;

pub const FAMILIES: [fn(&Host) -> IpAddr; 2] = [|host| host.ipv4().into(), |host| host.ipv6().into()];

pub fn stack(host: &Host) -> Stack {
    host.run(|| Stack::open(host.interface())).unwrap()
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// Polls until `handle` gives a value.
#[track_caller]
pub fn until<T>(stack: &mut Stack, mut handle: impl FnMut(&mut Sockets, Event<'_>) -> Option<T>) -> T {
    let (deadline, mut found) = (Instant::now() + PATIENCE, None);
    while found.is_none() {
        assert!(Instant::now() < deadline, "the event never came");
        stack.wait(Duration::from_millis(10));
        let polled = stack.poll(|sockets, event| {
            found = handle(sockets, event).or(found.take());
            Ok(())
        });
        assert!(polled.is_ok() || found.is_some(), "{polled:?}");
    }
    found.unwrap()
}

/// Polls for as long as `peer` runs.
pub fn beside<T: Send>(
    stack: &mut Stack,
    peer: impl FnOnce() -> T + Send,
    mut handle: impl FnMut(&mut Sockets, Event<'_>),
) -> T {
    thread::scope(|scope| {
        let peer = scope.spawn(peer);
        while !peer.is_finished() {
            stack.wait(Duration::from_millis(2));
            let polled = stack.poll(|sockets, event| {
                handle(sockets, event);
                Ok(())
            });
            polled.unwrap();
        }
        peer.join().unwrap()
    })
}

/// An echo server for one stream at a time, with back-pressure.
#[derive(Default)]
pub struct Echo {
    unsent: Vec<u8>,
    has_finished: bool,
}

impl Echo {
    pub fn handle(&mut self, sockets: &mut Sockets, event: Event<'_>) {
        match event {
            Event::Acceptable(listener) => assert!(sockets.accept(listener).is_some()),
            Event::Connected(_) => {}
            Event::Data { stream, bytes } => self.send(sockets, stream, bytes),
            Event::Writable(stream) => self.send(sockets, stream, &[]),
            Event::Finished(stream) => {
                self.has_finished = true;
                self.send(sockets, stream, &[]);
            }
            event => panic!("{event:?}"),
        }
    }

    fn send(&mut self, sockets: &mut Sockets, stream: Stream, bytes: &[u8]) {
        self.unsent.extend(bytes);
        let taken = sockets.send(stream, &self.unsent).unwrap();
        self.unsent.drain(..taken);
        sockets.set_paused(stream, !self.unsent.is_empty()).unwrap();
        if self.unsent.is_empty() && std::mem::take(&mut self.has_finished) {
            sockets.close(stream);
        }
    }
}

/// Has small messages and then `bulk` bytes echoed, and closes first.
pub fn assert_echoes(stream: TcpStream, bulk: usize) {
    let mut stream = &patient(stream);
    for len in 1..300 {
        let mut answer = vec![0; len];
        stream.write_all(&pattern(len)).unwrap();
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(answer, pattern(len));
    }
    let (sent, mut echoed) = (&pattern(bulk), Vec::new());
    thread::scope(|scope| {
        scope.spawn(move || { stream }.write_all(sent).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap());
        stream.read_to_end(&mut echoed).unwrap();
    });
    assert!(echoed == *sent, "{} of {bulk} bytes came back, or they differ", echoed.len());
}
