//! A frozen connection that is carried on in a lane, so that its sequence numbers move behind the kernel's back.

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::thread;
use std::time::Instant;

use sidelane_flow::Time;
use sidelane_ring::Transmitter;
use sidelane_stack::{Body, Checksums, Connection, Packet, Wire, parse};

use crate::rig::{Client, Frozen, PATIENCE};

struct Out<'a>(&'a mut Transmitter<OwnedFd>);

impl Wire for Out<'_> {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        self.0.push(len, fill)
    }
}

impl Drop for Out<'_> {
    fn drop(&mut self) {
        self.0.kick();
        self.0.reap();
    }
}

fn now() -> Time {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    Time(0) + START.elapsed()
}

pub struct InLane<'a> {
    pub connection: Connection,
    pub client: &'a mut Client,
    frozen: Frozen,
}

impl<'a> InLane<'a> {
    pub fn adopt(client: &'a mut Client, frozen: Frozen) -> Self {
        let checkpoint = client.store.as_ref().unwrap().0.checkpoint(frozen.ticket).unwrap();
        let connection =
            Connection::adopt_in(checkpoint, frozen.flow, &frozen.path, &frozen.snapshot, &frozen.options, now());
        Self { connection: connection.unwrap(), client, frozen }
    }

    pub fn drive(&mut self) {
        let rings = &mut self.client.lanes[0].1;
        let mut out = Out(&mut rings.tx);
        while let Some(frame) = rings.rx.receive() {
            if let Ok(Packet { flow, body: Body::Tcp(segment), .. }) = parse(frame.bytes, Checksums::MaybeUnfinished)
                && flow == self.frozen.flow
            {
                self.connection.input(&segment, now(), &mut out);
            }
        }
        rings.rx.recycle();
        self.connection.poll(now(), &mut out);
    }

    #[track_caller]
    pub fn drive_until(&mut self, mut condition: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + PATIENCE;
        self.drive();
        while !condition(self) {
            assert!(Instant::now() < deadline, "the connection is stuck: {:?}", self.connection.info());
            thread::yield_now();
            self.drive();
        }
    }

    /// Returns how many bytes it took.
    pub fn send(&mut self, bytes: &[u8]) -> usize {
        self.connection.send(&[IoSlice::new(bytes)], false, now(), &mut Out(&mut self.client.lanes[0].1.tx))
    }

    /// Returns how many bytes it gave.
    pub fn receive(&mut self, buffer: &mut [u8]) -> usize {
        self.connection.recv(&mut [IoSliceMut::new(buffer)], false)
    }

    /// Takes a message from the peer and has one acknowledged, `rounds` times.
    #[track_caller]
    pub fn converse(&mut self, mut peer: &std::net::TcpStream, rounds: usize) {
        let message = [7; 1000];
        for _ in 0..rounds {
            std::io::Write::write_all(&mut peer, &message).unwrap();
            self.drive_until(|lane| lane.connection.unread() == message.len());
            assert_eq!((self.receive(&mut [0; 1000]), self.send(&message)), (1000, 1000));
            assert_eq!(crate::rig::read(peer, message.len()), message);
        }
    }

    /// Hangs up as a death does, which runs no destructor.
    pub fn die(self) {
        std::mem::forget(self.connection);
        rustix::net::shutdown(&self.client.requests, rustix::net::Shutdown::Both).unwrap();
    }

    pub fn export(mut self) -> Frozen {
        self.drive();
        let snapshot = self.connection.export(now(), &mut Out(&mut self.client.lanes[0].1.tx));
        Frozen { snapshot, ..self.frozen }
    }
}
