//! Hands out a lane's records and blocks. A connection that no agent could thaw gets the same from the heap.

use std::alloc::{self, Layout};
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::layout::{LARGEST_PAGE, LOST, ORDER_BITS, Place, Record, SMALLEST_BLOCK, TABLE_LEN, Table, Ticket};

/// The least that is mapped at a time.
const LEAST_MAPPING: u64 = 4 << 20;

/// A lane's file, to be mapped. It is mapped bit by bit, since the program may limit its address space or lock it all.
///
/// # Safety
/// What [`Pages::map`] gives must be aligned to 64 bytes, and stay readable and writable until the value is dropped.
/// Nothing else may write to it.
pub unsafe trait Pages: Send + Sync {
    /// Maps whole pages that have not been mapped before, if the file has them.
    fn map(&self, offset: u64, len: usize) -> Option<NonNull<u8>>;

    /// Lets the kernel have the memory behind whole pages.
    ///
    /// # Safety
    /// They are from [`Pages::map`], and not in use.
    unsafe fn discard(&self, pages: NonNull<[u8]>);

    /// Whether this is a forked child, which has none of the mappings.
    fn is_inherited(&self) -> bool;
}

/// The memory of a lane's promoted connections.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    pages: Box<dyn Pages>,
    table: NonNull<Table>,
    /// A connection may be dropped outside its lane.
    free: Mutex<Free>,
}

// SAFETY: the table is made of atomics, and the other pointers are to memory that nobody uses, under a lock.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

struct Free {
    /// By order.
    blocks: [Vec<(NonNull<u8>, Place)>; 1 << ORDER_BITS],
    /// What has never been given out of the last mapping, and its address.
    fresh: (Range<u64>, NonNull<u8>),
}

impl Store {
    /// `None` if the records cannot be mapped.
    pub fn new(pages: impl Pages + 'static) -> Option<Self> {
        let (table, end) = (pages.map(0, TABLE_LEN)?.cast(), TABLE_LEN as u64);
        let free = Mutex::new(Free { blocks: Default::default(), fresh: (end..end, NonNull::dangling()) });
        Some(Self(Arc::new(Shared { pages: Box::new(pages), table, free })))
    }

    /// The memory for the connection that got `ticket`, unless there is no such record.
    pub fn checkpoint(&self, ticket: Ticket) -> Option<Checkpoint> {
        let record = self.0.table().records.get(ticket.record as usize)?.into();
        Some(Checkpoint { record, serial: ticket.serial, home: Home::File(self.0.clone()) })
    }

    /// Keeps the agent from thawing these connections when the program hangs up on it. For a program that lives on,
    /// and has a standby thaw them.
    pub fn disown(&self) {
        if !self.0.pages.is_inherited() {
            self.0.table().is_disowned.store(1, SeqCst);
        }
    }
}

impl Shared {
    fn table(&self) -> &Table {
        // SAFETY: `pages` keeps it mapped, and any bits are valid.
        unsafe { self.table.as_ref() }
    }

    fn free(&self) -> MutexGuard<'_, Free> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Blocks are neither split nor joined: one that lies free costs only addresses, unless it is less than a page.
    fn take(&self, len: usize) -> Option<(NonNull<u8>, Place)> {
        let (mut free, order) = (self.free(), len.ilog2() as usize);
        let Free { blocks, fresh: (fresh, address) } = &mut *free;
        let blocks = blocks.get_mut(order)?;
        if blocks.is_empty() {
            let whole = len.max(LARGEST_PAGE);
            if fresh.end - fresh.start < whole as u64 {
                // The mappings grow with their sum, so that there are few.
                let more = LEAST_MAPPING.max(whole as u64).max((fresh.end / 4).next_multiple_of(LEAST_MAPPING));
                *address = self.pages.map(fresh.end, usize::try_from(more).ok()?)?;
                *fresh = fresh.end..fresh.end + more;
            }
            // SAFETY: the mapping has `whole` bytes from `address` on.
            let at = |offset| unsafe { address.add(offset) };
            blocks.extend((0..whole).step_by(len).rev().map(|by| (at(by), Place::new(fresh.start + by as u64, len))));
            (*address, fresh.start) = (at(whole), fresh.start + whole as u64);
        }
        blocks.pop()
    }
}

