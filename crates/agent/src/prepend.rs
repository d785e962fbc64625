//! Puts the datagrams that a lane had not read ahead of those that the kernel has for the same socket.
//!
//! The kernel only appends. So a filter holds back what arrives, the queue is taken out, and all go in again in their order.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sidelane_control::{Packet, Unread};
use sidelane_flow::{Flow, Protocol};
use sidelane_linux::backlog::{self, Arrived};
use sidelane_linux::candidate::identify;
use sidelane_linux::inject::{self, Injector};
use sidelane_linux::routing::{LOOPBACK, Routing};
use sidelane_linux::{multicast, packet, repair};
use sidelane_xdp::groups::Hooks;
use sidelane_xdp::{Groups, Held, Hold};

use crate::error::Refused;

/// The longest that a socket's arrivals are held back, whatever becomes of this process.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

/// Gives the kernel packets. The firewall may drop any, as it is entitled to.
pub(crate) struct Courier<'a> {
    pub injector: &'a Injector,
    pub routing: &'a mut Routing,
}

impl Courier<'_> {
    /// By its own interface, if that can be done.
    pub fn deliver(&mut self, &Arrived { to, interface, ref packet, .. }: &Arrived) {
        let is_local = interface != 0 && !to.is_multicast() && self.routing.stays_local(to, interface);
        if !(is_local && self.injector.deliver_by(interface, packet, to).is_ok()) {
            let _ = self.injector.deliver(packet, to);
        }
    }
}

/// Gives a group's datagrams to one socket alone, as its other subscribers have had them.
struct Aim<'a> {
    socket: BorrowedFd<'a>,
    groups: &'a mut Groups,
    /// Those that were attached just for this, by interface.
    hooks: HashMap<u32, Option<Hooks>>,
    /// The interface that is taken for each group's datagrams, where they name none.
    guesses: HashMap<IpAddr, u32>,
    /// The groups whose datagrams an interface does not loop back, as once the host has left them. IPv6 takes them in by
    /// the loopback interface only while that has joined, so each has a socket.
    astray: HashMap<(u32, IpAddr), Option<UdpSocket>>,
}

impl<'a> Aim<'a> {
    fn at(socket: BorrowedFd<'a>, groups: &'a mut Groups) -> Option<Self> {
        let (hooks, guesses, astray) = Default::default();
        groups.aim(Some(socket)).ok().map(|()| Self { socket, groups, hooks, guesses, astray })
    }

    /// By its own interface, if that can be done.
    fn deliver(&mut self, &Arrived { to, interface, time, ref packet }: &Arrived, injector: &Injector) {
        // IPv4 notes it only for a socket that asks. Attaching to the loopback interface would take tens of milliseconds.
        let is_joined = |index: &u32| multicast::membership(self.socket, *index, to).is_some();
        let guess = || self.groups.hooks.keys().copied().find(is_joined).unwrap_or(LOOPBACK);
        let interface = if interface == 0 { *self.guesses.entry(to).or_insert_with(guess) } else { interface };
        let is_looped = interface != LOOPBACK && !self.astray.contains_key(&(interface, to));
        if !(is_looped && self.hits(interface, || inject::loop_back(interface, packet, to, time))) {
            let join = || {
                let socket = UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).ok().filter(|_| to.is_ipv6())?;
                multicast::join(socket.as_fd(), LOOPBACK, to, &[]).ok().map(|()| socket)
            };
            self.astray.entry((interface, to)).or_insert_with(join);
            self.hits(LOOPBACK, || injector.deliver_aimed(packet, to));
        }
    }

    /// Whether what is sent by `interface` reaches the socket. Another CPU may be the one to take it there.
    fn hits(&mut self, interface: u32, send: impl FnOnce() -> Result<(), sidelane_linux::Error>) -> bool {
        const PATIENCE: Duration = Duration::from_millis(10);
        let attach = || self.groups.hooker().and_then(|hooker| hooker.attach(interface)).ok();
        let is_hooked =
            self.groups.hooks.contains_key(&interface) || self.hooks.entry(interface).or_insert_with(attach).is_some();
        let (watch, give_up) = (&self.groups.watch, Instant::now() + PATIENCE);
        let before = watch.hits();
        let attempt = || {
            let is_sent = send().is_ok();
            while is_sent && watch.hits() == before && Instant::now() < give_up {
                thread::yield_now();
            }
        };
        is_hooked.then(|| backlog::apart(self.socket, attempt));
        watch.hits() != before
    }
}

impl Drop for Aim<'_> {
    fn drop(&mut self) {
        // It fails only if the socket has gone from the map by itself.
        let _ = self.groups.aim(None);
    }
}

