//! What `include/sidelane.h` looks up. Programs keep their copy of it, so these names and meanings never change.

use std::ffi::c_int;

use sidelane_runtime::{Status, calls};

use crate::call::with_socket;

hooks! {
    fn sidelane_v1_is_accelerated(fd: c_int) -> c_int {
        with_socket(fd, |socket| matches!(calls::status(socket), Status::Accelerated(_))).unwrap_or(false).into()
    }

    fn sidelane_v1_warm(fd: c_int) -> c_int {
        const ORDER: [u8; 64] = [0; 64];
        let is_in_lane = with_socket(fd, |socket| calls::visit(socket).is_none()).unwrap_or(false);
        (is_in_lane && super::send::send(fd, ORDER.as_ptr().cast(), ORDER.len(), calls::MSG_WARM) >= 0).into()
    }
}
