//! A pipe: the memory that the two ends of a local flow share, with a ring of bytes for each way.
//!
//! A way's writer moves its *head* and its reader its *tail*, each by compare-and-swap on a word that also says whether the
//! way is closed. So whoever closes a way learns exactly which bytes were accepted and not read, even while an end is
//! stopped in the middle of a call. The other end may write anything here. That can cost only this flow its bytes,
//! and the datagrams of the same socket their order.

mod datagrams;

use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

pub use self::datagrams::{Header, Inbox, Latch, Outbox};
use crate::Error;
use crate::shared::Mapping;

/// The most bytes that one way holds. Pages are used only as it fills.
pub const PIPE_BYTES: usize = 4 << 20;
/// A writer that is this far into an empty ring goes back to its start, where the cache is warm.
const WARM_BYTES: u64 = 8 << 10;
/// The room for the words of both ways.
const WORDS: usize = 4096;
const SIZE: usize = WORDS + 2 * PIPE_BYTES;
/// An honest peer changes a word of ours once in a while, so more lost races than this close the way.
const ATTEMPTS: usize = 64;

// A head or a tail has these flags, and above them a position in the stream.
const CLOSED: u64 = 1;
const ASLEEP: u64 = 2;
const JOINED: u64 = 4;
const STARTED: u64 = 8;
const CORKED: u64 = 16;
const SHIFT: u32 = 5;

#[repr(C, align(128))]
struct Writer {
    head: AtomicU64,
    /// How many bytes the kernel was given before the first of the ring.
    start: AtomicU64,
    /// How far the reader may go while the head is corked.
    shown: AtomicU64,
}

#[repr(C, align(128))]
struct Reader {
    tail: AtomicU64,
    /// The tail that a writer who is asleep waits for.
    awaited: AtomicU64,
    /// The reader's receive buffer.
    window: AtomicU32,
    /// How many datagrams it has taken.
    datagrams: AtomicU32,
    flush: AtomicU32,
}

/// The position that is at the start of the ring. It changes only while that is empty, so both ends keep it in their caches.
#[repr(C, align(128))]
struct Origin(AtomicU64);

#[repr(C)]
struct Words(Writer, Reader, Origin);

/// The way takes and gives no more. What it has unread comes by the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Closed;

/// How far a closed way's unread bytes are on their way to the kernel.
#[derive(Clone, Copy, Debug)]
pub enum Flush {
    /// It may have been given some.
    Begun = 1,
    /// It gives the reader all of them, or else a reset.
    Assured,
}

/// What a way's writer has said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head(pub u64);

impl Head {
    /// How many bytes it has put into the ring.
    #[inline]
    pub fn position(self) -> u64 {
        self.0 >> SHIFT
    }

    /// Whether it reads the other way's ring.
    pub fn has_joined(self) -> bool {
        self.0 & JOINED != 0
    }

    /// Whether it gives the kernel no more bytes. Of datagrams: whether it takes any from the other way.
    #[inline]
    pub fn has_started(self) -> bool {
        self.0 & STARTED != 0
    }

    /// See [`Closed`].
    #[inline]
    pub fn is_closed(self) -> bool {
        self.0 & CLOSED != 0
    }
}

/// A pipe, mapped. A forked child does not inherit it.
pub struct Pipe {
    words: NonNull<[Words; 2]>,
    mapping: Mapping,
}

// SAFETY: the pointer leads to atomics in a mapping that moves with it.
unsafe impl Send for Pipe {}
// SAFETY: as above.
unsafe impl Sync for Pipe {}

impl Pipe {
    /// Makes the file of a new one. Nobody can shorten it, which would end the others with `SIGBUS`.
    pub fn create() -> rustix::io::Result<OwnedFd> {
        let file = memfd_create("sidelane-pipe", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, SIZE as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).map(|()| file)
    }

    /// Maps such a file.
    pub fn map(file: BorrowedFd<'_>) -> Result<Self, Error> {
        Mapping::sparse(file, 0, SIZE).and_then(Self::over).map_err(|errno| Error::Map("a pipe", errno))
    }

    fn over(mapping: Mapping) -> rustix::io::Result<Self> {
        mapping.place::<u8>(0, SIZE)?;
        Ok(Self { words: mapping.place(0, 1)?, mapping })
    }

