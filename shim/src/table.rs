//! What each of the program's descriptors stands for.
//!
//! An entry is one word: zero, [`INHERITED`], or a counted pointer with a bit for its kind and a bit that locks it while the count
//! is raised. All but [`is_followed`], [`is_followed_in_fact`], [`hint`] and [`pass`] is for use inside.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

use sidelane_flow::Reason;
use sidelane_runtime::{Epoll, Hint, Pollable, Socket, calls, epoll, process};

use crate::inside;
use crate::passthrough::{Cell, Pass};

/// The kernel's default ceiling on descriptors. Only the pages in use are ever touched.
pub const ENTRIES: usize = 1 << 20;
const LOCKED: usize = 1;
const EPOLL: usize = 2;
/// A descriptor that the process was started with, of any kind. It is looked at when it is first used.
const INHERITED: usize = 4;

/// The gate for inline calls reads it too, as [`is_followed`] does.
pub static TABLE: [AtomicUsize; ENTRIES] = [const { AtomicUsize::new(0) }; ENTRIES];
/// Where each descriptor's socket was last seen, and its cell. Each call reads both.
static HINTS: [(Hint, Cell); ENTRIES] = [const { (Hint::new(), Cell::new()) }; ENTRIES];
/// The low half of each descriptor's inode, or zero until that is needed.
static INODES: [AtomicU32; ENTRIES] = [const { AtomicU32::new(0) }; ENTRIES];
/// One more than the highest descriptor that was ever followed.
static END: AtomicI32 = AtomicI32::new(0);
static ADOPT: OnceLock<fn(RawFd)> = OnceLock::new();

#[inline]
pub fn is_followed(fd: RawFd) -> bool {
    TABLE.get(fd as usize).is_some_and(|entry| entry.load(Relaxed) != 0)
}

/// Where [`socket`] last saw the descriptor's socket, if that was in a lane.
#[inline(always)]
pub fn hint(fd: RawFd) -> Option<&'static Hint> {
    HINTS.get(fd as usize).map(|(hint, _)| hint).filter(|hint| hint.leads_to_lane())
}

/// Admits a call with these flags to go [straight to the C library](crate::passthrough), if it may.
#[inline(always)]
pub fn pass(fd: RawFd, flags: c_int) -> Option<Pass> {
    HINTS.get(fd as usize)?.1.pass(flags)
}

/// Opens the cell of a descriptor for more calls while its socket rests, and otherwise shuts it.
#[inline]
pub fn review_passthrough(fd: RawFd, socket: &Arc<Socket>) {
    end_passthrough(fd, socket);
    if calls::begin_passthrough(socket) && with_cell(fd, socket, Cell::open) != Some(true) {
        calls::end_passthrough(socket, [0; 2]);
    }
}

#[inline]
pub fn end_passthrough(fd: RawFd, socket: &Arc<Socket>) {
    if HINTS[fd as usize].1.is_open() {
        with_cell(fd, socket, Cell::shut).flatten().inspect(|moved| calls::end_passthrough(socket, *moved));
    }
}

/// Does `work`, which takes no lock, unless `fd` has ceased to stand for `socket`.
#[cold]
fn with_cell<R>(fd: RawFd, socket: &Arc<Socket>, work: impl FnOnce(&Cell) -> R) -> Option<R> {
    let entry = &TABLE[fd as usize];
    let word = lock(entry)?;
    let outcome = stands_for(fd, socket).then(|| work(&HINTS[fd as usize].1));
    entry.store(word, Release);
    outcome
}

pub fn end() -> RawFd {
    END.load(Relaxed)
}

/// Locks an entry that is not empty, and returns its word.
#[inline(always)]
fn lock(entry: &AtomicUsize) -> Option<usize> {
    loop {
        let word = entry.load(Relaxed);
        if word == 0 {
            return None;
        }
        if word & LOCKED == 0 && entry.compare_exchange_weak(word, word | LOCKED, Acquire, Relaxed).is_ok() {
            return Some(word);
        }
        // The holder is two instructions from letting go, unless it has lost its core, perhaps to this very thread.
        if word & LOCKED != 0 && !(0..200).any(|_| entry.load(Relaxed) & LOCKED == 0) {
            let _ = rustix::thread::nanosleep(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 1000 });
        }
    }
}

