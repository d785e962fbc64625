//! Which members the kernel would give a group's datagram to. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use sidelane_linux::multicast::{Sources, Subscriber, is_in_the_way};
use sidelane_xdp::groups::{Channel, READERS, Reader};

use crate::client::ClientId;
use crate::flows::Place;

/// The most sources of a channel with an audience of their own. The kernel serves the members that name further ones.
const SOURCES: usize = 256;

/// What a socket wants of each group, by interface.
pub(crate) type Joins = HashMap<IpAddr, Vec<(u32, Sources)>>;

/// A socket whose lane gets copies.
pub(crate) struct Member {
    pub client: ClientId,
    pub place: Place,
    pub reader: Reader,
    pub socket: Subscriber,
    pub joins: Joins,
    /// Whether those are all of its groups. Until then it may be owed anything.
    pub is_complete: bool,
    /// The id of its socket's cgroup, if that is known.
    pub cgroup: Option<u64>,
}

/// What a member wants of a channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wish<'a> {
    Nothing,
    Joined(&'a Sources),
    /// Whatever the host takes in for others.
    Rest,
}

impl Member {
    pub fn wish(&self, Channel { group, interface }: Channel) -> Wish<'_> {
        let (Subscriber { bound, device, takes_ipv4, takes_all, .. }, group) = (self.socket, group.ip());
        if !is_in_the_way(bound.ip(), takes_ipv4, device, group, interface) {
            return Wish::Nothing;
        }
        let joins = self.joins.get(&group).map_or(&[][..], Vec::as_slice);
        let here = joins.iter().find(|(index, _)| *index == interface).map(|(_, sources)| sources);
        match (here, joins) {
            // IPv6 goes by one of the socket's memberships of the group, on whichever interface.
            (_, [(_, first), rest @ ..]) if group.is_ipv6() && rest.iter().any(|(_, other)| other != first) => {
                Wish::Joined(&Sources::Unknown)
            }
            (None, [_, ..]) if group.is_ipv6() => Wish::Joined(&Sources::Unknown),
            (Some(sources), _) => Wish::Joined(sources),
            (None, _) if takes_all[usize::from(group.is_ipv6())] => Wish::Rest,
            (None, _) => Wish::Nothing,
        }
    }
}

/// Who gets copies of what one source sends, or all that are not named.
#[derive(Default)]
pub(crate) struct Seats<'a> {
    pub members: Vec<&'a Member>,
    /// Whether some other member may be owed it too.
    pub has_outsider: bool,
}

/// The audiences of a channel among the `members` of its port. There are none if nobody has joined it whom a lane `may_serve`.
pub(crate) fn seat<'a>(
    channel: Channel,
    members: impl Iterator<Item = &'a Member>,
    mut may_serve: impl FnMut(&Member) -> bool,
) -> HashMap<Option<IpAddr>, Seats<'a>> {
    let wishes = members.map(|member| (member, member.wish(channel))).filter(|(_, wish)| *wish != Wish::Nothing);
    let mut sources = HashSet::new();
    let (known, unknown): (Vec<_>, Vec<_>) = wishes.partition(|(member, wish)| match wish {
        Wish::Joined(Sources::Only(listed) | Sources::Except(listed)) => {
            let new = listed.iter().filter(|source| !sources.contains(&Some(**source))).count();
            let is_known = sources.len() + new <= SOURCES + 1 && may_serve(member);
            sources.extend(listed.iter().copied().map(Some).chain([None]).filter(|_| is_known));
            is_known
        }
        Wish::Rest => may_serve(member),
        _ => false,
    });
    let seats = |source: Option<IpAddr>| {
        let is_listed = |listed: &[IpAddr]| source.is_some_and(|source| listed.contains(&source));
        let admits = |wish: &Wish<'_>| match wish {
            Wish::Joined(Sources::Only(listed)) => is_listed(listed),
            Wish::Joined(Sources::Except(listed)) => !is_listed(listed),
            _ => false,
        };
        // Unless a member has asked for the source, only the kernel knows whether the host takes it in.
        let is_asked_for = known.iter().any(|(_, wish)| admits(wish));
        let owed = known.iter().filter(|(_, wish)| admits(wish) || (is_asked_for && *wish == Wish::Rest));
        let mut members: Vec<_> = owed.map(|(member, _)| *member).collect();
        let has_outsider = !unknown.is_empty() || members.len() > READERS;
        members.truncate(READERS);
        (source, Seats { members, has_outsider })
    };
    sources.into_iter().map(seats).collect()
}