    /// Makes the first pages of both rings present, so that small messages meet no fault.
    pub fn populate(&self) {
        let warm = |start| self.mapping.populate(start..start + 2 * WARM_BYTES as usize);
        [WORDS, WORDS + PIPE_BYTES].into_iter().for_each(warm);
    }

    /// The way that the first or the second end writes.
    #[inline(always)]
    pub fn way(&self, is_second: bool) -> Way<'_> {
        // SAFETY: `over` checked the bounds and the alignment, and any bits are valid atomics.
        let (Words(writer, reader, Origin(origin)), bytes) = unsafe {
            let side = usize::from(is_second);
            (&self.words.as_ref()[side], self.words.cast::<u8>().add(WORDS + side * PIPE_BYTES))
        };
        Way { writer, reader, origin, bytes }
    }
}

/// One way of a pipe. Its writer and its reader each keep their own position, and believe none that is here.
#[derive(Clone, Copy)]
pub struct Way<'a> {
    writer: &'a Writer,
    reader: &'a Reader,
    origin: &'a AtomicU64,
    bytes: NonNull<u8>,
}

/// Moves a head or a tail, and takes its wish for the bell if that `is_due`. Returns whether it did.
///
/// `old` is a guess. The other end spins on a head, so a look at that would fetch its line once more.
#[inline(always)]
fn advance(
    word: &AtomicU64,
    mut old: u64,
    to: u64,
    is_corked: bool,
    is_due: impl Fn() -> bool,
) -> Result<bool, Closed> {
    for _ in 0..ATTEMPTS {
        if old & CLOSED != 0 {
            break;
        }
        let rings = old & ASLEEP != 0 && is_due();
        let flags = (old % (1 << SHIFT)) & !(u64::from(rings) * ASLEEP) & !CORKED | (u64::from(is_corked) * CORKED);
        match word.compare_exchange(old, to << SHIFT | flags, SeqCst, SeqCst) {
            Ok(_) => return Ok(rings),
            Err(now) => old = now,
        }
    }
    Err(Closed)
}

