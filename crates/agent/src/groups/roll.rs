//! The members and the feeds of each port.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

use sidelane_linux::multicast::Subscriber;
use sidelane_linux::subscribers::Subscribers;
use sidelane_xdp::Groups;
use sidelane_xdp::groups::Channel;

use super::audience::{Joins, Member, Wish, seat};
use super::feed::{Feed, Judges};
use crate::error::Refused;

#[derive(Default)]
struct Port {
    /// By cookie, and so by age.
    members: BTreeMap<u64, Member>,
    feeds: HashMap<Channel, Feed>,
}

#[derive(Default)]
pub(crate) struct Roll {
    ports: HashMap<u16, Port>,
    /// The port of each member, by cookie.
    members: HashMap<u64, u16>,
    /// The cookie of each, by the interface of its lane and its latch.
    latches: HashMap<(u32, u32), u64>,
    /// The channels whose audiences must be made anew.
    stale: HashSet<Channel>,
}

impl Roll {
    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn get(&self, cookie: u64) -> Option<&Member> {
        self.ports.get(self.members.get(&cookie)?)?.members.get(&cookie)
    }

    pub fn with_latch(&self, interface: u32, latch: u32) -> Option<u64> {
        self.latches.get(&(interface, latch)).copied()
    }

    pub fn select(&self, is_wanted: impl Fn(&Member) -> bool) -> Vec<u64> {
        let members = self.ports.values().flat_map(|port| &port.members);
        members.filter(|(_, member)| is_wanted(member)).map(|(cookie, _)| *cookie).collect()
    }

    pub fn enrol(&mut self, cookie: u64, member: Member) {
        let port = member.socket.bound.port();
        self.members.insert(cookie, port);
        self.latches.insert((member.place.lane.interface, member.place.latch), cookie);
        self.ports.entry(port).or_default().members.insert(cookie, member);
    }

    /// Notes what a member is like now, and what it wants of some groups. If `are_all`, it has no others.
    pub fn revise(
        &mut self,
        cookie: u64,
        (socket, cgroup): (Subscriber, Option<u64>),
        (joins, are_all): (Joins, bool),
        groups: &Groups,
    ) {
        let Some((&number, port)) = self.members.get(&cookie).and_then(|it| Some((it, self.ports.get_mut(it)?))) else {
            return;
        };
        let Some(member) = port.members.get_mut(&cookie) else { return };
        let is_changed = are_all || !member.is_complete || member.socket.takes_all != socket.takes_all;
        let heard =
            |member: &Member| Vec::from_iter(port.feeds.keys().copied().filter(|it| member.wish(*it) != Wish::Nothing));
        if is_changed {
            self.stale.extend(heard(member));
            member.joins.retain(|_, _| !are_all);
        }
        for (group, now) in joins {
            let before =
                if now.is_empty() { member.joins.remove(&group) } else { member.joins.insert(group, now.clone()) };
            let channel = |interface| Channel { group: SocketAddr::new(group, number), interface };
            self.stale.extend(before.iter().flatten().chain(&now).map(|(interface, _)| channel(*interface)));
            if group.is_ipv6() {
                self.stale.extend(port.feeds.keys().filter(|channel| channel.group.ip() == group));
            }
        }
        (member.socket, member.cgroup, member.is_complete) = (socket, cgroup, true);
        if is_changed {
            self.stale.extend(heard(member));
        }
        // A new feed has yet to be compared with the port's other sockets.
        if is_changed || self.stale.iter().any(|channel| !port.feeds.contains_key(channel)) {
            groups.watch.vouch(number, None);
        }
    }

    /// From now on the kernel gets what its socket is owed.
    pub fn remove(&mut self, cookie: u64, groups: &mut Groups) -> Option<Member> {
        let number = self.members.remove(&cookie)?;
        groups.watch.vouch(number, None);
        let _ = groups.tables.set_member(cookie, None);
        let port = self.ports.get_mut(&number)?;
        let member = port.members.remove(&cookie)?;
        self.latches.remove(&(member.place.lane.interface, member.place.latch));
        self.stale.extend(port.feeds.keys().filter(|channel| member.wish(**channel) != Wish::Nothing));
        if port.members.is_empty() && port.feeds.is_empty() {
            self.ports.remove(&number);
        }
        Some(member)
    }

    /// Has every audience made and judged anew, as the host has changed.
    pub fn doubt(&mut self) {
        for (&number, port) in &self.ports {
            self.stale.extend(port.feeds.keys());
            for (group, joins) in port.members.values().flat_map(|member| &member.joins) {
                self.stale
                    .extend(joins.iter().map(|&(interface, _)| Channel { group: (*group, number).into(), interface }));
            }
        }
    }

