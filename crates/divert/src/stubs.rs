//! Replaces one instruction on the way to a `syscall` with a jump to a *stub*, which runs the rest and calls the gate.
//!
//! A jump takes five bytes. In place of a shorter instruction, its distance ends with the bytes that follow, which stay
//! as they are; the stub then has to lie where that leads. So no other instruction ever changes. A thread that is
//! anywhere in the code, or that jumps anywhere in it, meets either the old instruction or the new one.

use std::ops::Range;
use std::{ptr, slice};

use iced_x86::{Decoder, DecoderOptions, Register};
use rustix::io::Errno;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};
use rustix::process::{Resource, getrlimit};

use crate::sites::{SYSCALL, Site};

const JMP: u8 = 0xe9;
const JUMP: usize = 5;
/// `cs`, which means nothing in 64-bit code.
const IDLE_PREFIX: u8 = 0x2e;
const WORD: usize = 8;
const PAGE: usize = 4096;
const CACHE_LINE: usize = 64;
/// How far a stub may be from its site, with room for the jumps back.
const REACH: isize = i32::MAX as isize - PAGE as isize;
/// Addresses below this stay unmapped, to catch null pointers.
const LOWEST: usize = 1 << 20;
/// How many places for a new page are tried.
const TRIES: usize = 64;

/// Why a system call could not be diverted. It displays as what follows the call's place.
#[derive(Debug, thiserror::Error)]
pub enum Undiverted {
    /// Its segment is writable.
    #[error("is in code that the program may rewrite")]
    Writable,
    /// It might be data after all.
    #[error("is in code that has no unwind tables")]
    Unmapped,
    /// Every place that a jump could lead to is taken.
    #[error("has no free memory within its reach")]
    NoRoom,
    /// A policy such as `MemoryDenyWriteExecute=` is in force.
    #[error("is in code that the process may not change: {0}")]
    ReadOnly(Errno),
}

pub struct Stubs {
    gate: usize,
    /// What is left of each page.
    free: Vec<Range<usize>>,
}

impl Stubs {
    pub fn new(gate: usize) -> Self {
        Self { gate, free: Vec::new() }
    }

    /// # Safety
    /// `site` describes code in `segment`, which is mapped, and no site before it has been diverted yet.
    pub unsafe fn divert(&mut self, site: &Site, segment: &Range<usize>) -> Result<(), Undiverted> {
        let ways = |it: &Range<usize>| {
            let (from, length) = (it.start, it.len());
            (0..length).map(move |prefixes| Jump { from, prefixes, own: length.min(prefixes + JUMP) })
        };
        let mut choices = Vec::from_iter(site.approach.iter().flat_map(ways));
        // Only a store within one cache line is fetched whole or not at all.
        choices.retain(|it| it.own <= WORD && it.from % CACHE_LINE + it.own <= CACHE_LINE && it.end() <= segment.end);
        choices.sort_by_key(|it| (it.borrowed(), it.prefixes));
        for choice in choices {
            let (from, end) = (choice.from, site.address + SYSCALL.len());
            // SAFETY: these bytes are in the segment.
            let code = unsafe { slice::from_raw_parts(from as *const u8, end.max(choice.end()) - from) }.to_vec();
            let original = (from != site.address).then_some(site.address);
            let before = &code[..site.address - from];
            let length = stub(from, before, self.gate, original, end).len();
            let Some(at) = take(&mut self.free, choice.targets(&code), length) else { continue };
            let Some(moved) = moved(before, from, at) else { continue };
            let (stub, jump) = (stub(at, &moved, self.gate, original, end), choice.bytes(at));
            // SAFETY: the first place is ours and unused, and the second is the instruction that the stub stands for.
            return unsafe {
                writing(at..at + length, || ptr::copy_nonoverlapping(stub.as_ptr(), at as *mut u8, length))?;
                writing(from..from + 1, || store_at_once(from, &jump[..choice.own]))
            };
        }
        Err(if site.approach.is_empty() { Undiverted::Unmapped } else { Undiverted::NoRoom })
    }
}

/// A way to put a jump in place of one instruction.
struct Jump {
    from: usize,
    /// Each idle prefix makes it borrow one more byte, and so lead somewhere else.
    prefixes: usize,
    /// How many of its bytes lie in that instruction.
    own: usize,
}

impl Jump {
    fn end(&self) -> usize {
        self.from + self.prefixes + JUMP
    }

    fn borrowed(&self) -> usize {
        self.end() - (self.from + self.own)
    }

