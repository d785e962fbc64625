//! The preload library as bytes, for a command that is installed alone: `cargo install` copies only executables.
//!
//! A release build of the command without the library, which is what `cargo install` makes, builds the library here.
//! Any other build gets nothing from this crate, and pays nothing. It knows nothing of where the bytes go.
#![no_std]

/// `libsidelane_preload.so`, or nothing.
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/library"));
