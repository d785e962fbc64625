//! The C ABI: `libsidelane_preload.so` stands in for the C library's socket, wait, signal and process calls.
//!
//! A hook converts its arguments and delegates to the runtime. It knows nothing of protocols.
//!
//! Every hook has the contract of the C function that it replaces, which is what makes its use of the caller's
//! pointers sound. A cancellation or a `longjmp` may pass through a hook, but only outside [`inside::run`], where no
//! value with a destructor is live.

#[cfg(not(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64")))]
compile_error!("the preload library needs x86-64 Linux with the GNU C library");

mod address;
mod allocator;
mod call;
mod checkers;
mod delivery;
mod errno;
mod file_actions;
mod hooks;
mod inherited;
mod inline;
mod inside;
mod life;
mod locking;
mod message;
mod notice;
mod passthrough;
mod real;
mod signals;
mod start;
mod survey;
mod table;
mod unwinder;
mod uring;