    /// Where it can lead. `code` starts with the instruction.
    fn targets(&self, code: &[u8]) -> Range<usize> {
        let (nearest, span) = match self.borrowed() {
            // This leaves the object's data within reach too.
            0 => (-REACH / 2, REACH),
            borrowed => {
                let distance = i32::from_le_bytes(std::array::from_fn(|at| code[self.prefixes + 1 + at]));
                let span = 1 << (8 * (4 - borrowed));
                (distance as isize & -span, span)
            }
        };
        let at = |distance: isize| self.end().saturating_add_signed(distance.clamp(-REACH, REACH));
        at(nearest).max(LOWEST)..at(nearest + span)
    }

    fn bytes(&self, to: usize) -> Vec<u8> {
        std::iter::repeat_n(IDLE_PREFIX, self.prefixes).chain(jump(self.from + self.prefixes, to)).collect()
    }
}

fn jump(from: usize, to: usize) -> [u8; JUMP] {
    let [a, b, c, d] = (to.wrapping_sub(from + JUMP) as u32).to_le_bytes();
    [JMP, a, b, c, d]
}

/// What does at `to` as `code` does at `from`, unless an operand is then out of reach.
fn moved(code: &[u8], from: usize, to: usize) -> Option<Vec<u8>> {
    let (mut decoder, mut moved) = (Decoder::new(64, code, DecoderOptions::NONE), code.to_vec());
    while decoder.can_decode() {
        let (start, instruction) = (decoder.position(), decoder.decode());
        if [Register::RIP, Register::EIP].contains(&instruction.memory_base()) {
            let field =
                moved[start + decoder.get_constant_offsets(&instruction).displacement_offset()..].first_chunk_mut()?;
            *field =
                i32::try_from(i32::from_le_bytes(*field) as isize + from as isize - to as isize).ok()?.to_le_bytes();
        }
    }
    Some(moved)
}

/// The code of a stub at `at`. If the `original` instruction is intact it makes the call, where debuggers expect it.
fn stub(at: usize, moved: &[u8], gate: usize, original: Option<usize>, end: usize) -> Vec<u8> {
    let mut code = moved.to_vec();
    code.extend([0x48, 0x8d, 0x64, 0x24, 0x80]); // lea rsp, [rsp - 128]
    code.extend([0x49, 0xbb].into_iter().chain(gate.to_le_bytes())); // mov r11, gate
    code.extend([0x41, 0xff, 0xd3]); // call r11
    code.extend([0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]); // lea rsp, [rsp + 128]
    let call = original.map_or(SYSCALL.to_vec(), |original| jump(at + code.len() + 2, original).to_vec());
    code.extend([0xe3, call.len() as u8]); // jrcxz over the call
    code.extend(call);
    code.extend(jump(at + code.len(), end));
    code
}

/// Finds `length` unused bytes that begin among `targets`.
fn take(free: &mut Vec<Range<usize>>, targets: Range<usize>, length: usize) -> Option<usize> {
    let cut = |free: &mut Vec<Range<usize>>| {
        let start = |room: &Range<usize>| room.start.max(targets.start);
        let room = free.iter_mut().find(|room| targets.contains(&start(room)) && start(room) + length <= room.end)?;
        let (at, end) = (start(room), room.end);
        *room = room.start..at;
        free.retain(|room| !room.is_empty());
        free.push(at + length..end);
        Some(at)
    };
    cut(free).or_else(|| {
        let (step, end) = ((targets.len() / TRIES).max(1).next_multiple_of(PAGE), targets.end.min(stack_floor()));
        let pages = (targets.start / PAGE * PAGE..end).step_by(step);
        pages.filter(|page| !targets.is_empty() && map(*page)).find_map(|page| {
            free.push(page..page + PAGE);
            cut(free)
        })
    })
}

/// How far down the first thread's stack may grow.
fn stack_floor() -> usize {
    const GUARD: usize = 16 << 20;
    const VAST: u64 = 1 << 40;
    // SAFETY: the call has no preconditions. These bytes lie near the top of that stack.
    let top = unsafe { libc::getauxval(libc::AT_RANDOM) } as usize;
    top.saturating_sub(getrlimit(Resource::Stack).current.unwrap_or(VAST).min(VAST) as usize + GUARD)
}

fn map(page: usize) -> bool {
    let (access, kind) = (ProtFlags::READ | ProtFlags::EXEC, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE);
    // SAFETY: nothing is replaced. An emulator may take the address as a hint, and what it gives instead is unused.
    unsafe {
        let mapped = mmap_anonymous(page as *mut _, PAGE, access, kind);
        mapped.is_ok_and(|at| at.addr() == page || munmap(at, PAGE).is_ok_and(|()| false))
    }
}

