//! Takes on the members of groups and their senders.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use sidelane_control::{LaneId, MOST_GROUPS, Notice, Reply};
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_linux::candidate::Bound;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::multicast::{Publication, Sources, Subscriber, membership};
use sidelane_linux::routing::LinkKind;
use sidelane_linux::{backlog, socket, subscribers};
use sidelane_xdp::Groups;
use sidelane_xdp::groups::{Channel, Reader};

use super::{QUESTIONS, Service};
use crate::client::ClientId;
use crate::error::Refused;
use crate::flows::{Cast, Place};
use crate::groups::{Judges, Member};

/// How long the kernel is spared datagrams after the agent was last heard of. It says so at every tick.
const LEASE: Duration = Duration::from_secs(1);
/// After listing sockets the agent rests this many times as long.
const REST: u32 = 4;

impl Service {
    /// Examines a UDP socket, which may have the filter of a member.
    pub(super) fn bound<'a>(&self, socket: &'a Foreign) -> Result<Bound<'a>, Refused> {
        let is_member = socket::cookie(socket.as_fd()).is_ok_and(|cookie| self.roll.get(cookie).is_some());
        Ok(Bound::examine(socket.as_fd(), self.host.namespace, is_member)?)
    }

    pub(super) fn subscribe(
        &mut self,
        id: ClientId,
        fd: &Foreign,
        groups: Option<Vec<IpAddr>>,
        (shared_latch, offered): (Option<u32>, &[LaneId]),
    ) -> Result<Reply, Refused> {
        if self.stopping {
            return Err(Reason::AgentGone.into());
        }
        let (socket, cookie) = (Subscriber::examine(self.bound(fd)?)?, cookie(fd)?);
        if self.roll.get(cookie).is_some() {
            return Err(Reason::InUse.into());
        }
        let candidates = candidates(&socket, groups, self.host.routing.indices()?)?;
        let index = self.first_interface(id, fd, candidates)?;
        // Any lane can be given copies, so that of its flows will do.
        let is_fit = |lane: &&LaneId| {
            self.clients[id].lanes.contains(lane) && (shared_latch.is_some() || lane.interface == index)
        };
        let lane = offered.iter().find(is_fit).copied();
        let link = self.link_for(id, index)?;
        let loaded = self.driver.demand().map(drop);
        self.prepender.prepare();
        self.interfaces.demand(&link, self.wish(Some(id), &link))?;
        // The program that is attached last runs first.
        loaded.and_then(|()| self.driver.demand_on(index))?;
        let Some(lane) = lane else { return Ok(Reply::NeedLane { interface: index }) };
        self.check_latch(lane, shared_latch, (id, socket.inode))?;
        let interface = self.interfaces.ready(lane.interface)?;
        let post = self.driver.post(lane, interface)?;
        let place = Place { lane, latch: shared_latch.map_or_else(|| interface.new_latch(true), Ok)? };
        let reader = Reader { cookie: cookie as u32, post, latch: place.latch as u16 };
        self.flows.occupy(place, (id, socket.inode));
        let joins = Default::default();
        self.roll.enrol(cookie, Member { client: id, place, reader, socket, joins, is_complete: false, cgroup: None });
        let filter = |groups: &mut Groups| {
            groups.tables.set_member(cookie, Some(reader))?;
            Ok(backlog::filter(fd.as_fd(), groups.member_filter()?)?)
        };
        self.driver.demand().and_then(filter).inspect_err(|_| self.expel(vec![cookie]))?;
        // Nobody else would take it off.
        (!self.clients[id].is_waiting()).then(|| backlog::unfilter(fd.as_fd()));
        Ok(Reply::Subscribed { interface: lane.interface, latch: place.latch, options: socket.options })
    }

    /// An interface on which the socket has joined one of the `candidates`, and that the client may use.
    fn first_interface(&mut self, id: ClientId, fd: &Foreign, candidates: Candidates) -> Result<u32, Refused> {
        let mut refused = Refused::from(Reason::NotJoined);
        for (group, index) in candidates.into_iter().flat_map(|(group, all)| all.into_iter().map(move |it| (group, it)))
        {
            match membership(fd.as_fd(), index, group).map(|_| self.link_for(id, index)) {
                Some(Ok(link)) if link.kind != LinkKind::Other => return Ok(index),
                Some(Ok(link)) => refused = Refused::new(Reason::NotEthernet, link.name),
                Some(Err(why)) => refused = why,
                None => {}
            }
        }
        Err(refused)
    }

    pub(super) fn regroup(
        &mut self,
        id: ClientId,
        fd: &Foreign,
        groups: Option<Vec<IpAddr>>,
    ) -> Result<Reply, Refused> {
        let cookie = cookie(fd)?;
        let member = self.roll.get(cookie).filter(|member| member.client == id).ok_or(Reason::PathChanged)?;
        let socket = Subscriber::examine(self.bound(fd)?)?;
        if (socket.bound, socket.device) != (member.socket.bound, member.socket.device) {
            return Err(Reason::PathChanged.into());
        }
        let own = Flow::new(Protocol::Udp, socket.bound, socket.bound);
        let cgroup =
            if member.is_complete { member.cgroup } else { self.host.policy.cgroup_of(&own, Some(socket.inode)) };
        let (are_all, indices) = (groups.is_none(), self.host.routing.indices()?);
        let joins = |(group, indices): (IpAddr, Vec<u32>)| -> (IpAddr, Vec<(u32, Sources)>) {
            (
                group,
                indices.into_iter().filter_map(|index| Some((index, membership(fd.as_fd(), index, group)?))).collect(),
            )
        };
        let joins = candidates(&socket, groups, indices)?.into_iter().map(joins).collect();
        self.roll.revise(cookie, (socket, cgroup), (joins, are_all), self.driver.demand()?);
        if self.flows.is_empty() && self.roll.len() == 1 {
            self.oversight.poll(&mut self.host, 0);
        }
        self.note_policy_change();
        self.arrange_groups();
        Ok(Reply::Done)
    }

    pub(super) fn unsubscribe(&mut self, id: ClientId, lane: LaneId, latch: u32) -> Reply {
        let is_its = |cookie: &u64| self.roll.get(*cookie).is_some_and(|member| member.client == id);
        self.expel(self.roll.with_latch(lane.interface, latch).filter(is_its).into_iter().collect());
        Reply::Done
    }

    /// Forgets the members with these cookies.
    pub(super) fn expel(&mut self, cookies: Vec<u64>) {
        let Some(groups) = self.driver.get().filter(|_| !cookies.is_empty()) else { return };
        let members: Vec<_> = cookies.into_iter().filter_map(|cookie| self.roll.remove(cookie, groups)).collect();
        self.arrange_groups();
        members.into_iter().for_each(|member| self.leave_place(member.place));
    }

    /// Has every audience made and judged anew.
    pub(super) fn review_groups(&mut self) {
        self.roll.doubt();
        self.arrange_groups();
    }

    fn arrange_groups(&mut self) {
        let Some(groups) = self.driver.get() else { return };
        let may_serve = |judges: &mut Judges<'_>, member: &Member, index| {
            let link = judges.host.routing.link(index).filter(|link| link.kind != LinkKind::Other);
            link.zip(self.clients.get(member.client)).is_some_and(|(link, client)| client.may_use(link, &self.named))
        };
        let judges = &mut Judges { host: &mut self.host, oversight: &mut self.oversight };
        let (interfaces, refused) = self.roll.arrange(groups, judges, may_serve);
        // The kernel carries an interface's groups until then.
        interfaces.into_iter().for_each(|interface| _ = self.driver.demand_on(interface));
        self.report_unfit(&refused);
        self.chores.census_is_owed = true;
    }

    /// Judges the sources that the ingress program has asked about.
    pub fn answer_questions(&mut self) {
        let judges = &mut Judges { host: &mut self.host, oversight: &mut self.oversight };
        let refused = self.driver.get().map(|groups| self.roll.answer(groups, judges));
        self.report_unfit(&refused.unwrap_or_default());
    }

    fn report_unfit(&mut self, channels: &[Channel]) {
        for (&Member { client, place: Place { lane, latch }, .. }, Refused(refusal)) in self.roll.unfit(channels) {
            if let Some(client) = self.clients.get_mut(client).filter(|client| !client.ignores_notices()) {
                client.notify(&Notice::Unfit { lane, latch, refusal: refusal.clone() });
            }
        }
    }

    pub(super) fn take_census(&mut self) {
        let start = Instant::now();
        if let Some(groups) = self.driver.get() {
            self.roll.take_census(groups, &mut self.host.subscribers);
            groups.watch.renew(LEASE);
        }
        (self.chores.census_is_owed, self.chores.census) = (false, Instant::now() + REST * start.elapsed());
    }

    /// Follows a change of the host's links, addresses or routes.
    pub(super) fn review_sources(&mut self) {
        self.driver.review(|index| self.host.routing.link(index).is_some());
        if let Some(groups) = self.driver.get()
            && let Ok(locals) = self.host.routing.local_addresses()
        {
            // The table has room for more addresses than a host can have in practice.
            let _ = groups.tables.set_locals(&locals);
            self.interfaces.count_change();
        }
        self.review_groups();
    }

    pub(super) fn hear_of_loading(&mut self, outcome: Result<(Box<Groups>, Option<String>), Refused>) {
        let listen = |(groups, blindness): (Box<Groups>, Option<String>)| {
            epoll::add(&*self.poller, &groups.tables, EventData::new_u64(QUESTIONS), EventFlags::IN)?;
            self.host.policy.trust(groups.program_ids());
            blindness.inspect(|why| self.log.say(format_args!("the kernel gets every group's datagrams too: {why}")));
            Ok(groups)
        };
        let outcome = outcome.and_then(listen);
        match outcome.inspect_err(|Refused(refusal)| self.log.say(format_args!("cannot serve groups: {refusal}"))) {
            Ok(groups) => {
                self.driver.note_loaded(Ok(groups));
                self.review_sources();
            }
            failed => self.driver.note_loaded(failed),
        }
    }

    pub(super) fn publish(
        &mut self,
        id: ClientId,
        socket: &Foreign,
        group: SocketAddr,
        index: Option<u32>,
        latch: Option<u32>,
        offered: &[LaneId],
    ) -> Result<Reply, Refused> {
        let Publication { association, interface, loops } =
            Publication::examine(self.bound(socket)?, group, index, &mut self.host.routing)?;
        self.take_on(id, association, Cast::Published { interface, loops }, latch, offered)
    }

    /// Refuses a sender whose datagrams this host would get a copy of. Otherwise gives the count of changes for which
    /// that holds in its lane, if it has one yet.
    pub(super) fn guard(
        &mut self,
        group: IpAddr,
        interface: u32,
        lane: Option<LaneId>,
    ) -> Result<Option<u32>, Refused> {
        self.driver.demand()?;
        if !self.driver.announces_joins() {
            return Err(Refused::new(Reason::SharedGroup, "before Linux 6.14 nothing tells of a join"));
        }
        let mut count = |lane| {
            let attached = self.interfaces.ready(interface)?;
            self.driver.post(lane, attached).map(|_| attached.changes())
        };
        let count = lane.map(&mut count).transpose()?;
        match subscribers::joined().is_ok_and(|joined| !joined.contains(&(interface, group))) {
            true => Ok(count),
            false => Err(Reason::SharedGroup.into()),
        }
    }
}

