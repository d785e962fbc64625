//! Tells the `syscall` instructions in some code from the same two bytes inside other instructions, and in data.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

pub const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// A decoder that starts anywhere falls into step within a few instructions. This spares it most whole functions.
const RUN_UP: usize = 128;
/// How many bytes before a `syscall` may be run from elsewhere.
const LONGEST_APPROACH: usize = 64;
/// Above the number of any system call.
const NUMBERS: u64 = 1024;

/// One `syscall` instruction.
#[derive(Debug, PartialEq, Eq)]
pub struct Site {
    pub address: usize,
    /// The call's number, if it is always the same.
    pub number: Option<u32>,
    /// It and the instructions that always run just before it, last first. It is empty if no known function has the
    /// site, since the bytes might then be data after all.
    pub approach: Vec<Range<usize>>,
}

/// The sites in `code`, which lies at `start`, in order.
pub fn find(code: &[u8], start: usize, function_at: impl Fn(usize) -> Option<Range<usize>>) -> Vec<Site> {
    let decode = |part: Range<usize>| {
        let bytes = &code[part.start - start..part.end - start];
        Decoder::with_ip(64, bytes, part.start as u64, DecoderOptions::NONE).into_iter()
    };
    let examine = |address: usize| {
        let function = function_at(address).filter(|it| start <= it.start && it.end <= start + code.len());
        let from = address.saturating_sub(RUN_UP).max(function.as_ref().map_or(start, |function| function.start));
        let run_up = || decode(from..address + SYSCALL.len());
        run_up().last().filter(|last| last.mnemonic() == Mnemonic::Syscall)?;
        match function.map(|function| Vec::from_iter(decode(function))) {
            Some(function) if !function.iter().any(Instruction::is_invalid) => in_function(&function, address),
            _ => outside_functions(&Vec::from_iter(run_up()), address),
        }
    };
    memchr::memmem::find_iter(code, &SYSCALL).filter_map(|offset| examine(start + offset)).collect()
}

fn in_function(function: &[Instruction], address: usize) -> Option<Site> {
    let end = (address + SYSCALL.len()) as u64;
    let last = function.iter().position(|it| it.next_ip() == end && it.mnemonic() == Mnemonic::Syscall)?;
    let is_jumped_to = |it: &Instruction| function.iter().any(|jump| jump.near_branch_target() == it.ip());
    let mut first = last;
    while first > 0 && !is_jumped_to(&function[first]) && is_plain(&function[first - 1]) {
        first -= 1;
    }
    let run = &function[first..=last];
    let is_near = |it: &&Instruction| end - it.ip() <= LONGEST_APPROACH as u64;
    let approach = run.iter().rev().take_while(is_near).map(|it| it.ip() as usize..it.next_ip() as usize).collect();
    Some(Site { address, number: run.iter().rfind(|it| sets_number(it)).and_then(constant), approach })
}

/// Tables of constants lie between functions too, so only what loads a number as a real call does is believed.
fn outside_functions(run_up: &[Instruction], address: usize) -> Option<Site> {
    let load = run_up.iter().rev().skip(1).take_while(|it| is_plain(it)).find(|it| sets_number(it))?;
    let is_copy = load.mnemonic() == Mnemonic::Mov
        && [Register::RAX, Register::EAX].contains(&load.op0_register())
        && (load.op1_kind() == OpKind::Register || [Register::RSP, Register::RBP].contains(&load.memory_base()));
    let number = constant(load);
    (is_copy || number.is_some()).then_some(Site { address, number, approach: Vec::new() })
}

/// Whether it goes on to the next instruction, and changes no register but its first operand and the flags.
fn is_plain(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Mov | Movzx
            | Movsx
            | Movsxd
            | Lea
            | Xor
            | And
            | Or
            | Add
            | Sub
            | Inc
            | Dec
            | Shl
            | Shr
            | Sar
            | Cmp
            | Test
            | Nop
    ) || matches!(instruction.mnemonic(), Movd | Movq | Movaps | Movups | Movdqa | Movdqu | Xorps | Pxor)
}

fn sets_number(instruction: &Instruction) -> bool {
    use Register::{AH, AL, AX, EAX, RAX};
    [RAX, EAX, AX, AL, AH].contains(&instruction.op0_register())
}

/// The number that `load` puts in `rax`, if it is that of a system call.
fn constant(load: &Instruction) -> Option<u32> {
    let value = match load.mnemonic() {
        _ if ![Register::RAX, Register::EAX].contains(&load.op0_register()) => None,
        Mnemonic::Mov => load.try_immediate(1).ok(),
        Mnemonic::Xor if load.op1_register() == load.op0_register() => Some(0),
        _ => None,
    };
    value.filter(|value| *value < NUMBERS).map(|value| value as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each site's address and number, and where the instructions of its approach begin.
    fn sites(code: &[u8], is_function: bool) -> Vec<(usize, Option<u32>, Vec<usize>)> {
        let found = find(code, 100, |_| is_function.then_some(100..100 + code.len()));
        let starts = |site: &Site| site.approach.iter().map(|instruction| instruction.start).collect();
        found.iter().map(|site| (site.address, site.number, starts(site))).collect()
    }

    #[test]
    fn the_bytes_inside_another_instruction_are_no_site() {
        // mov eax, 0x50f; ret
        assert_eq!(sites(&[0xb8, 0x0f, 0x05, 0, 0, 0xc3], true), []);
    }

    #[test]
    fn a_number_is_known_only_if_every_way_there_loads_it() {
        // mov eax, 3; mov edi, esi; syscall
        let straight = [0xb8, 3, 0, 0, 0, 0x89, 0xf7, 0x0f, 0x05];
        assert_eq!(sites(&straight, true), [(107, Some(3), vec![107, 105, 100])]);
        // The same, then a jump back to the second instruction.
        assert_eq!(sites(&[&straight[..], &[0xeb, 0xfa]].concat(), true), [(107, None, vec![107, 105])]);
        // mov eax, 3; inc eax; syscall
        assert_eq!(sites(&[0xb8, 3, 0, 0, 0, 0xff, 0xc0, 0x0f, 0x05], true)[0].1, None);
    }

    #[test]
    fn outside_functions_only_a_likely_call_counts_and_nothing_may_move() {
        // mov rax, rdi; syscall
        assert_eq!(sites(&[0x48, 0x89, 0xf8, 0x0f, 0x05], false), [(103, None, vec![])]);
        // A row of a permutation table.
        assert_eq!(sites(&[0x00, 0x0a, 0x04, 0x0e, 0x0f, 0x05], false), []);
    }
}