/// # Safety
/// `word` came from [`encode`], and the caller takes over the count that it holds.
#[inline]
unsafe fn decode(word: usize) -> Pollable {
    let address = word & !(LOCKED | EPOLL);
    // SAFETY: `encode` made the word from an `Arc` of this kind.
    unsafe {
        match word & EPOLL {
            0 => Pollable::Socket(Arc::from_raw(std::ptr::with_exposed_provenance(address))),
            _ => Pollable::Epoll(Arc::from_raw(std::ptr::with_exposed_provenance(address))),
        }
    }
}

/// Whether it was inherited and has yet to be used. If it is a socket, that is in the kernel.
#[inline(always)]
pub fn is_inherited(fd: RawFd) -> bool {
    TABLE.get(fd as usize).is_some_and(|entry| entry.load(Relaxed) == INHERITED)
}

/// For the start of a process. At its first use each is given to `adopt`, which must [`resolve`] it.
pub fn insert_inherited(fds: impl Iterator<Item = RawFd>, adopt: fn(RawFd)) {
    ADOPT.get_or_init(|| adopt);
    for fd in fds {
        END.fetch_max(fd + 1, Relaxed);
        TABLE[fd as usize].store(INHERITED, Relaxed);
    }
}

/// Says what an inherited descriptor stands for, if anything, unless another thread has closed it or said so.
pub fn resolve(fd: RawFd, object: Option<Pollable>) {
    let word = object.map_or(0, |object| encode(fd, object));
    if TABLE[fd as usize].compare_exchange(INHERITED, word, AcqRel, Relaxed).is_err() && word != 0 {
        // SAFETY: no entry has taken the word's count.
        closing(&unsafe { decode(word) }, fd);
    }
}

#[cold]
fn adopt(fd: RawFd) {
    ADOPT.get().inspect(|adopt| adopt(fd));
}

/// As [`is_followed`], for a caller that must not take an inherited file for a socket. For use outside.
#[inline]
pub fn is_followed_in_fact(fd: RawFd) -> bool {
    if is_inherited(fd) {
        inside::run(|| adopt(fd));
    }
    is_followed(fd)
}

#[inline(always)]
pub fn get(fd: RawFd) -> Option<Pollable> {
    let entry = TABLE.get(fd as usize)?;
    if is_inherited(fd) {
        adopt(fd);
    }
    let word = lock(entry)?;
    // SAFETY: the lock keeps the entry's count alive, and that count is only borrowed.
    let object = Pollable::clone(&std::mem::ManuallyDrop::new(unsafe { decode(word) }));
    entry.store(word, Release);
    Some(object)
}

#[inline(always)]
pub fn socket(fd: RawFd) -> Option<Arc<Socket>> {
    let Pollable::Socket(socket) = get(fd)? else { return None };
    HINTS[fd as usize].0.follow(&socket);
    Some(socket)
}

/// Whether `fd` stands for `socket`. With its [`hint`], this finds a socket without counting a reference.
#[inline(always)]
pub fn stands_for(fd: RawFd, socket: &Arc<Socket>) -> bool {
    TABLE.get(fd as usize).is_some_and(|entry| entry.load(Acquire) & !LOCKED == Arc::as_ptr(socket).addr())
}

#[inline]
pub fn epoll(fd: RawFd) -> Option<Arc<Epoll>> {
    if let Pollable::Epoll(epoll) = get(fd)? { Some(epoll) } else { None }
}

/// Follows the new descriptor `fd`, of which `object` already knows.
pub fn insert(fd: RawFd, object: Pollable) {
    // The number was closed behind our back if it is still here.
    remove(fd);
    let Some(entry) = TABLE.get(fd as usize) else { return give_up(&object, Reason::UnseenUse) };
    END.fetch_max(fd + 1, Relaxed);
    entry.store(encode(fd, object), Release);
}