impl Way<'_> {
    /// What its writer has said.
    #[inline(always)]
    pub fn head(self) -> Head {
        let head = self.writer.head.load(Acquire) & !ASLEEP;
        Head(if head & CORKED == 0 { head } else { self.writer.shown.load(Acquire) << SHIFT | (head % CORKED) })
    }

    /// How many bytes its reader has taken.
    #[inline(always)]
    pub fn tail(self) -> u64 {
        self.reader.tail.load(Acquire) >> SHIFT
    }

    /// How many bytes the kernel was given before the ring's, once its writer [has started](Head::has_started).
    pub fn start(self) -> u64 {
        self.writer.start.load(Relaxed)
    }

    /// Its reader's receive buffer.
    pub fn window(self) -> u32 {
        self.reader.window.load(Relaxed)
    }

    /// For its reader.
    pub fn set_window(self, bytes: u32) {
        self.reader.window.store(bytes, Relaxed);
    }

    /// For its writer. See [`Head::has_joined`].
    pub fn join(self) {
        self.writer.head.fetch_or(JOINED, SeqCst);
    }

    /// For its writer, who has given the kernel so many bytes and will give it no more.
    pub fn begin(self, start: u64) {
        self.writer.start.store(start, Relaxed);
        self.writer.head.fetch_or(STARTED, SeqCst);
    }

    /// The two pieces of the ring that hold `len` bytes from `position` on.
    #[inline(always)]
    fn pieces(self, position: u64, len: usize) -> [(*mut u8, usize); 2] {
        let offset = position.wrapping_sub(self.origin.load(Relaxed)) as usize % PIPE_BYTES;
        let (len, start) = (len.min(PIPE_BYTES), self.bytes.as_ptr());
        let first = len.min(PIPE_BYTES - offset);
        [(start.wrapping_add(offset), first), (start, len - first)]
    }

    /// Starts to load the bytes at `position`.
    #[inline(always)]
    pub fn prefetch(self, position: u64) {
        crate::shared::prefetch(self.pieces(position, 0)[0].0);
    }

    /// Whether a writer at `head` should look whether the ring is empty, and then [rewind](Way::rewind).
    #[inline(always)]
    pub fn is_cold(self, head: u64) -> bool {
        head.wrapping_sub(self.origin.load(Relaxed)) >= WARM_BYTES
    }

    /// For its writer, who has seen the tail at its own `head`.
    pub fn rewind(self, head: u64) {
        self.origin.store(head, Relaxed);
    }

    /// Puts the first `len` bytes of `parts` at `head`. There must be room. Returns whether the reader wants the bell.
    ///
    /// If it is `corked` at a position, the reader sees nothing beyond that until a later write, which may be empty.
    #[inline(always)]
    pub fn write(self, head: u64, parts: &[IoSlice<'_>], len: usize, corked: Option<u64>) -> Result<bool, Closed> {
        self.copy_in(head, parts, len);
        corked.inspect(|shown| self.writer.shown.store(*shown, Release));
        advance(&self.writer.head, head << SHIFT | JOINED | STARTED, head + len as u64, corked.is_some(), || {
            corked.is_none()
        })
    }

    #[inline(always)]
    fn copy_in(self, mut position: u64, parts: &[IoSlice<'_>], len: usize) {
        let end = position + len as u64;
        for part in parts {
            let mut source = part.as_ptr();
            for (place, len) in self.pieces(position, part.len().min((end - position) as usize)) {
                if len > 0 {
                    // SAFETY: the piece is within the ring, and the source has that much left.
                    unsafe { ptr::copy_nonoverlapping(source, place, len) };
                    (source, position) = (source.wrapping_add(len), position + len as u64);
                }
            }
        }
    }

    /// Copies what fits of the `len` bytes from `tail` on, and returns how much that was. They are the reader's only once
    /// they are [consumed](Way::consume).
    #[inline(always)]
    pub fn peek(self, tail: u64, len: usize, parts: &mut [IoSliceMut<'_>]) -> usize {
        let mut done = 0;
        for part in parts {
            let mut target = part.as_mut_ptr();
            for (place, len) in self.pieces(tail + done as u64, part.len().min(len - done)) {
                if len > 0 {
                    // SAFETY: the piece is within the ring, and the target has that much room. Any bits are valid bytes.
                    unsafe { ptr::copy_nonoverlapping(place, target, len) };
                    (target, done) = (target.wrapping_add(len), done + len);
                }
            }
        }
        done
    }

    /// Moves the tail. Returns whether the writer wants the bell.
    #[inline(always)]
    pub fn consume(self, tail: u64) -> Result<bool, Closed> {
        advance(&self.reader.tail, self.reader.tail.load(Relaxed), tail, false, || {
            tail >= self.reader.awaited.load(SeqCst)
        })
    }

    /// Asks for the bell at the next write. The head must be looked at afterwards.
    pub fn await_bytes(self) {
        self.writer.head.fetch_or(ASLEEP, SeqCst);
    }

    /// Asks for the bell once the reader has got to `tail`. That must be looked at afterwards.
    pub fn await_room(self, tail: u64) {
        self.reader.awaited.store(tail, SeqCst);
        self.reader.tail.fetch_or(ASLEEP, SeqCst);
    }

    /// Closes it, and returns the position of its first unread byte and how many there are.
    pub fn close(self) -> (u64, usize) {
        let [head, tail] = [&self.writer.head, &self.reader.tail].map(|word| word.fetch_or(CLOSED, SeqCst) >> SHIFT);
        (tail, head.saturating_sub(tail).min(PIPE_BYTES as u64) as usize)
    }

    /// Closes it, and returns the unread bytes.
    pub fn take_unread(self) -> Vec<u8> {
        let (tail, len) = self.close();
        let mut bytes = vec![0; len];
        self.peek(tail, len, &mut [IoSliceMut::new(&mut bytes)]);
        bytes
    }

    /// Notes how far those have come.
    pub fn note(self, flush: Flush) {
        self.reader.flush.fetch_max(flush as u32, SeqCst);
    }

    /// Whether they have come that far.
    pub fn is(self, flush: Flush) -> bool {
        self.reader.flush.load(Acquire) >= flush as u32
    }
}

#[cfg(test)]
mod tests;