#[cfg(test)]
mod tests {
    use sidelane_control::LaneId;

    use super::*;

    const CHANNEL: &str = "239.1.1.1:7000";

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    /// A member on the wildcard address, whose latch is its number.
    fn member(latch: u16, joins: &[(&str, u32, Sources)]) -> Member {
        let (bound, options) = ("[::]:7000".parse().unwrap(), Default::default());
        let mut all: HashMap<_, Vec<_>> = HashMap::new();
        joins
            .iter()
            .for_each(|(group, index, sources)| all.entry(ip(group)).or_default().push((*index, sources.clone())));
        Member {
            client: ClientId::default(),
            place: Place { lane: LaneId { interface: 2, number: 0 }, latch: latch.into() },
            reader: Reader { latch, ..Reader::default() },
            socket: Subscriber { bound, device: 0, takes_ipv4: true, takes_all: [true; 2], options, inode: 0 },
            joins: all,
            is_complete: true,
            cgroup: None,
        }
    }

    fn seated(group: &str, members: &[Member], source: Option<&str>) -> Option<(Vec<u16>, bool)> {
        let mut all = seat(Channel { group: group.parse().unwrap(), interface: 2 }, members.iter(), |_| true);
        let seats = all.remove(&source.map(ip))?;
        Some((seats.members.iter().map(|member| member.reader.latch).collect(), seats.has_outsider))
    }

    fn any() -> Sources {
        Sources::Except(Vec::new())
    }

    #[test]
    fn each_source_goes_to_those_who_want_it_and_to_bystanders_only_beside_them() {
        let only = member(1, &[("239.1.1.1", 2, Sources::Only(vec![ip("10.0.0.1")]))]);
        let except = member(2, &[("239.1.1.1", 2, Sources::Except(vec![ip("10.0.0.1"), ip("10.0.0.2")]))]);
        let members = [only, except, member(3, &[("239.1.1.1", 9, any())])];
        let of = |source| seated(CHANNEL, &members, source).unwrap().0;
        assert_eq!([of(Some("10.0.0.1")), of(Some("10.0.0.2")), of(None)], [vec![1, 3], vec![], vec![2, 3]]);
        assert_eq!(seated(CHANNEL, &members[2..], None), None);
    }

    #[test]
    fn a_socket_gets_nothing_beside_its_address_its_device_and_its_own_groups() {
        let mut members = [0, 1, 2, 3, 4].map(|latch| member(latch, &[]));
        members[0] = member(0, &[("239.1.1.1", 2, any())]);
        members[1].socket.bound = "239.1.1.2:7000".parse().unwrap();
        members[2].socket.device = 9;
        members[3].socket.takes_all[0] = false;
        members[4].socket.takes_ipv4 = false;
        assert_eq!(seated(CHANNEL, &members, None), Some((vec![0], false)));
    }

    #[test]
    fn the_kernel_serves_those_whom_a_lane_cannot() {
        let crowd: Vec<_> = (0..=READERS as u16).map(|latch| member(latch, &[("239.1.1.1", 2, any())])).collect();
        assert_eq!(seated(CHANNEL, &crowd, None), Some(((0..READERS as u16).collect(), true)));
        let many = |third| Sources::Only((0..200).map(|last| [10, 0, third, last].into()).collect());
        let members =
            [0, 1, 0].into_iter().zip(1..).map(|(third, latch)| member(latch, &[("239.1.1.1", 2, many(third))]));
        assert_eq!(seated(CHANNEL, &Vec::from_iter(members), Some("10.0.0.9")), Some((vec![1, 3], true)));
        let members = [member(1, &[("ff15::1", 2, any())]), member(2, &[("ff15::1", 9, any())])];
        assert_eq!(seated("[ff15::1]:7000", &members, None), Some((vec![1], true)));
    }
}
