//! `dlopen` and `dlmopen`, after which there is more code that may make system calls of its own.

use std::arch::naked_asm;
use std::ffi::c_void;

use sidelane_flow::Reason;
use sidelane_runtime::process::Refusal;

use crate::real::next;
use crate::{inline, inside, life, survey};

#[repr(C)]
struct Way {
    function: *mut c_void,
    /// A `ret` in the caller's object, or zero if there is nothing to do afterwards.
    by: usize,
}

extern "C" fn before_loading(caller: usize) -> Way {
    let prepare = || {
        survey::watch_code();
        // The loader, too, takes code that is in no object for the executable's, which comes first.
        let mut by = None;
        inline::each_object(|object| {
            if by.is_none() || object.contains(caller) {
                by = object.bare_return();
            }
        });
        by
    };
    let by = (life::is_enabled() && inline::has_begun()).then(|| inside::run(prepare)).flatten().flatten();
    Way { function: next::dlopen.address(), by: by.unwrap_or(0) }
}

extern "C" fn after_loading() {
    if life::is_enabled() {
        inside::run(survey::watch_code);
    }
}

/// The loader searches the run path of the object that its return address is in. So it is made to return here by way
/// of the caller's.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen() {
    naked_asm!(
        "push rdi", "push rsi", "push rax",
        "mov rdi, [rsp + 24]", "call {before}",
        "pop rcx", "pop rsi", "pop rdi",
        "test rdx, rdx", "jz 2f",
        "lea rcx, [rip + 3f]", "push rcx", "push rdx",
        "2:", "jmp rax",
        "3:", "push rax", "call {after}", "pop rax", "ret",
        before = sym before_loading,
        after = sym after_loading,
    )
}

/// Code in another namespace has a C library of its own, and passes no hook.
extern "C" fn before_isolating() -> *mut c_void {
    if life::is_enabled() {
        inside::run(|| survey::give_up(Refusal { reason: Reason::UnseenUse, detail: "dlmopen".into() }));
    }
    next::dlmopen.address()
}

/// It jumps, so that the loader sees the caller's return address.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlmopen() {
    naked_asm!(
        "push rdi", "push rsi", "push rdx", "call {before}", "pop rdx", "pop rsi", "pop rdi", "jmp rax",
        before = sym before_isolating,
    )
}
