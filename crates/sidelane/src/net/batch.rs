//! Several datagrams in one call.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::time::SystemTime;

use sidelane_flow::Protocol;
use sidelane_runtime::{receive_many, send_many};

use super::handle::Handle;

/// Room for one datagram of [`UdpSocket::recv_batch`](super::UdpSocket::recv_batch), and what was last received in it.
#[derive(Clone, Debug)]
pub struct Datagram {
    room: Box<[u8]>,
    len: usize,
    sender: SocketAddr,
    is_truncated: bool,
    timestamp: Option<SystemTime>,
}

impl Datagram {
    /// Room for a payload of `capacity` bytes.
    pub fn with_capacity(capacity: usize) -> Self {
        let nobody = ([0; 4], 0).into();
        Self { room: vec![0; capacity].into(), len: 0, sender: nobody, is_truncated: false, timestamp: None }
    }

    /// As much of the payload as there was room for.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.room[..self.len]
    }

    /// Where it came from.
    #[inline]
    pub fn sender(&self) -> SocketAddr {
        self.sender
    }

    /// Whether the payload was longer than the room.
    #[inline]
    pub fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    /// When it arrived, if the socket has timestamps on.
    #[inline]
    pub fn timestamp(&self) -> Option<SystemTime> {
        self.timestamp
    }
}

pub(super) fn receive(handle: &Handle, datagrams: &mut [Datagram]) -> io::Result<usize> {
    let mut failure = Ok(0);
    let count = receive_many(datagrams.len(), libc::MSG_WAITFORONE, &mut None, |index, flags| {
        let datagram = &mut datagrams[index];
        let received = handle.receive_with(&mut [IoSliceMut::new(&mut datagram.room)], flags);
        let Ok(received) = received.map_err(|error| failure = Err(error)) else { return false };
        (datagram.len, datagram.is_truncated) = (received.len, received.truncated);
        datagram.sender = received.from.unwrap_or(datagram.sender);
        datagram.timestamp = received.time.map(Into::into);
        true
    });
    count.map_or(failure, Ok)
}

pub(super) fn send(handle: &Handle, datagrams: &[(&[u8], Option<SocketAddr>)]) -> io::Result<usize> {
    let mut failure = Ok(0);
    let count = send_many(Protocol::Udp, datagrams.len(), 0, |index, flags| {
        let (payload, to) = datagrams[index];
        handle.send_with(&[IoSlice::new(payload)], to, flags).map(|_| true).map_err(|error| failure = Err(error)).ok()
    });
    count.map_or(failure, Ok)
}
