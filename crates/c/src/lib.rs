//! The C ABI of `sidelane::direct`. `include/sidelane_direct.h` documents it, with what each pointer must be.
//!
//! Each function converts its arguments and delegates. It knows nothing of protocols. A panic aborts.

mod convert;
mod event;
mod exports;
mod failure;
mod names;
mod stack;
