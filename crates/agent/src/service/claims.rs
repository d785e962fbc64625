//! Gives lanes what no kernel socket carries: whole ports, classes of frames, and the paths to send by.
//!
//! Admission lets a client read and send any frame. Taking frames away from the host is more, so it is limited here.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, getsockname, socket_with};
use sidelane_control::{Denial, LaneId, Reply};
use sidelane_flow::{Flow, Path, Protocol, Reason};
use sidelane_linux::routing::Query;
use sidelane_ring::Class;

use super::Service;
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Kind, Promoted, Reservation, Way};
use crate::process::has_room_for;

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

impl Service {
    pub(super) fn capture(&mut self, id: ClientId, lane: LaneId, class: Class) -> Result<Reply, Refused> {
        self.check_lane(id, lane)?;
        if !is_experimental(class) && !self.clients[id].is_privileged() {
            return Ok(Reply::Denied(Denial::Privilege));
        }
        let is_granted = self.interfaces.ready(lane.interface)?.capture(class, lane.number)?;
        Ok(if is_granted { Reply::Done } else { Reply::Denied(Denial::Taken) })
    }

    pub(super) fn describe(&mut self, id: ClientId, lane: LaneId) -> Result<Reply, Refused> {
        self.check_lane(id, lane)?;
        let link = self.host.routing.link(lane.interface).ok_or(Reason::NoInterface)?;
        let mtu = link.mtu.try_into().unwrap_or(u16::MAX);
        Ok(Reply::Path(Path { interface: link.index, source: link.address(), next_hop: [0xff; 6], mtu }))
    }

    /// The agent binds the port itself, without `SO_REUSEADDR`: a client's socket could share it with others.
    pub(super) fn reserve(
        &mut self,
        id: ClientId,
        lane: LaneId,
        (protocol, local): (Protocol, SocketAddr),
        raw: bool,
        granted: &mut Vec<OwnedFd>,
    ) -> Result<Reply, Refused> {
        self.check_lane(id, lane)?;
        let local = SocketAddr::new(local.ip().to_canonical(), local.port());
        if (1..FIRST_UNPRIVILEGED_PORT).contains(&local.port()) && !self.clients[id].is_privileged() {
            return Ok(Reply::Denied(Denial::Privilege));
        }
        // A wildcard would also take the packets that this host only routes.
        if local.ip().is_unspecified() || !self.host.routing.is_local(local.ip()) {
            return Ok(Reply::Denied(Denial::Address));
        }
        let (socket, local) = match bound_socket(protocol, local) {
            Err(Errno::ADDRINUSE) => return Ok(Reply::Denied(Denial::Taken)),
            Err(Errno::ADDRNOTAVAIL | Errno::INVAL) => return Ok(Reply::Denied(Denial::Address)),
            outcome => outcome?,
        };
        if !has_room_for(&socket) {
            return Err(Refused::new(Reason::NoDescriptors, "in the agent"));
        }
        let port = any_peer(protocol, local);
        if self.reservations.contains_key(&port) {
            return Ok(Reply::Denied(Denial::Taken));
        }
        let raw = raw || protocol == Protocol::Tcp;
        let copy = (!raw).then(|| rustix::io::fcntl_dupfd_cloexec(socket.as_fd(), 3)).transpose()?;
        let interface = self.interfaces.ready(lane.interface)?;
        let latch = interface.new_latch(false)?;
        interface.steer_port(&port, lane.number, latch, raw).inspect_err(|_| interface.free_latch(latch))?;
        self.reservations.insert(port, Reservation { lane, latch, _socket: socket.into() });
        granted.extend(copy);
        Ok(Reply::Reserved { local, latch })
    }

    pub(super) fn release(&mut self, id: ClientId, protocol: Protocol, local: SocketAddr) -> Reply {
        let port = any_peer(protocol, local);
        if self.has_reserved(id, &port)
            && let Some(reservation) = self.reservations.remove(&port)
        {
            self.end_reservation(&port, &reservation);
        }
        Reply::Done
    }