    /// Brings the tables up to date, for the members that a lane `may_serve` on an interface. Returns the interfaces that
    /// those changes have left an audience on, and the channels to which the policy objects.
    pub fn arrange(
        &mut self,
        groups: &mut Groups,
        judges: &mut Judges<'_>,
        mut may_serve: impl FnMut(&mut Judges<'_>, &Member, u32) -> bool,
    ) -> (HashSet<u32>, Vec<Channel>) {
        let (mut interfaces, mut refused) = (HashSet::new(), Vec::new());
        for channel in self.stale.drain() {
            let number = channel.group.port();
            let Some(port) = self.ports.get_mut(&number) else { continue };
            let seats = seat(channel, port.members.values(), |member| may_serve(judges, member, channel.interface));
            if seats.is_empty() && !port.feeds.contains_key(&channel) {
                continue;
            }
            let feed = port.feeds.entry(channel).or_insert_with(|| {
                groups.watch.vouch(number, None);
                Feed::new(channel)
            });
            feed.arrange(seats, judges, &mut groups.tables);
            refused.extend(feed.objection().map(|_| channel));
            if !feed.is_vacant() {
                interfaces.insert(channel.interface);
            } else if port.feeds.remove(&channel).is_some() && port.feeds.is_empty() && port.members.is_empty() {
                self.ports.remove(&number);
            }
        }
        (interfaces, refused)
    }

    /// Judges the sources that have lately sent their first datagram. Returns the channels that have had one refused.
    pub fn answer(&mut self, groups: &mut Groups, judges: &mut Judges<'_>) -> Vec<Channel> {
        /// The most in one go, so that a flood of forged sources cannot hold the agent.
        const TURN: usize = 64;
        let questions: Vec<_> = std::iter::from_fn(|| groups.tables.question()).take(TURN).collect();
        let is_refused = |&(channel, source): &(Channel, SocketAddr)| {
            let feed = self.ports.get_mut(&channel.group.port()).and_then(|port| port.feeds.get_mut(&channel));
            feed.is_some_and(|feed| feed.answer(source, judges, &mut groups.tables))
        };
        questions.into_iter().filter(is_refused).map(|(channel, _)| channel).collect()
    }

    /// The members of these channels whose lanes the policy leaves nothing at all, each with an objection.
    pub fn unfit(&self, channels: &[Channel]) -> Vec<(&Member, &Refused)> {
        let mut unfit = HashMap::new();
        for channel in channels {
            let Some(port) = self.ports.get(&channel.group.port()) else { continue };
            let Some(objection) = port.feeds.get(channel).and_then(Feed::objection) else { continue };
            for (cookie, member) in port.members.iter().filter(|(_, member)| member.wish(*channel) != Wish::Nothing) {
                let is_served =
                    |(channel, feed): (&Channel, &Feed)| feed.is_passable() && member.wish(*channel) != Wish::Nothing;
                unfit
                    .entry(cookie)
                    .or_insert_with(|| (!port.feeds.iter().any(is_served)).then_some((member, objection)));
            }
        }
        unfit.into_values().flatten().collect()
    }

    pub fn make_room(&mut self, groups: &mut Groups) {
        self.ports
            .values_mut()
            .flat_map(|port| port.feeds.values_mut())
            .for_each(|feed| feed.make_room(&mut groups.tables));
    }

    /// Lists the sockets of the ports where those may have changed, so that the kernel is spared what none is owed.
    pub fn take_census(&mut self, groups: &mut Groups, subscribers: &mut Subscribers) {
        let doubted = self.ports.keys().copied().filter(|port| !groups.watch.is_vouched_for(*port));
        let signatures: HashMap<_, _> = doubted.filter_map(|port| Some((port, groups.watch.survey(port)?))).collect();
        let Ok(mut census) = subscribers.census(&signatures.keys().copied().collect()) else { return };
        for (number, signature) in signatures {
            let Some(port) = self.ports.get_mut(&number) else { continue };
            let mut strangers = census.remove(&number).unwrap_or_default();
            strangers.retain(|socket| !port.members.get(&socket.cookie).is_some_and(|member| member.is_complete));
            for (Channel { group, .. }, feed) in &mut port.feeds {
                feed.set_stranger(strangers.iter().any(|it| it.may_receive(group.ip())), &mut groups.tables);
            }
            groups.watch.vouch(number, Some(signature));
        }
    }
}