/// The word for the entry of `fd`.
fn encode(fd: RawFd, object: Pollable) -> usize {
    // The C library reaches these three by calls of its own.
    if fd <= libc::STDERR_FILENO {
        process::note_detail(Reason::Stdio, "descriptor 0, 1 or 2");
        give_up(&object, Reason::Stdio);
    }
    if INODES[fd as usize].load(Relaxed) != 0 {
        INODES[fd as usize].store(0, Relaxed);
    }
    match object {
        Pollable::Socket(socket) => Arc::into_raw(socket).expose_provenance(),
        Pollable::Epoll(epoll) => Arc::into_raw(epoll).expose_provenance() | EPOLL,
    }
}

/// Follows `copy`, a new duplicate of a descriptor of `object`.
pub fn insert_duplicate(copy: RawFd, object: Pollable) {
    remove(copy);
    match &object {
        Pollable::Socket(socket) => socket.duplicated(copy),
        Pollable::Epoll(epoll) => epoll.duplicated(copy),
    }
    insert(copy, object);
}

/// The other followed descriptors that have the inode of `fd`, or had it when they were first asked.
pub fn with_inode_of(fd: RawFd) -> impl Iterator<Item = RawFd> {
    // SAFETY: the number is only lent for the call, which fails if it has been closed.
    let ask = |fd| rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(fd) }).map_or(0, |status| status.st_ino as u32);
    let remembered = move |fd: RawFd| {
        let known = &INODES[fd as usize];
        if known.load(Relaxed) == 0 {
            known.store(ask(fd), Relaxed);
        }
        known.load(Relaxed)
    };
    let inode = ask(fd);
    (0..end()).filter(move |other| *other != fd && is_followed(*other) && remembered(*other) == inode)
}

fn closing(object: &Pollable, fd: RawFd) {
    match object {
        Pollable::Socket(socket) => calls::closing(socket, fd),
        Pollable::Epoll(epoll) => epoll::closing(epoll, fd),
    }
}

/// Stops following `fd`, which is about to be closed.
pub fn remove(fd: RawFd) {
    let Some(entry) = TABLE.get(fd as usize) else { return };
    if is_inherited(fd) && entry.compare_exchange(INHERITED, 0, Relaxed, Relaxed).is_ok() {
        return;
    }
    // Other threads must find the socket until it is in the kernel, or they would call on a frozen one.
    let Some(object) = get(fd) else { return };
    closing(&object, fd);
    if lock(entry).is_some() {
        // SAFETY: the entry's count is taken out with its word.
        if let (Pollable::Socket(socket), cell) = (unsafe { decode(entry.swap(0, AcqRel)) }, &HINTS[fd as usize].1)
            && cell.is_open()
        {
            cell.abandon(&socket);
        }
    }
}

/// Leaves `object` to the kernel for good.
pub fn give_up(object: &Pollable, reason: Reason) {
    match object {
        Pollable::Socket(socket) => calls::hand_back(socket, reason),
        Pollable::Epoll(_) if reason == Reason::Stdio => {}
        Pollable::Epoll(epoll) => epoll::escape(epoll),
    }
}

/// All but the inherited descriptors that have yet to be used.
pub fn all() -> impl Iterator<Item = Pollable> {
    (0..end()).filter(|fd| !is_inherited(*fd)).filter_map(get)
}

/// Stops following every descriptor, once all are in the kernel for good.
pub fn forget_all() {
    for (entry, (_, cell)) in TABLE[..end() as usize].iter().zip(&HINTS).filter(|(entry, _)| lock(entry).is_some()) {
        // The count is leaked: a thread may still be on its way through the runtime.
        cell.is_open().then(|| cell.shut());
        entry.store(0, Release);
    }
}

/// Unlocks the entries that the parent's other threads had locked, in the child of a fork.
pub fn forked() {
    for entry in TABLE[..end() as usize].iter().filter(|entry| entry.load(Relaxed) & LOCKED != 0) {
        entry.fetch_and(!LOCKED, Relaxed);
    }
}

/// Shuts every cell, in the child of a fork, once the runtime has forgotten the visits.
pub fn end_inherited_passthrough() {
    for fd in (0..end()).filter(|fd| HINTS[*fd as usize].1.is_open()) {
        HINTS[fd as usize].1.forked();
        socket(fd).inspect(|socket| end_passthrough(fd, socket));
    }
}
