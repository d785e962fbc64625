//! What `include/sidelane.h` looks up. Programs keep their copy of it, so these names and meanings never change.

use std::ffi::c_int;

use sidelane_runtime::{Status, calls};

use crate::call::with_socket;

hooks! {
    fn sidelane_v1_is_accelerated(fd: c_int) -> c_int {
        with_socket(fd, |socket| matches!(calls::status(socket), Status::Accelerated(_))).unwrap_or(false).into()
    }

    fn sidelane_v1_warm(fd: c_int) -> c_int {
        with_socket(fd, calls::warm).unwrap_or(false).into()
    }
}
