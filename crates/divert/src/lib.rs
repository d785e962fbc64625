//! Finds the `syscall` instructions in the x86-64 code that a process has loaded, and has each call a *gate* first.
//!
//! It knows nothing of sockets. Code without such an instruction is only read, and no other system call gets slower.
//!
//! The gate is called with the system call's registers, and with the red zone skipped. It keeps the flags and every
//! register but `rax`, `rcx` and `r11`. It returns with `rcx` zero if it has put the result in `rax`. Otherwise it
//! keeps `rax` too, and the system call is made.

#![cfg(target_arch = "x86_64")]

mod object;
mod sites;
mod stubs;

use std::collections::BTreeSet;

pub use object::Object;
use stubs::Stubs;
pub use stubs::Undiverted;

/// A system call that matters and still goes straight to the kernel.
#[derive(Debug, thiserror::Error)]
#[error("the one at {offset:#x} in {object} {why}")]
pub struct Missed {
    object: String,
    offset: usize,
    why: Undiverted,
}

/// What has been done to the code of this process.
pub struct Diverter {
    matters: fn(u32) -> bool,
    stubs: Stubs,
    /// The objects that have been searched.
    searched: BTreeSet<(usize, String)>,
}

impl Diverter {
    /// An instruction is left alone if its call's number is fixed, and is not one that `matters`.
    ///
    /// # Safety
    /// `gate` keeps the contract in the crate's description, and no other `Diverter` is used on the same objects.
    pub unsafe fn new(gate: unsafe extern "C" fn(), matters: fn(u32) -> bool) -> Self {
        Self { matters, stubs: Stubs::new(gate as usize), searched: BTreeSet::new() }
    }

    /// Diverts the calls of the objects that are new since the last time, unless exempt. Returns how many there were.
    ///
    /// An object may be loaded where another was, so this must be called both before and after a `dlopen`.
    pub fn catch_up(&mut self, is_exempt: impl Fn(&Object) -> bool) -> Result<usize, Missed> {
        let (searched, mut outcome) = (std::mem::take(&mut self.searched), Ok(0));
        Object::each(|object| {
            self.searched.insert(object.id());
            if let Ok(count) = outcome
                && !searched.contains(&object.id())
                && !is_exempt(object)
            {
                outcome = self.divert(object).map(|more| count + more);
            }
        });
        outcome
    }

    fn divert(&mut self, object: &Object) -> Result<usize, Missed> {
        let mut count = 0;
        for segment in object.code() {
            // SAFETY: the loader has mapped it readable, and keeps it for as long as it lends the object.
            let code = unsafe { std::slice::from_raw_parts(segment.start as *const u8, segment.len()) };
            let mut sites = sites::find(code, segment.start, |address| object.function_at(address));
            sites.retain(|site| site.number.is_none_or(self.matters));
            // A jump may borrow the bytes that follow it, so those must be final.
            for site in sites.iter().rev() {
                let outcome = match object.is_writable(site.address) {
                    true => Err(Undiverted::Writable),
                    // SAFETY: the site is in this segment, which stays mapped.
                    false => unsafe { self.stubs.divert(site, &segment) },
                };
                outcome.map_err(|why| Missed { object: object.name(), offset: object.offset_of(site.address), why })?;
                count += 1;
            }
        }
        Ok(count)
    }
}
