//! The calls that Rust's runtime makes to `libgcc_s`, which is loaded only once a stack is unwound, as the C library does.
//!
//! As a dependency it would be a tenth of every process's start. It would also take the place of the newer one that a
//! program's plug-in may bring along, which then could not be loaded.

use std::arch::global_asm;
use std::ffi::c_void;

use crate::real::Next;

extern "C" fn find(function: &Next) -> *mut c_void {
    function.in_unwinder()
}

/// Defines each for this library alone. None has more than three arguments. It jumps, so that no frame of ours is added.
macro_rules! forward {
    ($($name:ident)*) => {
        $(
            #[allow(non_upper_case_globals)]
            static $name: Next = Next::named(concat!(stringify!($name), "\0"));
            global_asm!(
                concat!(".globl ", stringify!($name)), concat!(".hidden ", stringify!($name)),
                concat!(stringify!($name), ":"),
                "push rdi", "push rsi", "push rdx",
                "lea rdi, [rip + {function}]", "call {find}",
                "pop rdx", "pop rsi", "pop rdi", "jmp rax",
                function = sym $name,
                find = sym find,
            );
        )*

        /// For a thread that cancels another. It may wait for that with the loader's lock held.
        pub fn load() {
            $($name.in_unwinder();)*
        }
    };
}

forward! {
    _Unwind_Backtrace _Unwind_DeleteException _Unwind_GetDataRelBase _Unwind_GetIP _Unwind_GetIPInfo
    _Unwind_GetLanguageSpecificData _Unwind_GetRegionStart _Unwind_GetTextRelBase _Unwind_RaiseException _Unwind_Resume
    _Unwind_SetGR _Unwind_SetIP
}