fn cookie(fd: &Foreign) -> Result<u64, Refused> {
    socket::cookie(fd.as_fd()).map_err(|_| Refused::misuse("the descriptor is not a socket"))
}

/// Groups, each with the interfaces on which a socket may have joined it.
type Candidates = BTreeMap<IpAddr, Vec<u32>>;

/// What to ask a socket about: the groups that are `named`, or else all that it can have joined to any effect.
fn candidates(socket: &Subscriber, named: Option<Vec<IpAddr>>, interfaces: &[u32]) -> Result<Candidates, Refused> {
    /// Beyond so many questions, it is quicker to read what the host has joined.
    const FEW: usize = 64;
    let bound = socket.bound.ip();
    // The kernel takes in no group of these scopes from a link.
    let is_local = |group: &IpAddr| matches!(group, IpAddr::V6(ip) if ip.octets()[1] & 0xf < 2);
    let matters =
        |group: &IpAddr| group.is_multicast() && !is_local(group) && (bound.is_unspecified() || *group == bound);
    let named = named.or((!bound.is_unspecified()).then(|| vec![bound]));
    if named.as_ref().is_some_and(|named| named.len() > MOST_GROUPS) {
        return Err(Refused::misuse("too many groups are named"));
    }
    let is_few = named.as_ref().is_some_and(|named| named.len() * interfaces.len() <= FEW);
    let start = |group: &IpAddr| (*group, if is_few { interfaces.to_vec() } else { Vec::new() });
    let mut candidates: Candidates = named.iter().flatten().filter(|group| matters(group)).map(start).collect();
    if !is_few {
        for (interface, group) in subscribers::joined().map_err(|error| Refused::new(Reason::NotJoined, error))? {
            if matters(&group) && (named.is_none() || candidates.contains_key(&group)) {
                candidates.entry(group).or_default().push(interface);
            }
        }
    }
    Ok(candidates)
}
