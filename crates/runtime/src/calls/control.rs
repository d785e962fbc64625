//! `epoll_ctl` for a socket.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_lane::ready;

use crate::entry::hand_back;
use crate::promotion::try_promotion_here;
use crate::runtime;
use crate::state::kernel_set::Operation;
use crate::state::place::Place;
use crate::state::registration::{Registration, State};
use crate::state::socket::{Epoll, Socket};

const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;

/// What the kernel lets go with `EPOLLEXCLUSIVE`.
const WITH_EXCLUSIVE: u32 =
    EXCLUSIVE | ready::ALWAYS | (libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLWAKEUP | libc::EPOLLET) as u32;

/// `epoll_ctl` on `epoll` for this socket's descriptor `fd`.
pub fn control(socket: &Arc<Socket>, epoll: &Arc<Epoll>, fd: RawFd, operation: Operation) -> Result<(), Errno> {
    if epoll.has_escaped() {
        hand_back(socket, Reason::UnusualEpoll);
    } else if matches!(socket.place.get(), Place::Lent(..)) {
        hand_back(socket, Reason::Forked);
    }
    let mut record = socket.record.lock();
    record.skipped = 0;
    let is_turn = || !socket.has_joined() || runtime::current().queue.is_callers_turn();
    if record.deferred && !matches!(operation, Operation::Add(_)) && is_turn() {
        // The application is about to say what the one-shot is to be, so what it was no longer matters.
        if let Some(entry) = record.position(epoll, fd).map(|at| &mut record.registrations[at])
            && entry.is_opaque()
        {
            epoll.kernel.tell(fd, Operation::Delete)?;
            entry.state = State::Spent;
        }
        record.deferred = false;
        let peer = record.ripe.take();
        drop(record);
        try_promotion_here(socket, peer);
        record = socket.record.lock();
    }
    let (position, outside) = (record.position(epoll, fd), record.outside);
    let Some(at) = position else {
        let state = match (operation, outside) {
            (Operation::Add(event), Some(_))
                if event.events & EXCLUSIVE != 0 && event.events & !WITH_EXCLUSIVE != 0 =>
            {
                return Err(Errno::INVAL);
            }
            (Operation::Add(event), Some(lanes)) => {
                socket.registered.store(true, SeqCst);
                State::Item(epoll.insert(socket.clone(), lanes, event, true))
            }
            (Operation::Modify(event), Some(_)) if event.events & EXCLUSIVE != 0 => return Err(Errno::INVAL),
            (_, Some(_)) => return Err(Errno::NOENT),
            (_, None) => epoll.kernel.tell(fd, operation).map(|()| State::Kernel)?,
        };
        if let Operation::Add(event) | Operation::Modify(event) = operation {
            record.registrations.push(Registration { epoll: epoll.clone(), fd, event, state });
        }
        return Ok(());
    };
    let entry = &mut record.registrations[at];
    match (operation, entry.state) {
        // Whether a one-shot has fired since a fork, and so has been left out of the set, only the parent knows.
        (_, State::Kernel) => match (epoll.kernel.tell(fd, operation), operation) {
            (Err(Errno::NOENT), Operation::Modify(event)) if entry.is_opaque() => {
                epoll.kernel.tell(fd, Operation::Add(event))?;
            }
            (outcome, _) => outcome?,
        },
        (Operation::Add(_), _) => return Err(Errno::EXIST),
        (Operation::Modify(event), _) if (event.events | entry.event.events) & EXCLUSIVE != 0 => {
            return Err(Errno::INVAL);
        }
        (Operation::Modify(event), State::Item(key)) => epoll.notify(key, u32::MAX, Some(event)),
        (Operation::Modify(event), State::Spent) => {
            match epoll.kernel.tell(fd, Operation::Add(event)) {
                Err(Errno::EXIST) => epoll.kernel.tell(fd, operation)?,
                outcome => outcome?,
            }
            entry.state = State::Kernel;
        }
        (Operation::Delete, State::Item(key)) => _ = epoll.remove(key),
        (Operation::Delete, State::Spent) => {}
    }
    match operation {
        Operation::Add(event) | Operation::Modify(event) => entry.event = event,
        Operation::Delete => _ = record.registrations.swap_remove(at),
    }
    Ok(())
}
