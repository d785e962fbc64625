//! What the tools that check a program's use of memory need from a library beside them.

use std::arch::asm;
use std::ffi::c_char;

/// AddressSanitizer's library asks this for its options, and would otherwise refuse to be loaded after another.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// Asks by valgrind's client request, which a real processor runs without effect.
pub fn is_under_valgrind() -> bool {
    const RUNNING_ON_VALGRIND: usize = 0x1001;
    let (request, mut answer) = ([RUNNING_ON_VALGRIND, 0, 0, 0, 0, 0], 0usize);
    // SAFETY: the rotations add up to two whole turns. Valgrind reads the request, and writes only the answer.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &raw const request, inout("rdx") answer, options(nostack),
        );
    }
    answer != 0
}
