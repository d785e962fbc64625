//! Gives local flows their pipes, and ends those.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::io::fcntl_dupfd_cloexec;
use sidelane_control::{Notice, Reply};
use sidelane_flow::{Flow, Path, Protocol, Reason};
use sidelane_linux::candidate::{Association, Bound, Connection};
use sidelane_linux::foreign::Foreign;
use sidelane_linux::routing::{LOOPBACK, Query, Route};
use sidelane_linux::socket::progress;
use sidelane_linux::{backlog, filters};

use super::Service;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Kind, Promoted, Tracked, Way};
use crate::pairs::{End, Held};
use crate::process::has_room_for;

/// An end whose peer has asked for a pipe too, and whose flow may have one.
struct Matched {
    flow: Flow,
    inode: u64,
    peers_inode: u64,
    way: Way,
    tracked: Option<Tracked>,
}

impl Service {
    pub(super) fn pipe(&mut self, id: ClientId, socket: Foreign, granted: &mut Vec<OwnedFd>) -> Result<Reply, Refused> {
        let Connection { flow, query, options, .. } =
            Connection::examine_for_pipe(socket.as_fd(), self.host.namespace)?;
        if options.timestamps.any() {
            return Err(Refused::new(Reason::Loopback, "timestamps"));
        }
        let matched = self.match_end(id, &socket, (query, None), false)?;
        let syn = progress(socket.as_fd()).ok().and_then(|progress| progress.syn()).ok_or(Reason::Loss)?;
        let is_second = self.join_pair(id, &matched, Held::Connection(socket, syn), granted)?;
        Ok(Reply::Piped { flow, is_second, syn, options })
    }

    pub(super) fn pipe_datagrams(
        &mut self,
        id: ClientId,
        socket: &Foreign,
        (remote, is_filtered, sends): (SocketAddr, bool, bool),
        granted: &mut Vec<OwnedFd>,
    ) -> Result<Reply, Refused> {
        let bound = Bound::examine(socket.as_fd(), self.host.namespace, is_filtered)?;
        let Association { query, options, receives, shares_port, .. } = Association::examine(bound, remote)?;
        let obstacles = [
            // Nothing would tell a pipe when the kernel begins to choose another socket.
            (shares_port, "SO_REUSEADDR or SO_REUSEPORT"),
            (options.timestamps.any(), "timestamps"),
            (!receives, "another peer"),
        ];
        let deafness = obstacles.into_iter().find_map(|(holds, what)| holds.then_some(what));
        let early = self.host.local_way(&query)?;
        let is_heard = sends && !self.pairs.is_deaf(&early.0.flow.reversed());
        if let Some(what) = deafness.filter(|_| !is_heard).or((query.device != 0).then_some("SO_BINDTODEVICE")) {
            return Err(Refused::new(Reason::Loopback, what));
        }
        let matched = self.match_end(id, socket, (query, Some(early)), deafness.is_some())?;
        let latches = [self.pairs.latch(matched.inode)?, self.pairs.latch(matched.peers_inode)?];
        let copies = [fcntl_dupfd_cloexec(&latches[0], 0)?, fcntl_dupfd_cloexec(&latches[1], 0)?];
        let filter = (!is_filtered).then(|| filters::counting(latches[0].as_fd())).transpose();
        let filter = filter.map_err(|error| Refused::new(Reason::NoMemory, error))?;
        let (flow, mut fds) = (matched.flow, Vec::new());
        let is_second = self.join_pair(id, &matched, Held::Latches(latches), &mut fds)?;
        filter.map(|it| backlog::filter(socket.as_fd(), it.as_fd())).transpose().inspect_err(|_| self.part(&flow))?;
        // A client that has given up waiting has looked for the filter already.
        if !self.clients[id].is_waiting() {
            backlog::unfilter(socket.as_fd());
        }
        granted.extend(fds.into_iter().chain(copies));
        let (interface, reads) = (self.host.routing.owner_of(flow.local().ip()), deafness.is_none());
        Ok(Reply::PipedDatagrams { flow, is_second, path: matched.way.path, interface, reads, options })
    }

