//! Gives local connections their pipes, and ends those.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use sidelane_control::Reply;
use sidelane_flow::{Flow, Reason};
use sidelane_linux::candidate::Connection;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::routing::{LOOPBACK, Neighbour};
use sidelane_linux::socket::progress;

use super::Service;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Kind, Promoted, Way};
use crate::pairs::End;
use crate::process::has_room_for;

impl Service {
    pub(super) fn pipe(&mut self, id: ClientId, socket: Foreign, granted: &mut Vec<OwnedFd>) -> Result<Reply, Refused> {
        let Connection { flow, query, options, .. } = Connection::examine(socket.as_fd(), self.host.namespace)?;
        if options.timestamps.any() {
            return Err(Refused::new(Reason::UnusualOption, "timestamps on a local connection"));
        }
        self.check_capacity()?;
        if self.flows.get(&flow).is_some() {
            return Err(Reason::InUse.into());
        }
        if !has_room_for(&socket) {
            return Err(Refused::new(Reason::NoDescriptors, "in the agent"));
        }
        let link = self.host.routing.link(LOOPBACK).ok_or(Reason::LoopbackDown)?;
        if self.clients[id].excluded.contains(&link.name) {
            return Err(Refused::new(Reason::InterfaceExcluded, &link.name));
        }
        if self.pairs.is_stale(&flow.reversed()) {
            self.part(&flow);
        }
        self.pairs.wish(flow, Instant::now())?;
        let path = self.host.local_path(&query)?;
        let (tracked, cgroup) = (self.track(&flow)?, self.host.policy.cgroup_of(&flow, None));
        let neighbour = Neighbour { interface: LOOPBACK, address: flow.remote().ip() };
        let way = Way { query, cast: Cast::Unicast, neighbour, path, cgroup };
        self.oversight.check(&mut self.host, &flow, &way, tracked)?;

        let syn = progress(socket.as_fd()).ok().and_then(|progress| progress.syn()).ok_or(Reason::Loss)?;
        let inode = rustix::fs::fstat(&socket)?.st_ino;
        let (is_second, fds) = self.pairs.join(End { flow, socket, inode, syn })?;
        let promoted = Promoted { client: id, place: None, way, tracked, recalled: false, kind: Kind::Piped };
        self.flows.insert(flow, promoted);
        granted.extend(fds);
        Ok(Reply::Piped { flow, is_second, syn, options })
    }

    /// Whoever holds the socket may ask, as the child of a client that has died does.
    pub(super) fn unpipe(&mut self, socket: &Foreign) -> Result<Reply, Refused> {
        rustix::net::sockopt::socket_type(socket).map_err(|_| Refused::misuse("the descriptor is not a socket"))?;
        self.pairs.flow_of(rustix::fs::fstat(socket)?.st_ino).inspect(|flow| self.part(flow));
        Ok(Reply::Done)
    }

    pub(super) fn leave_pipe(&mut self, id: ClientId, flow: &Flow) -> Reply {
        if self.flows.get(flow).is_some_and(|promoted| promoted.client == id) {
            self.part(flow);
        }
        Reply::Done
    }

    /// Ends the pipes of a client that has gone.
    pub(super) fn part_from(&mut self, id: ClientId) {
        let flows = self.flows.select(|promoted| promoted.client == id && matches!(promoted.kind, Kind::Piped));
        flows.iter().for_each(|flow| self.part(flow));
    }

    fn part(&mut self, flow: &Flow) {
        for flow in [*flow, flow.reversed()] {
            let client = self.flows.get(&flow).filter(|it| matches!(it.kind, Kind::Piped)).map(|it| it.client);
            if let Some(tracked) = client.and_then(|client| self.flows.remove(&flow, client)?.tracked) {
                self.host.conntrack.refresh(&flow, &tracked.entry);
            }
        }
        self.pairs.part(flow);
    }
}
