//! Puts the datagrams that a lane had not read ahead of those that the kernel has for the same socket.
//!
//! The kernel only appends. So a filter holds back what arrives, the queue is taken out, and all go in again in their order.

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use sidelane_control::Packet;
use sidelane_flow::{Flow, Protocol};
use sidelane_linux::backlog::{self, Arrived};
use sidelane_linux::candidate::identify;
use sidelane_linux::socket::may_be_member;
use sidelane_linux::subscribers::Subscribers;
use sidelane_linux::{packet, repair};
use sidelane_xdp::{Held, Hold};

use crate::error::Refused;

/// The longest that a socket's arrivals are held back, whatever becomes of this process.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

/// The filter is loaded when it is first needed.
#[derive(Default)]
pub(crate) struct Prepender(Option<Hold>);

impl Prepender {
    /// `unread` came by `interface`. `deliver` gives the kernel one datagram.
    pub fn prepend(
        &mut self,
        (socket, namespace): (BorrowedFd<'_>, u64),
        (interface, unread): (u32, Vec<Packet>),
        mut deliver: impl FnMut(Arrived),
    ) -> Result<(), Refused> {
        let bound = identify(socket, Protocol::Udp, namespace)?;
        let checked = |packet: Packet| {
            let mut packet = packet.into_vec();
            let flow = packet::prepare(&mut packet).filter(|flow| is_for(bound, flow))?;
            Some(Arrived { to: flow.local().ip(), interface, packet })
        };
        let mut waiting: VecDeque<_> = unread.into_iter().filter_map(checked).collect();
        let Some(hold) = self.hold(socket, bound) else {
            waiting.into_iter().for_each(deliver);
            return Ok(());
        };
        waiting.extend(backlog::take(socket, bound).unwrap_or_default());
        // If they come faster than they can be put in, this ends when the socket would drop them in any case.
        let (mut room, give_up) = (backlog::capacity(socket) + waiting.len(), Instant::now() + LONGEST_HOLD);
        while room > 0 && Instant::now() < give_up {
            // The filter has room for only so many.
            while let Some(held) = (waiting.len() < room).then(|| hold.take()).flatten() {
                waiting.extend(unpack(&held));
            }
            if let Some(oldest) = waiting.pop_front() {
                deliver(oldest);
                room -= 1;
            } else if hold.try_to_open() {
                break;
            }
        }
        backlog::unfilter(socket);
        waiting.into_iter().take(room).for_each(deliver);
        Ok(())
    }

    /// Starts to hold back the socket's arrivals. That is not done where another socket may share a group with it, as
    /// that would get them twice.
    fn hold(&mut self, socket: BorrowedFd<'_>, bound: SocketAddr) -> Option<&mut Hold> {
        let census = || Subscribers::open().census(&HashSet::from([bound.port()]));
        if repair::is_filtered(socket) || (may_be_member(socket) && census().ok()?.has_rival(bound)) {
            return None;
        }
        self.0 = self.0.take().or_else(|| Hold::load().ok());
        let hold = self.0.as_mut()?;
        backlog::filter(socket, hold.shut(LONGEST_HOLD)).ok().map(|()| hold)
    }
}

/// A socket's owner must not be able to send to another by asking.
fn is_for(bound: SocketAddr, flow: &Flow) -> bool {
    let own = bound.ip().to_canonical();
    (flow.protocol(), flow.local().port()) == (Protocol::Udp, bound.port())
        && (own.is_unspecified() || own == flow.local().ip())
}

fn unpack(Held { interface, segment_size, ip, datagram }: &Held) -> Vec<Arrived> {
    let split = |(flow, class, payload)| Arrived::split(flow, *interface, class, payload, *segment_size);
    packet::open_datagram(ip, datagram).map(split).unwrap_or_default()
}