#[derive(Clone)]
enum Home {
    File(Arc<Shared>),
    Heap { _record: Arc<Record> },
}

/// One connection's record, to which it dereferences, and the source of its blocks.
///
/// Dropping any clone [loses](Checkpoint::lose) it. So one must be dropped before the blocks that the record names.
#[derive(Clone)]
pub struct Checkpoint {
    record: NonNull<Record>,
    serial: u64,
    home: Home,
}

// SAFETY: the record is made of atomics, and its home moves with the pointer.
unsafe impl Send for Checkpoint {}
// SAFETY: as above.
unsafe impl Sync for Checkpoint {}

impl Checkpoint {
    /// One that nobody else can read.
    pub fn private() -> Self {
        let record = Arc::<Record>::default();
        Self { record: NonNull::from(&*record), serial: 0, home: Home::Heap { _record: record } }
    }

    /// What the record's serial must be for the agent to heed it.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// Has the agent reset the connection, if it is left with it.
    pub fn lose(&self) {
        if matches!(&self.home, Home::File(shared) if !shared.pages.is_inherited()) {
            // After a thaw the record may be another connection's already.
            let _ = self.deref().serial.compare_exchange(self.serial, self.serial | LOST, SeqCst, Relaxed);
        }
    }

    /// A block of at least `len` bytes, whose pages cost nothing until they are written.
    pub fn block(&self, len: usize) -> Option<Block> {
        let len = len.max(SMALLEST_BLOCK).checked_next_power_of_two()?;
        let ((start, place), home) = match &self.home {
            Home::File(shared) => (shared.take(len)?, Some(shared.clone())),
            Home::Heap { .. } => ((untouched(len)?, Place::new(0, len)), None),
        };
        Some(Block { bytes: NonNull::slice_from_raw_parts(start, len), place, home })
    }
}

impl Deref for Checkpoint {
    type Target = Record;

    #[inline(always)]
    fn deref(&self) -> &Record {
        // SAFETY: its home keeps it.
        unsafe { self.record.as_ref() }
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        self.lose();
    }
}

/// Memory for a ring of bytes.
pub struct Block {
    bytes: NonNull<[u8]>,
    place: Place,
    home: Option<Arc<Shared>>,
}

// SAFETY: it owns its bytes, and only hands out a raw pointer to them.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// Its bytes, which are initialised, and its owner's alone until it is dropped.
    #[inline(always)]
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// The place of a queue in it, whose byte with the number `origin` would lie at its start.
    #[inline(always)]
    pub fn place(&self, origin: u32) -> Place {
        Place { origin, ..self.place }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match &self.home {
            // SAFETY: `untouched` allocated it with this layout.
            None => unsafe { alloc::dealloc(self.bytes.as_ptr().cast(), Layout::for_value(self.bytes.as_ref())) },
            Some(shared) if shared.pages.is_inherited() => {}
            Some(shared) => {
                if self.bytes.len() >= LARGEST_PAGE {
                    // SAFETY: such a block is whole pages, and its owner is done with it.
                    unsafe { shared.pages.discard(self.bytes) };
                }
                shared.free().blocks[self.place.order()].push((self.bytes.cast(), self.place));
            }
        }
    }
}

/// It is not zeroed, because glibc's `calloc` touches the pages of a block that it takes from its heap.
fn untouched(len: usize) -> Option<NonNull<u8>> {
    let layout = Layout::array::<u8>(len).ok()?;
    // SAFETY: no block is empty.
    let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
    // A slice must not hold uninitialised bytes. Assembly may write whatever it can reach, so from here on the compiler
    // takes them as written. They are never shown: a queue grows only over what it has been given.
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {} */", in(reg) start.as_ptr(), options(nostack, preserves_flags)) };
    Some(start)
}
