//! The peers of a UDP socket that may earn a lane, and when they are forgotten.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use hashbrown::HashMap;
use sidelane_flow::{Reason, Time};

use crate::os::clock::now;
use crate::policy::{Backoff, Tally};

/// The most peers of one UDP socket that are counted, steered ones included.
const MOST: usize = 8192;
/// A socket with fewer peers forgets none.
const FEW: usize = 16;
/// The least time between sweeps. It outlasts every backoff, so silence gains a peer no earlier attempt.
const SWEEP_GAP: Duration = Duration::from_secs(10);

/// The directions of a UDP flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ways {
    pub(crate) inbound: bool,
    pub(crate) outbound: bool,
}

/// An address as the wire has it.
#[inline(always)]
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(sidelane_flow::canonical(address.ip()), address.port())
}

/// A peer of a UDP socket.
#[derive(Default)]
pub(crate) struct Candidate {
    /// The ways in which the kernel has carried a datagram, so that the firewall has had its say.
    pub(crate) carried: Ways,
    /// The ways that the agent has been asked for and has not refused.
    pub(crate) steered: Ways,
    /// On a socket that is bound to the wildcard address: the flow's local address, once the agent has named it. The
    /// firewall may admit the peer at others and not at this one, so from then on only datagrams to it count as carried.
    pub(crate) local: Option<IpAddr>,
    pub(crate) refused: bool,
    /// Whether it is known to be on this host.
    pub(crate) is_local: bool,
    /// How many datagrams the kernel has carried, as far as this counts.
    pub(crate) datagrams: u8,
    pub(crate) tally: Tally,
    pub(crate) backoff: Backoff,
    /// Whether it has been refused, or the kernel has carried a datagram, since the last sweep.
    is_active: bool,
}

impl Candidate {
    pub(crate) fn is_steered(&self) -> bool {
        self.steered != Ways::default()
    }

    /// Whether the kernel has carried it in a way that the agent may now be asked for.
    pub(crate) fn is_due(&self) -> bool {
        !self.refused
            && ![self.steered, Ways::default()].contains(&self.carried)
            && (self.is_steered() || self.backoff.allows(now()))
    }

    /// Starts over, after a refusal or the end of its steering.
    pub(crate) fn refuse(&mut self, reason: Reason) {
        let now = now();
        (self.steered, self.refused, self.tally) = (Ways::default(), reason.is_lasting(), Tally::starting(now));
        if !matches!(reason, Reason::Attaching | Reason::InUse) {
            self.carried = Ways::default();
        }
        self.local = self.local.filter(|_| self.carried.inbound);
        self.backoff.strike(reason, now);
        self.is_active = true;
    }
}

/// The peers that are steered or were lately heard of. UDP never says that a peer has gone, so each newcomer may sweep
/// out the silent. One that comes back starts over.
#[derive(Default)]
pub(crate) struct Candidates {
    table: HashMap<SocketAddr, Candidate>,
    next_sweep: Time,
}

impl Candidates {
    /// The entry of a peer for which the kernel has just carried a datagram. Only a newcomer reads the `clock`.
    pub(crate) fn meet(&mut self, peer: SocketAddr, clock: impl Fn() -> Time) -> &mut Candidate {
        if self.table.len() >= FEW && !self.table.contains_key(&peer) {
            self.make_room(clock());
        }
        let fresh =
            || Candidate { tally: Tally::starting(clock()), is_local: peer.ip().is_loopback(), ..Candidate::default() };
        let candidate = self.table.entry(peer).or_insert_with(fresh);
        candidate.is_active = true;
        candidate
    }

    pub(crate) fn get_mut(&mut self, peer: &SocketAddr) -> Option<&mut Candidate> {
        self.table.get_mut(peer)
    }

    pub(crate) fn forget(&mut self, is_affected: impl Fn(&SocketAddr) -> bool) {
        self.table.retain(|party, _| !is_affected(party));
    }

    fn make_room(&mut self, now: Time) {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_GAP;
            self.table.retain(|_, candidate| std::mem::take(&mut candidate.is_active) || candidate.is_steered());
            self.table.shrink_to(2 * self.table.len());
        }
        if self.table.len() >= MOST {
            self.table.retain(|_, candidate| candidate.is_steered());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const BOTH: Ways = Ways { inbound: true, outbound: true };

    fn party(number: u32) -> SocketAddr {
        (Ipv4Addr::from(number), 1).into()
    }

    fn at(elapsed: Duration) -> impl Fn() -> Time {
        move || Time(0) + elapsed
    }

    #[test]
    fn the_table_is_as_large_as_its_recent_peers_need() {
        for per_second in [1, 10, 100] {
            let mut candidates = Candidates::default();
            for number in 0..20_000 {
                candidates.meet(party(number), at(Duration::from_secs(1) * number / per_second));
                assert!(candidates.get_mut(&party(number.saturating_sub(10 * per_second))).is_some());
                assert!(candidates.table.len() <= (21 * per_second as usize).max(2 * FEW));
            }
        }
    }

    #[test]
    fn a_peer_that_is_steered_or_still_heard_of_is_kept() {
        let mut candidates = Candidates::default();
        candidates.meet(party(0), at(Duration::ZERO)).steered = BOTH;
        candidates.meet(party(1), at(Duration::ZERO)).carried = BOTH;
        for second in 2..200 {
            let elapsed = Duration::from_secs(second.into());
            candidates.meet(party(second), at(elapsed));
            if second % 9 == 0 {
                assert_eq!(candidates.meet(party(1), at(elapsed)).carried, BOTH);
            }
        }
        assert_eq!(candidates.get_mut(&party(0)).unwrap().steered, BOTH);
        assert!(candidates.get_mut(&party(2)).is_none());
    }

    #[test]
    fn a_flood_of_peers_is_capped_and_its_memory_is_given_back() {
        let mut candidates = Candidates::default();
        candidates.meet(party(0), at(Duration::ZERO)).steered = BOTH;
        for number in 1..20_000 {
            candidates.meet(party(number), at(Duration::ZERO));
            assert!(candidates.table.len() <= MOST);
        }
        for sweep in 1..=2 {
            candidates.meet(party(20_000 + sweep), at(SWEEP_GAP * sweep));
        }
        assert!(candidates.table.capacity() < FEW);
        assert!(candidates.get_mut(&party(0)).is_some());
    }
}