    /// A connection's route is looked up only once it matters, as its peer is most often plain.
    fn match_end(
        &mut self,
        id: ClientId,
        socket: &Foreign,
        (query, early): (Query, Option<(Route, Path)>),
        is_deaf: bool,
    ) -> Result<Matched, Refused> {
        let flow = early.map_or(query.flow, |(route, _)| route.flow);
        self.check_capacity()?;
        if self.flows.get(&flow).is_some() {
            return Err(Reason::InUse.into());
        }
        if !has_room_for(socket) {
            return Err(Refused::new(Reason::NoDescriptors, "in the agent"));
        }
        let link = self.host.routing.link(LOOPBACK).ok_or(Reason::LoopbackDown)?;
        if self.clients[id].excluded.contains(&link.name) {
            return Err(Refused::new(Reason::InterfaceExcluded, &link.name));
        }
        let inode = rustix::fs::fstat(socket)?.st_ino;
        if self.pairs.is_stale(&flow.reversed(), inode) {
            self.part(&flow);
        }
        let peers_inode = self.pairs.wish(flow, (inode, is_deaf), Instant::now())?;
        let (route, path) = early.map_or_else(|| self.host.local_way(&query), Ok)?;
        let udp_inode = early.and(Some(inode));
        let (tracked, cgroup) = (self.track(&flow)?, self.host.policy.cgroup_of(&flow, udp_inode));
        let way = Way { query, cast: Cast::Unicast, neighbour: route.neighbour, path, cgroup };
        self.oversight.check(&mut self.host, &flow, &way, tracked)?;
        Ok(Matched { flow, inode, peers_inode, way, tracked })
    }

    /// Returns whether the end is its pipe's second.
    fn join_pair(&mut self, id: ClientId, end: &Matched, held: Held, fds: &mut Vec<OwnedFd>) -> Result<bool, Refused> {
        let Matched { flow, inode, way, tracked, .. } = *end;
        let latch = if let Held::Latches([own, _]) = &held { Some(own.clone()) } else { None };
        let (is_second, given) = self.pairs.join(End { flow, inode, held })?;
        let kind = Kind::Piped { inode, _latch: latch };
        self.flows.insert(flow, Promoted { client: id, place: None, way, tracked, recalled: false, kind });
        fds.extend(given);
        Ok(is_second)
    }

    /// Whoever holds the socket may ask, as the child of a client that has died does.
    pub(super) fn unpipe(&mut self, socket: &Foreign) -> Result<Reply, Refused> {
        rustix::net::sockopt::socket_type(socket).map_err(|_| Refused::misuse("the descriptor is not a socket"))?;
        let sought = rustix::fs::fstat(socket)?.st_ino;
        let flows = self.flows.select(|it| matches!(it.kind, Kind::Piped { inode, .. } if inode == sought));
        flows.iter().for_each(|flow| self.part(flow));
        Ok(Reply::Done)
    }

    pub(super) fn leave_pipe(&mut self, id: ClientId, flow: &Flow) -> Reply {
        if self.piping_client(flow) == Some(id) {
            self.part(flow);
        }
        Reply::Done
    }

    /// Ends the pipes of a client that has gone.
    pub(super) fn part_from(&mut self, id: ClientId) {
        let flows = self.flows.select(|it| it.client == id && matches!(it.kind, Kind::Piped { .. }));
        flows.iter().for_each(|flow| self.part(flow));
    }

    fn piping_client(&self, flow: &Flow) -> Option<ClientId> {
        self.flows.get(flow).filter(|it| matches!(it.kind, Kind::Piped { .. })).map(|it| it.client)
    }

    fn part(&mut self, flow: &Flow) {
        let peer = flow.reversed();
        self.forget_end(flow);
        match self.piping_client(&peer) {
            // It has its filter until it has heard.
            Some(client) if flow.protocol() == Protocol::Udp => {
                self.clients[client].notify(&Notice::HandBack { flows: vec![peer], reason: Reason::Unpiped });
            }
            _ => self.forget_end(&peer),
        }
        self.pairs.part(flow);
    }

    fn forget_end(&mut self, flow: &Flow) {
        if let Some(tracked) = self.piping_client(flow).and_then(|client| self.flows.remove(flow, client)?.tracked) {
            self.host.conntrack.refresh(flow, &tracked.entry);
        }
    }
}
