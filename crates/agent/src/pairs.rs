//! The pipes between the ends of local flows, and the ends that have asked for one.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use sidelane_flow::{Flow, Reason};
use sidelane_linux::foreign::{Foreign, drop_aside};
use sidelane_linux::{repair, socket};
use sidelane_ring::pipe::{Flush, Latch, Pipe, Way};

use crate::client::socket_pair;
use crate::error::Refused;
use crate::process::has_room_for;

/// Each takes one of the agent's mappings, of which the kernel allows 65,530 by default.
const MOST_PAIRS: usize = 16_384;
const MOST_WISHES: usize = 65_536;
/// How long an end's wish holds. One that still has it asks again before then.
const WISH_LASTS: Duration = Duration::from_secs(3);

/// One end of a flow.
pub(crate) struct End {
    pub flow: Flow,
    pub inode: u64,
    pub held: Held,
}

/// What the agent keeps for an end.
pub(crate) enum Held {
    /// Its socket, and its [`syn`](sidelane_linux::socket::Progress::syn).
    Connection(Foreign, u64),
    /// The files of its own latch and of its peer's.
    Latches([Arc<OwnedFd>; 2]),
}

struct Pair {
    pipe: Pipe,
    /// In the order of their coming.
    ends: Vec<End>,
    /// The pipe's file and the second end's bell, until that has come.
    kept: Option<[OwnedFd; 2]>,
}

struct Wish {
    made: Instant,
    inode: u64,
    is_deaf: bool,
}

#[derive(Default)]
pub(crate) struct Pairs {
    /// By the flow of the first end.
    pairs: HashMap<Flow, Pair>,
    wishes: HashMap<Flow, Wish>,
    /// By the inode of their sockets.
    latches: HashMap<u64, Weak<OwnedFd>>,
}

impl Pairs {
    /// Gives the inode of the other end of `flow` if that has asked for a pipe, and otherwise notes that this one has.
    ///
    /// No descriptor is kept for that, so a socket with a plain peer closes as ever.
    pub fn wish(&mut self, flow: Flow, (inode, is_deaf): (u64, bool), now: Instant) -> Result<u64, Reason> {
        let peer = flow.reversed();
        let wish = self.wishes.get(&peer).filter(|wish| now < wish.made + WISH_LASTS).map(|wish| wish.inode);
        if let Some(inode) = self.pairs.get(&peer).map(|pair| pair.ends[0].inode).or(wish).filter(|_| flow != peer) {
            return Ok(inode);
        }
        if self.wishes.len() >= MOST_WISHES {
            self.wishes.clear();
        }
        self.wishes.insert(flow, Wish { made: now, inode, is_deaf });
        Err(Reason::PlainPeer)
    }

    /// Whether the end of `flow` has lately asked for a pipe that it would only write to.
    pub fn is_deaf(&self, flow: &Flow) -> bool {
        self.wishes.get(flow).is_some_and(|wish| wish.is_deaf && wish.made.elapsed() < WISH_LASTS)
    }

    /// Whether the end that waits in the pipe of `flow` is not the peer of the socket with this `inode`. Either address
    /// may have gone to another socket.
    pub fn is_stale(&self, flow: &Flow, inode: u64) -> bool {
        self.pairs.get(flow).is_some_and(|pair| match &pair.ends[0].held {
            Held::Connection(fd, _) => {
                socket::connection(fd.as_fd()) != Some(*flow)
                    || !socket::progress(fd.as_fd()).is_ok_and(|it| it.established)
            }
            Held::Latches([_, awaited]) => {
                self.latches.get(&inode).is_none_or(|it| it.as_ptr() != Arc::as_ptr(awaited))
            }
        })
    }

    /// The file of the latch of the UDP socket with this `inode`.
    pub fn latch(&mut self, inode: u64) -> Result<Arc<OwnedFd>, Refused> {
        if let Some(known) = self.latches.get(&inode).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let new = sidelane_xdp::shared_array(Latch::BYTES).map_err(|error| Refused::new(Reason::NoMemory, error))?;
        let new = Arc::new(new);
        self.latches.retain(|_, latch| latch.strong_count() > 0);
        self.latches.insert(inode, Arc::downgrade(&new));
        Ok(new)
    }

    /// Takes in an end whose [wish](Self::wish) is met. Returns whether it is the second, the pipe's file and its bell.
    pub fn join(&mut self, end: End) -> Result<(bool, [OwnedFd; 2]), Refused> {
        let (flow, peer) = (end.flow, end.flow.reversed());
        let joined = if let Some(pair) = self.pairs.get_mut(&peer) {
            // One of the two has opened a connection, so otherwise a count is wrong.
            let is_miscounted = [&pair.ends[0], &end].iter().all(|end| matches!(end.held, Held::Connection(_, 0)));
            let kept = pair.kept.take_if(|_| !is_miscounted).ok_or(Reason::Loss)?;
            pair.ends.push(end);
            (true, kept)
        } else {
            let (pair, given) = self.open(end)?;
            self.pairs.insert(flow, pair);
            (false, given)
        };
        self.wishes.remove(&peer);
        self.wishes.remove(&flow);
        Ok(joined)
    }

    fn open(&self, first: End) -> Result<(Pair, [OwnedFd; 2]), Refused> {
        if self.pairs.len() >= MOST_PAIRS {
            return Err(Reason::TooManyFlows.into());
        }
        let (file, (firsts, seconds)) = (Pipe::create()?, socket_pair()?);
        [&firsts, &seconds].into_iter().for_each(|bell| socket::refuse_descriptors(bell.as_fd()));
        let copy = rustix::io::fcntl_dupfd_cloexec(&file, 0)?;
        if !has_room_for(&copy) {
            return Err(Refused::new(Reason::NoDescriptors, "in the agent"));
        }
        let pipe = Pipe::map(file.as_fd()).map_err(|error| Refused::new(error.reason(), error))?;
        Ok((Pair { pipe, ends: vec![first], kept: Some([file, seconds]) }, [copy, firsts]))
    }

    /// Ends the pipe of either end's `flow`. Each end of a connection is given what the other has not read, as if it had
    /// been written there. So from now on the kernel tells both all that it would have.
    pub fn part(&mut self, flow: &Flow) {
        let Some(Pair { pipe, ends, kept }) = self.pairs.remove(flow).or_else(|| self.pairs.remove(&flow.reversed()))
        else {
            return;
        };
        let ways = [false, true].map(|is_second| pipe.way(is_second));
        _ = ways.map(Way::close);
        for (end, way) in ends.iter().zip(ways) {
            let Held::Connection(socket, _) = &end.held else { continue };
            let bytes = way.take_unread();
            way.note(Flush::Begun);
            if !bytes.is_empty() && repair::force_send(socket.as_fd(), &bytes).is_err() {
                // A reset, so that the loss cannot pass for the end of the stream.
                let _ = rustix::net::connect_unspec(socket);
            }
            way.note(Flush::Assured);
        }
        // The first end may have passed a descriptor to the bell.
        kept.into_iter().for_each(drop_aside);
    }
}
