//! `mlockall` under a limit on locked memory, which the program has chosen for its own mappings and not for ours.
//!
//! All but [`has_locked_ours`] is for use inside.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MlockAllFlags, MlockFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use sidelane_flow::Reason;
use sidelane_runtime::process;

use crate::life;

/// What must be left under the limit for lanes and buffers to be locked beside the program's future memory.
const ROOM: usize = 256 << 20;

static HAS_LOCKED_OURS: AtomicBool = AtomicBool::new(false);

/// Does what `mlockall` would in a process without this library. `pass_on` makes the call as it is.
pub fn lock_all(flags: c_int, pass_on: impl Fn() -> Result<(), Errno>) -> Result<(), Errno> {
    let is_valid = flags & (MCL_CURRENT | MCL_FUTURE) != 0 && flags & !(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) == 0;
    if !is_valid || !is_cramped() {
        match pass_on() {
            Err(Errno::NOMEM) => {}
            outcome => return outcome.inspect(|()| HAS_LOCKED_OURS.store(true, Relaxed)),
        }
    }
    let current = || if flags & MCL_CURRENT == 0 { Some(Mappings::default()) } else { Mappings::read() };
    let Some(mappings) = current() else { return pass_on() };
    if !mappings.fit_with(0) {
        return Err(Errno::NOMEM);
    }
    if flags & MCL_FUTURE == 0 {
        // The call ends an earlier one's `MCL_FUTURE`.
        mm::munlockall()?;
    } else {
        life::withdraw(Reason::LockLimit);
        mm::mlockall(MlockAllFlags::from_bits_retain((flags & !MCL_CURRENT) as u32))?;
    }
    let how = if flags & MCL_ONFAULT == 0 { MlockFlags::empty() } else { MlockFlags::ONFAULT };
    // Another thread may have mapped more meanwhile.
    for range in current().unwrap_or(mappings).programs {
        // SAFETY: locking changes no byte. As `mlockall` does, this passes over pages that cannot be filled.
        let _ = unsafe { mm::mlock_with(range.start as *mut c_void, range.len(), how) };
    }
    Ok(())
}

/// Whether a call has ever locked our memory too.
pub fn has_locked_ours() -> bool {
    HAS_LOCKED_OURS.load(Relaxed)
}

/// Leaves the limit to a program that is about to give up root, and so to be bound by it. Later we might get no memory.
pub fn make_room() {
    let is_cramping = |mappings: &Mappings| !mappings.fit_with(ROOM);
    let Some(mappings) = Mappings::read().filter(is_cramping) else { return };
    if locks_future() {
        life::withdraw(Reason::LockLimit);
    }
    for range in Mappings::read().unwrap_or(mappings).ours {
        // SAFETY: unlocking changes no byte.
        let _ = unsafe { mm::munlock(range.start as *mut c_void, range.len()) };
    }
}

/// Whether the limit binds this process and leaves it less than [`ROOM`]. In a user namespace, capabilities do not tell.
fn is_cramped() -> bool {
    try_mapping(ROOM, MapFlags::LOCKED, |_| ()) == Err(Errno::AGAIN)
}

/// Whether `MCL_FUTURE` holds, which a fork ends too. The kernel refuses to discard locked pages.
fn locks_future() -> bool {
    // SAFETY: nothing uses the page.
    let discard = |page| unsafe { mm::madvise(page, page_size(), Advice::LinuxDontNeed) };
    try_mapping(page_size(), MapFlags::empty(), discard).flatten().is_err()
}

/// Lends `examine` a new mapping, which is never filled.
fn try_mapping<R>(len: usize, kind: MapFlags, examine: impl FnOnce(*mut c_void) -> R) -> Result<R, Errno> {
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE | kind) }?;
    let found = examine(start);
    // SAFETY: it was made above, and is no longer used.
    unsafe { mm::munmap(start, len) }.map(|()| found)
}

/// All that is mapped. Our heap cannot be told from the program's, and counts as that.
#[derive(Default)]
struct Mappings {
    programs: Vec<Range<usize>>,
    ours: Vec<Range<usize>>,
}

impl Mappings {
    fn read() -> Option<Self> {
        unsafe extern "C" {
            // The linker puts these at the two ends of this library.
            static __ehdr_start: u8;
            static _end: u8;
        }
        let library = (&raw const __ehdr_start).addr()..(&raw const _end).addr().next_multiple_of(page_size());
        let mut all = Self { programs: Vec::new(), ours: vec![library.clone()] };
        for (range, is_ours) in process::mappings()? {
            // The kernel merges the library's zeroed data with an anonymous neighbour.
            let around = [range.start..range.end.min(library.start), range.start.max(library.end)..range.end];
            let owner = if is_ours { &mut all.ours } else { &mut all.programs };
            owner.extend(around.into_iter().filter(|part| !part.is_empty()));
        }
        Some(all)
    }

    /// Whether the limit holds the program's, and this many bytes `more`.
    fn fit_with(&self, more: usize) -> bool {
        let needed = more + self.programs.iter().map(Range::len).sum::<usize>();
        getrlimit(Resource::Memlock).current.is_none_or(|limit| needed as u64 <= limit)
    }
}
