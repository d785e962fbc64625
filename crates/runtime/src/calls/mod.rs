//! The calls on a socket. Each finishes here, or answers [`Stop::Kernel`](crate::Stop) and leaves the caller to make
//! the system call itself.

mod busy_wait;
mod control;
mod datagram;
mod file;
mod general;
mod groups;
mod held;
mod life;
mod many;
mod options;
mod stream;
mod transfer;

pub use control::control;
pub use datagram::Destination;
pub use file::send_file;
pub use general::{begin_many, unusual_send};
pub use held::{Hint, receive, send};
pub use life::{
    Status, adopt, adopt_passed, bound, closing, connecting, descriptors, is_taken, lend, reclaim, shut_down, status,
};
pub use many::{MOST_MESSAGES, receive_many, send_many};
pub use options::{QueueLength, inherit_options, option, queue_length, set_option, take_stream_error};
pub use transfer::MSG_WARM;

pub use crate::entry::{
    begin_passthrough, detour, end_passthrough, hand_back, hand_back_for, is_plain, steadily, visit, visit_stream,
};
pub use crate::promotion::{established, promote};