/// What holds back a socket's arrivals.
#[derive(Default)]
enum Filter {
    #[default]
    Absent,
    Loading(JoinHandle<Option<Hold>>),
    Loaded(Box<Hold>),
}

impl Filter {
    /// Starts to hold back the socket's arrivals, unless it has a filter of its own.
    fn hold(&mut self, socket: BorrowedFd<'_>) -> Option<&mut Hold> {
        if repair::is_filtered(socket) {
            return None;
        }
        *self = Self::Loaded(match std::mem::take(self) {
            Self::Absent => Hold::load().ok()?.into(),
            Self::Loading(thread) => thread.join().ok()??.into(),
            Self::Loaded(hold) => hold,
        });
        let Self::Loaded(hold) = self else { return None };
        backlog::filter(socket, hold.shut(LONGEST_HOLD)).ok().map(|()| &mut **hold)
    }
}

/// Its programs are loaded when they are first needed.
#[derive(Default)]
pub(crate) struct Prepender {
    filter: Filter,
    /// For a caller that has none.
    groups: Option<Groups>,
}

impl Prepender {
    /// Has the filter loaded ahead, on another thread. That takes 40 ms, for which a socket's reader must not wait.
    pub fn prepare(&mut self) {
        if let Filter::Absent = self.filter {
            let thread = thread::Builder::new().name("sidelane-hold".into()).spawn(|| Hold::load().ok());
            self.filter = thread.map_or(Filter::Absent, Filter::Loading);
        }
    }

    /// Returns how many arrivals were held back meanwhile.
    pub fn prepend(
        &mut self,
        (socket, namespace): (BorrowedFd<'_>, u64),
        unread: Unread,
        mut courier: Courier<'_>,
        groups: Option<&mut Groups>,
    ) -> Result<u32, Refused> {
        let bound = identify(socket, Protocol::Udp, namespace)?;
        let checked = |(interface, time, packet): (_, _, Packet)| {
            let mut packet = packet.into_vec();
            let flow = packet::prepare(&mut packet).filter(|flow| is_for(bound, flow))?;
            Some(Arrived { to: flow.local().ip(), interface, time, packet })
        };
        let mut waiting: VecDeque<_> = unread.into_iter().filter_map(checked).collect();
        let is_timed = waiting.iter().any(|datagram| datagram.time.is_some());
        if groups.is_none() && self.groups.is_none() && sidelane_linux::socket::may_be_member(socket) {
            self.groups = Groups::load_blind().ok();
        }
        let (mut groups, mut aim, injector) = (groups.or(self.groups.as_mut()), None, courier.injector);
        let mut deliver = |datagram: Arrived| {
            let is_for_group = datagram.to.is_multicast();
            if let Some(groups) = groups.take_if(|_| is_for_group) {
                aim = Aim::at(socket, groups);
            }
            match aim.as_mut().filter(|_| is_for_group) {
                Some(aim) => aim.deliver(&datagram, injector),
                None => courier.deliver(&datagram),
            }
        };
        let Some(hold) = self.filter.hold(socket) else {
            waiting.into_iter().for_each(deliver);
            return Ok(0);
        };
        let mut deliver =
            |hold: &mut Hold, datagram: Arrived| hold.backdated(LOOPBACK, datagram.time, || deliver(datagram));
        waiting.extend(backlog::take(socket, bound, injector).unwrap_or_default());
        // If they come faster than they can be put in, this ends when the socket would drop them in any case.
        let (mut room, give_up) = (backlog::capacity(socket) + waiting.len(), Instant::now() + LONGEST_HOLD);
        while room > 0 && Instant::now() < give_up {
            // The filter has room for only so many.
            while let Some(held) = (waiting.len() < room).then(|| hold.take()).flatten() {
                waiting.extend(unpack(&held, is_timed));
            }
            if let Some(oldest) = waiting.pop_front() {
                deliver(hold, oldest);
                room -= 1;
            } else if hold.try_to_open() {
                break;
            }
        }
        backlog::unfilter(socket);
        waiting.into_iter().take(room).for_each(|datagram| deliver(hold, datagram));
        Ok(hold.taken() as u32)
    }
}

/// A socket's owner must not be able to send to another by asking.
fn is_for(bound: SocketAddr, flow: &Flow) -> bool {
    let own = bound.ip().to_canonical();
    (flow.protocol(), flow.local().port()) == (Protocol::Udp, bound.port())
        && (own.is_unspecified() || own == flow.local().ip())
}

fn unpack(Held { time, interface, segment_size, ip, datagram }: &Held, is_timed: bool) -> Vec<Arrived> {
    let arrival = (*interface, time.filter(|_| is_timed));
    let split = |(flow, class, payload)| Arrived::split(flow, arrival, class, payload, *segment_size);
    packet::open_datagram(ip, datagram).map(split).unwrap_or_default()
}
