//! The bytes of a connection, both ways.
//!
//! They live in smoltcp, with a short cut for each direction. While smoltcp holds nothing of a stream, a few bytes
//! stay in a small buffer that starts over whenever it is empty. Requests and replies then keep to the same cache
//! lines, where smoltcp's receive ring would walk through every page that it has.

use std::io::IoSliceMut;
use std::ops::Range;

use sidelane_flow::Reason;

use super::engine::Engine;

const SHORT_LEN: usize = 4096;

pub(super) struct Streams {
    /// Received bytes that come before the engine's.
    inbox: Short,
    /// All the bytes to send, or none of them.
    outbox: Short,
    engine_unread: usize,
    engine_queued: usize,
    /// How far beyond the end of the received stream the engine may hold something.
    scattered: usize,
    engine: Box<Engine>,
}

impl Streams {
    pub fn new(receive_capacity: usize, send_capacity: usize, mss: u16) -> Result<Self, Reason> {
        let engine = Engine::new(receive_capacity, send_capacity, mss)?;
        Ok(Self { inbox: Short::new(), outbox: Short::new(), engine_unread: 0, engine_queued: 0, scattered: 0, engine })
    }

    /// Makes every byte pass through smoltcp from now on.
    #[cfg(test)]
    pub fn forgo_short_cuts(&mut self) {
        (self.inbox.limit, self.outbox.limit) = (0, 0);
    }

    #[cfg(test)]
    pub fn has_short_cuts(&self) -> bool {
        self.inbox.limit > 0
    }

    /// The bytes that are not acknowledged, sent or not.
    #[inline]
    pub fn queued(&self) -> usize {
        self.outbox.len() + self.engine_queued
    }

    /// Appends to the stream to send. The caller keeps within the capacity.
    #[inline]
    pub fn enqueue(&mut self, bytes: &[u8]) {
        if self.engine_queued > 0 || !self.outbox.append(bytes) {
            self.enqueue_long(bytes);
        }
    }

    fn enqueue_long(&mut self, bytes: &[u8]) {
        self.engine_queued += self.outbox.len() + bytes.len();
        self.engine.enqueue(self.outbox.bytes());
        self.engine.enqueue(bytes);
        self.outbox.consume(self.outbox.len());
    }

    /// Drops `len` queued bytes.
    #[inline(always)]
    pub fn acknowledge(&mut self, len: usize) {
        if self.engine_queued == 0 {
            self.outbox.consume(len);
        } else {
            self.engine_queued -= len;
            self.engine.acknowledge(len);
        }
    }

    /// From one to `len` of the bytes that are queued at `offset`.
    #[inline]
    pub fn segment_at(&mut self, offset: usize, len: usize) -> &[u8] {
        let bytes =
            if self.engine_queued == 0 { &self.outbox.bytes()[offset..] } else { self.engine.segment_at(offset) };
        &bytes[..len.min(bytes.len())]
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.inbox.len() + self.engine_unread
    }

    /// Whether data has arrived beyond a gap that is still open.
    #[inline]
    pub fn has_gap(&self) -> bool {
        self.scattered > 0
    }

    /// As [`Engine::receive`].
    #[inline(always)]
    pub fn receive(&mut self, offset: usize, payload: &[u8]) -> (usize, Option<Range<u32>>) {
        if offset == 0 && self.engine_unread == 0 && !self.has_gap() && self.inbox.append(payload) {
            return (payload.len(), None);
        }
        let (grown, held) = self.engine.receive(offset, payload);
        self.engine_unread += grown;
        self.scattered = self.scattered.max(offset + payload.len()).saturating_sub(grown);
        (grown, held)
    }

    /// As [`Engine::consume`].
    #[inline(always)]
    pub fn consume(&mut self, take: impl FnOnce(&[u8]) -> usize) -> usize {
        if self.inbox.len() > 0 || self.engine_unread == 0 {
            let len = take(self.inbox.bytes()).min(self.inbox.len());
            self.inbox.consume(len);
            len
        } else {
            let len = self.engine.consume(take);
            self.engine_unread -= len;
            len
        }
    }

    #[inline]
    pub fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> usize {
        let before = self.unread();
        if let ([buffer], 0) = (&mut *parts, self.engine_unread) {
            return self.consume(|bytes| copy(bytes, buffer));
        }
        for part in parts {
            let mut filled = 0;
            while filled < part.len() && self.unread() > 0 {
                filled += self.consume(|bytes| copy(bytes, &mut part[filled..]));
            }
        }
        before - self.unread()
    }

    pub fn peek(&mut self, parts: &mut [IoSliceMut<'_>]) -> usize {
        let room = parts.iter().map(|part| part.len()).sum::<usize>();
        match parts {
            _ if self.engine_unread == 0 || room <= self.inbox.len() => scatter(self.inbox.bytes(), parts),
            [buffer] => self.peek_into(buffer),
            // smoltcp peeks only from the head of its ring and into one buffer.
            _ => {
                let mut joined = vec![0; room.min(self.unread())];
                self.peek_into(&mut joined);
                scatter(&joined, parts)
            }
        }
    }

    fn peek_into(&mut self, buffer: &mut [u8]) -> usize {
        let len = copy(self.inbox.bytes(), buffer);
        len + self.engine.peek(&mut buffer[len..])
    }
}

#[inline]
fn copy(from: &[u8], to: &mut [u8]) -> usize {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
    len
}

fn scatter(bytes: &[u8], parts: &mut [IoSliceMut<'_>]) -> usize {
    parts.iter_mut().fold(0, |done, part| done + copy(&bytes[done..], part))
}

/// A small queue of bytes that never wraps.
struct Short {
    storage: Box<[u8; SHORT_LEN]>,
    start: usize,
    end: usize,
    limit: usize,
}

impl Short {
    fn new() -> Self {
        Self { storage: Box::new([0; SHORT_LEN]), start: 0, end: 0, limit: SHORT_LEN }
    }

    #[inline]
    fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        &self.storage[self.start..self.end]
    }

    /// Takes all of `bytes` or nothing.
    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) -> bool {
        if self.end + bytes.len() > self.limit {
            if self.len() + bytes.len() > self.limit {
                return false;
            }
            self.storage.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.len());
        }
        self.storage[self.end..self.end + bytes.len()].copy_from_slice(bytes);
        self.end += bytes.len();
        true
    }

    #[inline(always)]
    fn consume(&mut self, len: usize) {
        self.start += len;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }
}
