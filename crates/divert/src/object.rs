//! The executable and the libraries that the loader has mapped.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::slice;

use libc::{Elf64_Phdr, PF_R, PF_W, PF_X, PT_GNU_EH_FRAME, PT_LOAD, dl_phdr_info};

/// How `.eh_frame_hdr` begins when it has the sorted table of 32-bit offsets that every linker makes.
const SORTED_TABLE: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
const RET: u8 = 0xc3;

/// A loaded object. It is only ever lent, while the loader's lock keeps it mapped.
#[repr(transparent)]
pub struct Object(dl_phdr_info);

impl Object {
    /// Visits each, the executable first. It does not allocate, and works before any constructor has run.
    pub fn each(mut visit: impl FnMut(&Self)) {
        unsafe extern "C" fn relay(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
            // SAFETY: the loader gives a valid description, and the other pointer is the one that is passed below.
            unsafe { (*visit.cast::<&mut dyn FnMut(&Object)>())(&*info.cast()) };
            0
        }
        let mut visit: &mut dyn FnMut(&Self) = &mut visit;
        // SAFETY: the closure outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(relay), (&raw mut visit).cast()) };
    }

    /// Whether `address` is in one of its segments.
    pub fn contains(&self, address: usize) -> bool {
        self.segments(PT_LOAD, 0).any(|segment| segment.contains(&address))
    }

    /// The address of a `ret` in it, by choice one at which an unwinder would stop for lack of a table.
    pub fn bare_return(&self) -> Option<usize> {
        // SAFETY: the segments are readable.
        let is_return = |address: &usize| unsafe { *(*address as *const u8) } == RET;
        let returns = || self.segments(PT_LOAD, PF_R | PF_X).flatten().filter(is_return);
        returns().find(|address| self.function_at(address - 1).is_none()).or_else(|| returns().next())
    }

    /// Another object may be loaded at the same address later.
    pub(crate) fn id(&self) -> (usize, String) {
        (self.0.dlpi_phdr.addr(), self.name())
    }

    pub(crate) fn is_writable(&self, address: usize) -> bool {
        self.segments(PT_LOAD, PF_W).any(|segment| segment.contains(&address))
    }

    /// Its path, or words for the executable.
    pub fn name(&self) -> String {
        // SAFETY: the loader gives a C string, which is empty for the executable.
        let name = unsafe { CStr::from_ptr(self.0.dlpi_name) };
        if name.is_empty() { "the executable".into() } else { name.to_string_lossy().into_owned() }
    }

    /// The address as the object's file has it.
    pub(crate) fn offset_of(&self, address: usize) -> usize {
        address.wrapping_sub(self.0.dlpi_addr as usize)
    }

    /// Its executable segments. Where a linker has put the constants there too, only the part that has functions.
    pub(crate) fn code(&self) -> impl Iterator<Item = Range<usize>> {
        self.segments(PT_LOAD, PF_R | PF_X).map(|segment| {
            let functions = || {
                let (header, rows) = self.table().filter(|(header, _)| segment.contains(header))?;
                Some(self.function(header, *rows.first()?)?.start..self.function(header, *rows.last()?)?.end)
            };
            functions().filter(|it| segment.start <= it.start && it.end <= segment.end).unwrap_or(segment)
        })
    }

    /// The extent of the function that holds `address`, by the tables for unwinding.
    pub(crate) fn function_at(&self, address: usize) -> Option<Range<usize>> {
        let (header, rows) = self.table()?;
        let after = rows.partition_point(|[start, _]| header.wrapping_add_signed(*start as isize) <= address);
        self.function(header, rows[after.checked_sub(1)?]).filter(|function| function.contains(&address))
    }

    /// The address of `.eh_frame_hdr`, and from there the offsets of each function and of its entry.
    fn table(&self) -> Option<(usize, &[[i32; 2]])> {
        let header = self.segments(PT_GNU_EH_FRAME, 0).next().filter(|it| it.len() >= 12 && it.start % 4 == 0)?;
        // SAFETY: the header is mapped and aligned.
        let words = unsafe { slice::from_raw_parts(header.start as *const i32, header.len() / 4) };
        let rows = words[3..].as_chunks().0.get(..words[2] as usize)?;
        (words[0].to_le_bytes() == SORTED_TABLE).then_some((header.start, rows))
    }

    fn function(&self, header: usize, row: [i32; 2]) -> Option<Range<usize>> {
        let [start, entry] = row.map(|offset| header.wrapping_add_signed(offset as isize));
        let fields = entry.wrapping_add(8);
        // SAFETY: it is only called for fields that are in a segment.
        let read = || unsafe { (fields as *const [i32; 2]).read_unaligned() };
        let [begin, length] = (self.contains(fields) && self.contains(fields + 7)).then(read)?;
        // An entry in any other encoding would not agree with the table.
        (fields.wrapping_add_signed(begin as isize) == start).then_some(start..start + length as u32 as usize)
    }

    fn segments(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: the loader gives this many headers.
        let headers: &[Elf64_Phdr] = unsafe { slice::from_raw_parts(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) };
        headers.iter().filter(move |header| header.p_type == kind && header.p_flags & flags == flags).map(|header| {
            let start = self.0.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        })
    }
}