    /// Ends the reservations and the memberships of the lanes that are about to close.
    pub(super) fn release_lanes(&mut self, is_closing: impl Fn(LaneId) -> bool) {
        self.expel(self.roll.select(|member| is_closing(member.place.lane)));
        self.driver.close_posts(&is_closing);
        let ended: Vec<_> = self.reservations.extract_if(|_, reservation| is_closing(reservation.lane)).collect();
        ended.iter().for_each(|(port, reservation)| self.end_reservation(port, reservation));
    }

    fn end_reservation(&mut self, port: &Flow, reservation: &Reservation) {
        if let Some(interface) = self.interfaces.get(reservation.lane.interface) {
            interface.unsteer(port);
            interface.free_latch(reservation.latch);
        }
    }

    pub(super) fn route(&mut self, id: ClientId, flow: Flow) -> Result<Reply, Refused> {
        let port = any_peer(flow.protocol(), flow.local());
        if !self.has_reserved(id, &port) {
            return Err(Refused::misuse("this client has reserved no such port"));
        }
        match self.flows.get(&flow) {
            None if self.flows.is_full() => return Err(Reason::TooManyFlows.into()),
            Some(known) if known.client != id || !matches!(known.kind, Kind::Routed) => {
                return Err(Reason::InUse.into());
            }
            _ => {}
        }
        let query = Query { flow, user: self.clients[id].user, mark: 0, traffic_class: 0, device: 0 };
        let (lane, to) = (self.reservations[&port].lane, flow.remote().ip());
        let cast =
            if to.is_multicast() { Cast::Published { interface: lane.interface, loops: true } } else { Cast::Unicast };
        let (route, path) = self.host.way(&query, cast).inspect_err(|Refused(refusal)| {
            // The kernel has sent this peer nothing, so it has had no cause to look for the next hop.
            if refusal.reason == Reason::NoNeighbour
                && let Ok(route) = self.host.routing.route(&query)
            {
                self.host.routing.seek_neighbour(route.neighbour);
            }
        })?;
        if path.interface != lane.interface {
            return Err(Reason::InterfaceExcluded.into());
        }
        let guard = if to.is_multicast() { self.guard(to, lane.interface, Some(lane))? } else { None };
        let way = Way { query, cast, neighbour: route.neighbour, path, cgroup: None };
        let routed = Promoted { client: id, place: None, way, tracked: None, recalled: false, kind: Kind::Routed };
        self.flows.insert(flow, routed);
        self.interfaces.wish_rule(path.interface, &flow, true);
        Ok(guard.map_or(Reply::Path(path), |guard| Reply::GroupPath(path, guard)))
    }

    pub(super) fn unroute(&mut self, id: ClientId, flows: &[Flow]) -> Reply {
        for flow in flows {
            if self.flows.get(flow).is_some_and(|known| matches!(known.kind, Kind::Routed))
                && let Some(routed) = self.flows.remove(flow, id)
            {
                self.interfaces.wish_rule(routed.way.path.interface, flow, false);
            }
        }
        Reply::Done
    }

    fn has_reserved(&self, id: ClientId, port: &Flow) -> bool {
        self.reservations.get(port).is_some_and(|reservation| self.clients[id].lanes.contains(&reservation.lane))
    }

    fn check_lane(&self, id: ClientId, lane: LaneId) -> Result<(), Refused> {
        if self.stopping {
            return Err(Reason::AgentGone.into());
        }
        if self.clients[id].lanes.contains(&lane) {
            Ok(())
        } else {
            Err(Refused::misuse("the lane is not this client's"))
        }
    }
}

/// Whether the number is set aside for experiments, by IEEE 802 or RFC 3692, so that the host has no use for it.
fn is_experimental(class: Class) -> bool {
    matches!(class, Class::EtherType(0x88b5 | 0x88b6) | Class::Protocol(253 | 254))
}

/// The flow that stands for a whole port in the steering map.
fn any_peer(protocol: Protocol, local: SocketAddr) -> Flow {
    let anyone: IpAddr =
        if local.ip().to_canonical().is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    Flow::new(protocol, local, SocketAddr::new(anyone, 0))
}

fn bound_socket(protocol: Protocol, local: SocketAddr) -> Result<(OwnedFd, SocketAddr), Errno> {
    let family = if local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let kind = if protocol == Protocol::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
    let socket = socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    bind(&socket, &local)?;
    let local = getsockname(&socket)?.try_into()?;
    Ok((socket, local))
}