/// Has the pages of `code` writable for the length of `write`. They stay executable, for other threads.
///
/// # Safety
/// They hold code, and nothing that the program writes.
unsafe fn writing(code: Range<usize>, write: impl FnOnce()) -> Result<(), Undiverted> {
    let start = code.start / PAGE * PAGE;
    // SAFETY: the caller vouches for the pages.
    let allow =
        |more| unsafe { mprotect(start as *mut _, code.end - start, MprotectFlags::READ | MprotectFlags::EXEC | more) };
    allow(MprotectFlags::WRITE).map_err(Undiverted::ReadOnly)?;
    write();
    allow(MprotectFlags::empty()).map_err(Undiverted::ReadOnly)
}

/// # Safety
/// The bytes at `at` are writable, and lie in one cache line.
unsafe fn store_at_once(at: usize, bytes: &[u8]) {
    let start = at.min((at | (CACHE_LINE - 1)) + 1 - WORD);
    // SAFETY: the word is in the same line, and its other bytes get the values that they have.
    unsafe {
        let mut word = (start as *const [u8; WORD]).read();
        word[at - start..][..bytes.len()].copy_from_slice(bytes);
        std::arch::asm!("mov [{}], {}", in(reg) start, in(reg) u64::from_le_bytes(word), options(nostack));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::sites;

    /// Answers `getpid` itself, with its first argument.
    #[unsafe(naked)]
    unsafe extern "C" fn gate() {
        std::arch::naked_asm!("lea ecx, [rax - {}]", "jrcxz 2f", "ret", "2: mov rax, rdi", "ret", const libc::SYS_getpid)
    }

    /// Diverts `body`, which makes the call whose number is its second argument, and tries both ways through the gate.
    fn check(body: &[u8]) {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let stubs = &mut Stubs::new(gate as *const () as usize);
        let (access, kind) = (ProtFlags::READ | ProtFlags::WRITE | ProtFlags::EXEC, MapFlags::PRIVATE);
        // SAFETY: the code gets pages of its own, far from all else. It is a function of this type.
        let function: extern "C" fn(i64, i64) -> i64 = unsafe {
            let page = mmap_anonymous((NEXT.fetch_add(1, Relaxed) << 36) as *mut _, 16 * PAGE, access, kind).unwrap();
            ptr::copy_nonoverlapping(body.as_ptr(), page.cast(), body.len());
            let segment = page.addr()..page.addr() + PAGE;
            for site in sites::find(body, page.addr(), |_| Some(page.addr()..page.addr() + body.len())).iter().rev() {
                stubs.divert(site, &segment).unwrap();
            }
            std::mem::transmute(page)
        };
        assert_eq!(function(-7, libc::SYS_getpid), -7, "{body:x?}");
        assert_eq!(function(-7, libc::SYS_gettid), rustix::thread::gettid().as_raw_pid().into(), "{body:x?}");
    }

    #[test]
    fn an_instruction_of_any_length_gives_way() {
        // mov eax, esi
        let (load, finish) = ([0x89, 0xf0], [0x0f, 0x05, 0xc3, 0x90, 0x90]);
        // Each is a `nop`. The first has a `cld` before it, which ends the approach.
        for before in [&[0xfc][..], &[0x0f, 0x1f, 0], &[0x0f, 0x1f, 0x40, 0], &[0x0f, 0x1f, 0x80, 0, 0, 0, 0]] {
            check(&[&load, before, &finish].concat());
        }
    }

    #[test]
    fn a_moved_instruction_finds_its_operand() {
        // mov eax, esi; sub eax, [rip + 9]; add eax, 1; syscall; ret; padding; the operand, which is 1
        check(&[0x89, 0xf0, 0x2b, 0x05, 9, 0, 0, 0, 0x83, 0xc0, 1, 0x0f, 0x05, 0xc3, 0x90, 0x90, 0x90, 1, 0, 0, 0]);
    }

    #[test]
    fn a_prefix_leads_elsewhere_if_the_place_is_taken() {
        // mov eax, esi; cld; syscall; ret; and padding
        check(&[0x89, 0xf0, 0xfc, 0x0f, 0x05, 0xc3, 0x00, 0x00, 0x90]);
    }

    #[test]
    fn a_jump_may_borrow_the_bytes_of_the_next_jump() {
        // mov eax, esi; cld; syscall; mov eax, esi; syscall; ret; and padding
        check(&[0x89, 0xf0, 0xfc, 0x0f, 0x05, 0x89, 0xf0, 0x0f, 0x05, 0xc3, 0x90, 0x90, 0x90]);
    }
}
