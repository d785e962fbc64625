//! Sending on a stream.

use std::io::{self, IoSlice};
use std::ops::Deref;

use sidelane_flow::Ending;
use sidelane_stack::Sum;

use super::sockets::{Holder, State};
use super::{Sockets, Stream};

/// A message whose checksum is worked out ahead, and kept up as fields are patched in.
///
/// ```no_run
/// # fn trade(sockets: &mut sidelane::direct::Sockets, stream: sidelane::direct::Stream) -> std::io::Result<()> {
/// let mut order = sidelane::direct::Prepared::new(*b"BUY 000 ACME");
/// sockets.warm(stream, order.len()); // Now and then, while waiting for the moment.
/// order.patch(4, b"250");
/// sockets.send_prepared(stream, &order)
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Prepared {
    bytes: Vec<u8>,
    sum: Sum,
}

impl Prepared {
    /// Prepares a message.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self { sum: Sum::of(&bytes), bytes }
    }

    /// Overwrites the bytes at `offset`, at a cost that follows their length alone.
    ///
    /// # Panics
    /// If they reach beyond the message.
    #[inline]
    pub fn patch(&mut self, offset: usize, bytes: &[u8]) {
        let field = &mut self.bytes[offset..][..bytes.len()];
        self.sum = self.sum.replacing(offset, field, bytes);
        field.copy_from_slice(bytes);
    }
}

impl Deref for Prepared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Sockets {
    /// Sends as much of `bytes` as the stream's buffer takes, and returns how much. If that is not all,
    /// [`Event::Writable`](super::Event::Writable) follows. What the windows allow has left when it returns.
    ///
    /// # Errors
    /// `NotConnected` before the stream is open and after it has ended, and `BrokenPipe` after a shutdown or a reset.
    #[inline]
    pub fn send(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<usize> {
        let mut copy = |payload: &mut [u8]| Sum::copying(bytes, payload);
        if self.send_at_once(stream, bytes.len(), &mut copy) { Ok(bytes.len()) } else { self.queue(stream, bytes) }
    }

    /// Sends `len` bytes, all of which `fill` must write. If they can leave now as one segment, it writes them in the
    /// frame itself.
    ///
    /// # Errors
    /// As [`send`](Self::send). `WouldBlock`, without a call of `fill`, if the buffer has no room for all of them,
    /// and `InvalidInput` if it never will.
    #[inline]
    pub fn send_with(&mut self, stream: Stream, len: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        let mut fill = Some(fill);
        self.send_whole(stream, len, &mut |payload| {
            if let Some(fill) = fill.take() {
                fill(payload);
            }
            Sum::of(payload)
        })
    }

    /// Sends all of a prepared message, or fails as [`send_with`](Self::send_with) does.
    #[inline]
    pub fn send_prepared(&mut self, stream: Stream, message: &Prepared) -> io::Result<()> {
        self.send_whole(stream, message.len(), &mut |payload| {
            payload.copy_from_slice(message);
            message.sum
        })
    }

    /// Goes through a send of `len` bytes and sends nothing, so that the code, the connection and the next frame are
    /// in the caches for a real one. Returns whether such a send would leave at once, as one segment.
    pub fn warm(&mut self, stream: Stream, len: usize) -> bool {
        self.wire.is_rehearsal = true;
        let is_clear = self.send_at_once(stream, len, &mut |payload| {
            payload.fill(0);
            Sum::of(payload)
        });
        self.wire.is_rehearsal = false;
        is_clear
    }

    /// One copy of this code serves every kind of send, so that a rehearsal warms them all.
    #[inline(never)]
    fn send_at_once(&mut self, stream: Stream, len: usize, fill: &mut dyn FnMut(&mut [u8]) -> Sum) -> bool {
        let in_earnest = !self.wire.is_rehearsal;
        if let Some(tcp) = self.streams.get_mut(stream.0)
            && let (State::Open(connection), None) = (&mut tcp.state, &tcp.closing)
            && connection.send_in_place(len, fill, in_earnest, &mut self.wire)
        {
            self.wire.kick();
            tcp.touch(stream.0, &mut self.dirty);
            self.is_unsettled = true;
            return true;
        }
        false
    }

    #[inline]
    fn send_whole(&mut self, stream: Stream, len: usize, fill: &mut dyn FnMut(&mut [u8]) -> Sum) -> io::Result<()> {
        if self.send_at_once(stream, len, fill) { Ok(()) } else { self.queue_whole(stream, len, fill) }
    }

    fn queue_whole(&mut self, stream: Stream, len: usize, fill: &mut dyn FnMut(&mut [u8]) -> Sum) -> io::Result<()> {
        self.queue(stream, &[])?;
        let tcp = &mut self.streams[stream.0];
        if let State::Open(connection) = &tcp.state
            && connection.room() < len
        {
            if connection.room() + connection.queued() < len {
                return Err(io::Error::new(io::ErrorKind::InvalidInput, "the message exceeds the buffer; use `send`"));
            }
            tcp.wants_room = true;
            return Err(io::ErrorKind::WouldBlock.into());
        }
        let mut bytes = vec![0; len];
        fill(&mut bytes);
        self.queue(stream, &bytes).map(drop)
    }

    fn queue(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<usize> {
        let tcp = self.streams.get_mut(stream.0).filter(|tcp| tcp.holder == Holder::Application);
        let tcp = tcp.ok_or(io::ErrorKind::NotConnected)?;
        let State::Open(connection) = &mut tcp.state else { return Err(io::ErrorKind::NotConnected.into()) };
        if tcp.closing.is_some() || matches!(connection.ending(), Ending::Reset { .. }) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let taken = connection.send(&[IoSlice::new(bytes)], false, self.now, &mut self.wire);
        self.wire.kick();
        tcp.wants_room |= taken < bytes.len();
        self.touch(stream.0);
        Ok(taken)
    }
}
