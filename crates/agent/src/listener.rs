//! The listening socket, and who is let in.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, accept_with, bind, listen, socket_with};
use sidelane_control::{ADDRESS, Channel, Reply};
use sidelane_flow::Reason;
use sidelane_linux::foreign::{Credentials, drop_aside};

use crate::error::{Doing, Error};
use crate::process::has_room_for;

/// The most connections taken in one turn of the event loop.
const BATCH: usize = 32;

/// A refused connection stays open for a while, so that its hello does not fail before its answer is read.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
const MOST_REFUSED: usize = 8;

/// What became of the connections that waited.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// Each with its process, if we can see that.
    pub admitted: Vec<(OwnedFd, Option<u32>)>,
    /// Whether more may wait. The socket is not readable anew for those.
    pub more: bool,
}

pub(crate) struct Listener {
    socket: OwnedFd,
    users: Vec<u32>,
    groups: Vec<u32>,
    /// Nothing is ever read from these.
    refused: VecDeque<(Instant, Channel)>,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Listener {
    pub fn open(mut users: Vec<u32>, groups: Vec<u32>) -> Result<Self, Error> {
        const ACTION: &str = "listen for clients";
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).doing(ACTION)?;
        match bind(&socket, &SocketAddrUnix::new_abstract_name(ADDRESS).doing(ACTION)?) {
            Err(Errno::ADDRINUSE) => return Err(Error::AlreadyRunning),
            bound => bound.and_then(|()| listen(&socket, i32::MAX)).doing(ACTION)?,
        }
        users.extend([0, rustix::process::geteuid().as_raw()]);
        Ok(Self { socket, users, groups, refused: VecDeque::new() })
    }

    pub fn accept(&mut self, now: Instant) -> Arrivals {
        let mut admitted = Vec::new();
        for _ in 0..BATCH {
            let socket = match accept_with(&self.socket, SocketFlags::CLOEXEC) {
                Ok(socket) => socket,
                Err(errno) => return Arrivals { admitted, more: errno != Errno::AGAIN },
            };
            match Credentials::of_peer(socket.as_fd()).ok().filter(|peer| self.admits(peer)) {
                None => self.refuse(socket, Reason::NotAdmitted, now),
                Some(_) if !has_room_for(&socket) => self.refuse(socket, Reason::NoDescriptors, now),
                Some(peer) => admitted.push((socket, peer.process)),
            }
        }
        Arrivals { admitted, more: true }
    }

    fn admits(&self, peer: &Credentials) -> bool {
        self.users.contains(&peer.user) || peer.groups.iter().any(|group| self.groups.contains(group))
    }

    fn refuse(&mut self, socket: OwnedFd, reason: Reason, now: Instant) {
        let mut channel = Channel::new(socket);
        // It fails only if the stranger has gone.
        let _ = channel.send(&Reply::Refused(reason.into()), &[]);
        self.refused.push_back((now + REFUSAL_TIME, channel));
        if self.refused.len() > MOST_REFUSED {
            // Descriptors that were sent on it close with it.
            drop_aside(self.refused.drain(..MOST_REFUSED / 2).collect::<Vec<_>>());
        }
    }

    /// Hangs up on those who were refused a while ago. Returns when to call again.
    pub fn tend(&mut self, now: Instant) -> Option<Instant> {
        if self.refused.back().is_some_and(|(until, _)| *until <= now) {
            drop_aside(std::mem::take(&mut self.refused));
        }
        self.refused.back().map(|(until, _)| *until)
    }
}
