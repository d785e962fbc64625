//! Gives a connection that is handed back [its head start](HeadStart), and ends that.

use std::sync::Arc;

use sidelane_flow::Time;

use super::link::Link;
use crate::os::clock::now;
use crate::state::head_start::HeadStart;
use crate::state::socket::Socket;

pub(super) fn begin(link: &mut Link, socket: &Arc<Socket>, mut head_start: HeadStart) {
    let mut record = socket.record.lock();
    if !head_start.is_over(socket.fd(), now()) {
        head_start.begin(socket.fd());
        link.head_starts_due = link.head_starts_due.min(head_start.due);
        record.head_start = Some(Box::new(head_start));
        link.head_starts.push(Arc::downgrade(socket));
        link.lanes.requests.signal.raise();
    }
}

/// Ends the socket's head start if `is_over`. Returns when it is due, if it goes on.
pub(crate) fn end_if(socket: &Socket, is_over: impl FnOnce(&mut HeadStart) -> bool) -> Option<Time> {
    // The lock keeps the descriptor open.
    let mut record = socket.record.lock();
    if let Some(head_start) = record.head_start.take_if(|head_start| is_over(head_start)) {
        head_start.end(socket.fd());
    }
    record.head_start.as_ref().map(|head_start| head_start.due)
}

/// Ends those that are over. Returns when to look again.
pub(crate) fn review(link: &mut Link, now: Time) -> Time {
    if now >= link.head_starts_due {
        link.head_starts_due = Time::NEVER;
        link.head_starts.retain(|socket| {
            let due =
                socket.upgrade().and_then(|socket| end_if(&socket, |it| it.due <= now && it.is_over(socket.fd(), now)));
            due.inspect(|due| link.head_starts_due = link.head_starts_due.min(*due)).is_some()
        });
    }
    link.head_starts_due
}

/// For when the process may not be there to end them.
pub(crate) fn end_all(link: &mut Link) {
    link.head_starts.drain(..).filter_map(|socket| socket.upgrade()).for_each(|socket| _ = end_if(&socket, |_| true));
}
