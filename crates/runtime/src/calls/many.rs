//! `recvmmsg` and `sendmmsg` on a socket in a lane: which message is next, with which flags, and when the call ends.
//!
//! The caller makes each message's call, so that signals and cancellation act between two as they do in the kernel.
//! Nothing here has a destructor or takes a lock.

use std::time::Duration;

use sidelane_flow::Protocol;

use super::transfer::{MSG_BATCH, MSG_FOLLOWING};
use crate::os::clock::now;

/// The most messages that the kernel takes in one call.
pub const MOST_MESSAGES: usize = libc::UIO_MAXIOV as usize;

/// Calls `receive` with the index and the flags of up to `count` messages, until one fails. Returns how many it got,
/// or `None` if the first failed. `timeout` is left with the time that remains.
pub fn receive_many(
    count: usize,
    flags: i32,
    timeout: &mut Option<Duration>,
    mut receive: impl FnMut(usize, i32) -> bool,
) -> Option<usize> {
    let (count, deadline) = (count.min(MOST_MESSAGES), timeout.map(|timeout| now() + timeout));
    let first = flags & !libc::MSG_WAITFORONE;
    let later = first | MSG_FOLLOWING | if first == flags { 0 } else { libc::MSG_DONTWAIT };
    for index in 0..count {
        if !receive(index, if index == 0 { first } else { later }) {
            return (index > 0).then_some(index);
        }
        // As in the kernel, the timeout is only looked at between messages.
        *timeout = deadline.map(|deadline| deadline.since(now()));
        if *timeout == Some(Duration::ZERO) {
            return Some(index + 1);
        }
    }
    Some(count)
}

/// The same for `send`, which says whether all of a message was taken, or fails with `None`.
pub fn send_many(
    protocol: Protocol,
    count: usize,
    flags: i32,
    mut send: impl FnMut(usize, i32) -> Option<bool>,
) -> Option<usize> {
    let count = count.min(MOST_MESSAGES);
    for index in 0..count {
        let is_followed = protocol == Protocol::Udp && index + 1 < count;
        match send(index, if is_followed { flags | MSG_BATCH } else { flags }) {
            None => return (index > 0).then_some(index),
            Some(false) => return Some(index + 1),
            Some(true) => {}
        }
    }
    Some(count)
}
