//! The pipes between local connections' ends, and the ends that have asked for one.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use sidelane_flow::{Flow, Reason};
use sidelane_linux::foreign::{Foreign, drop_aside};
use sidelane_linux::{repair, socket};
use sidelane_ring::pipe::{Flush, Pipe};

use crate::client::socket_pair;
use crate::error::Refused;
use crate::process::has_room_for;

/// Each takes one of the agent's mappings, of which the kernel allows 65,530 by default.
const MOST_PAIRS: usize = 16_384;
const MOST_WISHES: usize = 65_536;
/// How long an end's wish holds. One that still has it asks again before then.
const WISH_LASTS: Duration = Duration::from_secs(3);

/// One end of a connection.
pub(crate) struct End {
    pub flow: Flow,
    pub socket: Foreign,
    pub inode: u64,
    /// See [`sidelane_linux::socket::Progress::syn`].
    pub syn: u64,
}

struct Pair {
    pipe: Pipe,
    /// In the order of their coming.
    ends: Vec<End>,
    /// The pipe's file and the second end's bell, until that has come.
    kept: Option<[OwnedFd; 2]>,
}

#[derive(Default)]
pub(crate) struct Pairs {
    /// By the flow of the first end.
    pairs: HashMap<Flow, Pair>,
    /// The flow of each end's socket, by its inode.
    flows: HashMap<u64, Flow>,
    wishes: HashMap<Flow, Instant>,
}

impl Pairs {
    /// Succeeds if the other end of `flow` has asked for a pipe, and otherwise notes that this one has.
    ///
    /// No descriptor is kept for that, so a connection with a plain peer closes as ever.
    pub fn wish(&mut self, flow: Flow, now: Instant) -> Result<(), Reason> {
        let peer = flow.reversed();
        let has_wish = self.wishes.get(&peer).is_some_and(|then| now < *then + WISH_LASTS);
        if flow != peer && (has_wish || self.pairs.contains_key(&peer)) {
            return Ok(());
        }
        if self.wishes.len() >= MOST_WISHES {
            self.wishes.clear();
        }
        self.wishes.insert(flow, now);
        Err(Reason::PlainPeer)
    }

    /// Whether the end that waits in the pipe of `flow` has lost that connection. Another may have its addresses now.
    pub fn is_stale(&self, flow: &Flow) -> bool {
        let first = self.pairs.get(flow).map(|pair| pair.ends[0].socket.as_fd());
        let is_live = |fd| socket::connection(fd) == Some(*flow) && socket::progress(fd).is_ok_and(|it| it.established);
        first.is_some_and(|fd| !is_live(fd))
    }

    /// Takes in an end whose [wish](Self::wish) is met. Returns whether it is the second, the pipe's file and its bell.
    pub fn join(&mut self, end: End) -> Result<(bool, [OwnedFd; 2]), Refused> {
        let (flow, inode, peer) = (end.flow, end.inode, end.flow.reversed());
        let joined = if let Some(pair) = self.pairs.get_mut(&peer) {
            // One of the two has opened the connection, so otherwise a count is wrong.
            let kept = pair.kept.take_if(|_| pair.ends[0].syn + end.syn > 0).ok_or(Reason::Loss)?;
            pair.ends.push(end);
            (true, kept)
        } else {
            let (pair, given) = self.open(end)?;
            self.pairs.insert(flow, pair);
            (false, given)
        };
        self.wishes.remove(&peer);
        self.wishes.remove(&flow);
        self.flows.insert(inode, flow);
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

    pub fn flow_of(&self, inode: u64) -> Option<Flow> {
        self.flows.get(&inode).copied()
    }

    /// Ends the pipe of either end's `flow`. Each end's socket is given what the other has not read, as if it had been
    /// written there. So from now on the kernel tells both all that it would have.
    pub fn part(&mut self, flow: &Flow) {
        let Some(Pair { pipe, ends, kept }) = self.pairs.remove(flow).or_else(|| self.pairs.remove(&flow.reversed()))
        else {
            return;
        };
        let unread = [false, true].map(|is_second| (pipe.way(is_second), pipe.way(is_second).take_unread()));
        for (end, (way, bytes)) in ends.iter().zip(unread) {
            way.note(Flush::Begun);
            if !bytes.is_empty() && repair::force_send(end.socket.as_fd(), &bytes).is_err() {
                // A reset, so that the loss cannot pass for the end of the stream.
                let _ = rustix::net::connect_unspec(&end.socket);
            }
            way.note(Flush::Assured);
            self.flows.remove(&end.inode);
        }
        // The first end may have passed a descriptor to the bell.
        kept.into_iter().for_each(drop_aside);
    }
}
