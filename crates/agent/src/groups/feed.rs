//! One group and port on one interface: its audiences, and what the host's policy says of its sources.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_xdp::groups::{Audience, Channel, Tables};

use super::audience::Seats;
use crate::error::Refused;
use crate::host::Host;
use crate::oversight::Oversight;

/// The most sources of a channel that have a verdict. The kernel carries the others.
const SOURCES: usize = 256;

/// What decides whether a source's datagrams may skip the kernel.
pub(crate) struct Judges<'a> {
    pub host: &'a mut Host,
    pub oversight: &'a mut Oversight,
}

impl Judges<'_> {
    /// The source or its port may be zero, for any.
    fn judge(&mut self, channel: Channel, source: SocketAddr, cgroups: &HashSet<Option<u64>>) -> Result<(), Refused> {
        let (Channel { group, interface }, routing) = (channel, &mut self.host.routing);
        let is_accepted = match source.ip().is_unspecified() {
            true => source.is_ipv6() || routing.intake(interface).is_some_and(|intake| intake.accepts_any),
            false => routing.accepts(source.ip(), group.ip(), interface),
        };
        is_accepted.then_some(()).ok_or(Reason::NoRoute)?;
        let flow = Flow::new(Protocol::Udp, group, source);
        self.host.ipsec.check(&flow)?;
        cgroups.iter().try_for_each(|cgroup| self.oversight.check_feed(self.host, &flow, interface, *cgroup))
    }
}

pub(super) struct Feed {
    channel: Channel,
    /// By source. They are in the tables, but for what [`Feed::has_stranger`] adds.
    audiences: HashMap<Option<IpAddr>, Audience>,
    /// Whether a socket that is no member may be owed its datagrams.
    has_stranger: bool,
    cgroups: HashSet<Option<u64>>,
    verdicts: HashMap<SocketAddr, Result<(), Refused>>,
}

impl Feed {
    pub fn new(channel: Channel) -> Self {
        let (audiences, cgroups, verdicts) = Default::default();
        Self { channel, audiences, has_stranger: false, cgroups, verdicts }
    }

    /// Whether it has nothing in the tables.
    pub fn is_vacant(&self) -> bool {
        self.audiences.is_empty()
    }

    /// Gives it these audiences, and judges all its sources anew.
    pub fn arrange(&mut self, seats: HashMap<Option<IpAddr>, Seats<'_>>, judges: &mut Judges<'_>, tables: &mut Tables) {
        let (channel, is_ipv6) = (self.channel, self.channel.group.is_ipv6());
        self.cgroups = seats.values().flat_map(|seats| &seats.members).map(|member| member.cgroup).collect();
        let intake = judges.host.routing.intake(channel.interface);
        let (is_forwarded, has_sources) = (intake.is_none_or(|it| it.forwards[usize::from(is_ipv6)]), seats.len() > 1);
        let anyone = if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let audience = |(source, Seats { members, has_outsider }): (Option<IpAddr>, Seats<'_>)| {
            let stamps = || members.iter().map(|member| member.socket.options.timestamps);
            let audience = Audience {
                readers: members.iter().map(|member| member.reader).collect(),
                is_open: !members.is_empty()
                    && judges.judge(channel, (source.unwrap_or(anyone), 0).into(), &self.cgroups).is_ok(),
                has_outsider: has_outsider || is_forwarded,
                has_sources,
                wants_time: stamps().any(|stamps| stamps.need_clock()),
                wants_hardware_time: stamps().any(|stamps| stamps.hardware),
            };
            (source, audience)
        };
        let audiences: HashMap<_, _> = seats.into_iter().map(audience).collect();
        // These come first, as an audience that closes goes by them at once.
        for source in self.verdicts.keys().copied().collect::<Vec<_>>() {
            let is_needed = self.needs_verdict(&audiences, source);
            self.decide(source, is_needed.then(|| judges.judge(channel, source, &self.cgroups)), tables);
        }
        if audiences != self.audiences {
            self.install(audiences, tables);
        }
    }

    fn needs_verdict(&self, audiences: &HashMap<Option<IpAddr>, Audience>, source: SocketAddr) -> bool {
        let audience = audiences.get(&Some(source.ip())).or(audiences.get(&None));
        source.is_ipv6() == self.channel.group.is_ipv6() && audience.is_some_and(|audience| !audience.is_open)
    }

    /// The audience of the rest leads to the others, so it changes after those come and before they go.
    fn install(&mut self, audiences: HashMap<Option<IpAddr>, Audience>, tables: &mut Tables) {
        let mut entries: Vec<_> = audiences.iter().collect();
        entries.sort_unstable_by_key(|(source, _)| source.is_none());
        let is_whole = entries.into_iter().all(|(source, audience)| {
            let audience = Audience { has_outsider: audience.has_outsider || self.has_stranger, ..audience.clone() };
            tables.set_audience(self.channel, *source, Some(&audience)).is_ok()
        });
        let mut gone: Vec<_> = self.audiences.keys().chain(audiences.keys()).copied().collect();
        // If the table is full, the kernel carries the whole channel.
        self.audiences = if is_whole { audiences } else { HashMap::new() };
        gone.retain(|source| !self.audiences.contains_key(source));
        gone.sort_unstable();
        gone.into_iter().for_each(|source| _ = tables.set_audience(self.channel, source, None));
    }

    pub fn set_stranger(&mut self, has_stranger: bool, tables: &mut Tables) {
        if std::mem::replace(&mut self.has_stranger, has_stranger) != has_stranger {
            self.install(self.audiences.clone(), tables);
        }
    }

    /// Judges a source that has sent a datagram. Returns whether that has newly been refused.
    pub fn answer(&mut self, source: SocketAddr, judges: &mut Judges<'_>, tables: &mut Tables) -> bool {
        // A port of zero stands for any.
        let is_new = source.port() != 0 && !self.verdicts.contains_key(&source);
        if !is_new || self.verdicts.len() >= SOURCES || !self.needs_verdict(&self.audiences, source) {
            return false;
        }
        let verdict = judges.judge(self.channel, source, &self.cgroups);
        let is_refused = verdict.is_err();
        self.decide(source, Some(verdict), tables);
        is_refused
    }

    fn decide(&mut self, source: SocketAddr, verdict: Option<Result<(), Refused>>, tables: &mut Tables) {
        let is_set = tables.set_verdict(self.channel, source, verdict.as_ref().map(Result::is_ok)).is_ok();
        match verdict.filter(|_| is_set) {
            Some(verdict) => self.verdicts.insert(source, verdict),
            None => self.verdicts.remove(&source),
        };
    }

    /// Forgets its sources if there is no room for more. Those that still send are judged again.
    pub fn make_room(&mut self, tables: &mut Tables) {
        if self.verdicts.len() >= SOURCES {
            self.verdicts.drain().for_each(|(source, _)| _ = tables.set_verdict(self.channel, source, None));
        }
    }

    /// Whether any of its datagrams may skip the kernel.
    pub fn is_passable(&self) -> bool {
        self.audiences.values().any(|audience| audience.is_open) || self.verdicts.values().any(Result::is_ok)
    }

    /// What the host's policy has against one of its sources. What the kernel refuses outright is no loss.
    pub fn objection(&self) -> Option<&Refused> {
        self.verdicts.values().filter_map(|verdict| verdict.as_ref().err()).find(|it| it.0.reason != Reason::NoRoute)
    }
}
