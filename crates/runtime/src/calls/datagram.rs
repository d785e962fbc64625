//! Sending and receiving datagrams. The kernel's half of the socket stays at work beside the lane.

use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_PEEK, MSG_TRUNC};
use rustix::io::Errno;
use sidelane_flow::{Flow, Reason, mapped};
use sidelane_lane::{Direction, Marks, ready};

use super::groups::{glance, receive_aside};
use super::transfer::{Begun, Clock, Transfer, transfer, would_hide_error};
use crate::entry::{Entry, Stop, enter};
use crate::lane::{Engine, Kind, Sink, Slot, SlotKey};
use crate::os::sys;
use crate::state::candidates::{Party, canonical};
use crate::state::record::Wreck;
use crate::state::socket::Socket;
use crate::thread;
use crate::visit::Visit;
use sidelane_linux::received::{self, Arrival, Received};

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Destination {
    /// The peer, if not the connected one.
    pub to: Option<SocketAddr>,
    /// The source address, if the call names one.
    pub source: Option<IpAddr>,
    /// The index of the interface, or zero for any.
    pub interface: u32,
    /// The traffic class, if the call names one.
    pub traffic_class: Option<u8>,
    /// The size of the datagrams to split it into, or zero.
    pub segment_size: u16,
}

pub(super) fn receive_datagram(
    socket: &Arc<Socket>,
    parts: &mut [IoSliceMut<'_>],
    flags: i32,
    mut begun: Option<Begun>,
) -> Result<Received, Stop> {
    let mut receive = Receive { parts, flags, received: Received::default(), by_kernel: false };
    let mut has_glanced = false;
    while let Err(stop) = transfer(socket, &mut receive, flags, begun.take()) {
        if has_glanced || !matches!(stop, Stop::Kernel(_)) || !socket.wants_next_datagram() {
            return Err(stop);
        }
        drop(stop);
        glance(socket, flags)?;
        has_glanced = true;
    }
    if receive.by_kernel {
        Visit::aside(socket).finish_with(&receive.received);
    }
    Ok(receive.received)
}

pub(super) fn send_datagram(
    socket: &Arc<Socket>,
    parts: &[IoSlice<'_>],
    destination: &Destination,
    more: bool,
) -> Result<usize, Stop> {
    let (mut driver, key) = loop {
        match enter(socket) {
            Entry::Lane(mut engine, key) => {
                if !engine.catch_up() || engine.slots[key].must_leave().is_none() {
                    break (engine, key);
                }
            }
            Entry::Kernel(visit) => {
                socket.corked.store(false, Relaxed);
                return Err(Stop::Kernel(visit));
            }
            Entry::Wrecked => unreachable!("only a connection is wrecked"),
        }
    };
    let engine = &mut *driver;
    let (core, len) = (&mut engine.core, parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len())));
    let udp = core.slots[key].kind.udp();
    if let Some(to) = destination.to.map(canonical).or(udp.connected)
        && [0, engine.id.interface].contains(&destination.interface)
        && let Some((flow, headers)) = udp.headers(socket, to, len, core.now)
        && destination.source.is_none_or(|source| source.to_canonical() == flow.local().ip())
        // The kernel's offloads split faster.
        && (destination.segment_size == 0 || len <= destination.segment_size.into())
        && match destination.traffic_class {
            Some(class) => headers.send_in_class(class, parts, &mut core.wire),
            None => headers.send(parts, &mut core.wire),
        }
    {
        udp.count_out(len);
        if more {
            engine.touch(key);
        } else {
            let now = engine.after_send(key);
            driver.lane().note_driven(now);
        }
        return Ok(len);
    }
    drop(driver);
    Err(Stop::Kernel(send_aside(socket)))
}

/// Prepares for a datagram that the kernel sends, after those that the lane has.
pub(super) fn send_aside(socket: &Arc<Socket>) -> Visit {
    match enter(socket) {
        Entry::Kernel(visit) => return visit,
        Entry::Lane(mut engine, key) => {
            engine.kick();
            engine.slots[key].kind.udp().kernel_has_sent = true;
        }
        Entry::Wrecked => {}
    }
    thread::current().touch_kernel();
    Visit::aside(socket)
}

struct Receive<'a, 'b> {
    parts: &'a mut [IoSliceMut<'b>],
    flags: i32,
    received: Received,
    /// Whether the datagram was taken from the kernel beside the lane, so that its flow may deserve steering.
    by_kernel: bool,
}

/// A datagram's length, its flow and its marks.
type Taken = (usize, Flow, Marks);

/// Whether the next datagram to read is the kernel's.
#[inline]
pub(super) fn is_kernels_turn(engine: &mut Engine, key: SlotKey, time: &mut Clock) -> bool {
    if engine.slots[key].kind.udp().take_straggler() {
        engine.ask_kernel(key, time.now());
    }
    if !engine.slots[key].kind.udp().kernel_readable {
        return false;
    }
    engine.drain(time.now());
    engine.core.slots[key].kind.udp().is_kernels_turn(&engine.core.watch)
}

/// What a receive says about a datagram of `flow`, beside its length.
#[inline(always)]
pub(super) fn origin(engine: &Engine, key: SlotKey, flow: &Flow) -> Received {
    let (Slot { socket, kind, .. }, interface) = (&engine.slots[key], engine.id.interface);
    let (remote, to) = (flow.remote(), flow.local().ip());
    let from = match remote.ip() {
        ip @ IpAddr::V4(_) if socket.is_ipv6() => SocketAddr::new(mapped(ip).into(), remote.port()),
        IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, remote.port(), 0, interface).into(),
        _ => remote,
    };
    let local = match kind {
        Kind::Udp(udp) if socket.habits.packet_info().ipv4 && to.is_multicast() => udp.reply_from(*flow),
        _ => to,
    };
    Received { from: Some(from), arrival: Some(Arrival { interface, to, local }), ..Received::default() }
}

impl Receive<'_, '_> {
    #[inline]
    fn describe(&mut self, engine: &Engine, key: SlotKey, (len, flow, Marks { time, traffic_class }): Taken) {
        let room = self.parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        let (len, truncated) = (if self.flags & MSG_TRUNC != 0 { len } else { len.min(room) }, len > room);
        let time = time.filter(|_| engine.slots[key].socket.habits.timestamps().any());
        self.received = Received { len, truncated, time, traffic_class, ..origin(engine, key, &flow) };
    }

    /// Takes the next datagram that is known to wait.
    #[inline]
    fn take(&mut self, socket: &Socket, engine: &mut Engine, key: SlotKey, time: &mut Clock) -> Result<bool, Errno> {
        if is_kernels_turn(engine, key, time) && self.take_from_kernel(socket, engine, key, time)? {
            return Ok(true);
        }
        let udp = engine.core.slots[key].kind.udp();
        let Some(taken) = udp.queue.read(self.parts, self.flags & MSG_PEEK != 0) else { return Ok(false) };
        udp.show(socket, 0);
        if udp.queue.is_empty() && udp.is_latched(&engine.core.watch) {
            engine.ask_kernel(key, time.now());
        }
        self.describe(engine, key, taken);
        Ok(true)
    }

    #[cold]
    fn take_from_kernel(
        &mut self,
        socket: &Socket,
        engine: &mut Engine,
        key: SlotKey,
        time: &mut Clock,
    ) -> Result<bool, Errno> {
        if would_hide_error(socket, self.flags) {
            return Err(Errno::AGAIN);
        }
        let udp = engine.core.slots[key].kind.udp();
        let outcome = receive_aside(socket, self.parts, self.flags, udp.has_unconfirmed);
        udp.transfers += 1;
        if let Ok(received) = &outcome
            && let Some(from) = Party::sender_of(received)
            && self.flags & MSG_PEEK == 0
        {
            let count =
                if received.segment_size == 0 { 1 } else { received.len.div_ceil(received.segment_size.into()) };
            udp.account(from.remote, from.group, count as u32, &engine.core.watch);
            self.by_kernel = true;
        }
        let has_more = self.by_kernel && outcome.is_ok() && udp.is_assured_of_more(socket, &engine.core.watch);
        engine.touch(key);
        if !has_more {
            engine.ask_kernel(key, time.now());
        }
        match outcome {
            Ok(received) => self.received = received,
            Err(Errno::AGAIN) => return Ok(false),
            Err(errno) => {
                engine.evict(key, Reason::IcmpError);
                return Err(errno);
            }
        }
        Ok(true)
    }
}

impl Transfer for Receive<'_, '_> {
    const DIRECTION: Direction = Direction::Receive;

    #[inline]
    fn in_lane(&mut self, socket: &Socket, engine: &mut Engine, key: SlotKey, time: &mut Clock) -> Result<bool, Errno> {
        if self.take(socket, engine, key, time)? {
            return Ok(true);
        }
        let sink = match &mut *self.parts {
            [buffer] if self.flags & MSG_PEEK == 0 => Some(Sink { key, buffer }),
            _ => None,
        };
        if let Some((len, flow)) = engine.drive(time.now(), sink) {
            let arrived = engine.slots[key].kind.udp().latest;
            self.describe(engine, key, (len, flow, arrived));
            return Ok(true);
        }
        if engine.core.slots[key].kind.udp().is_latched(&engine.core.watch) || thread::current().touched_aside.take() {
            engine.ask_kernel(key, time.now());
        }
        self.take(socket, engine, key, time)
    }

    fn in_kernel(&mut self, socket: &Socket, visit: &mut Visit) -> Result<Option<bool>, Errno> {
        self.received = match received::receive(socket.fd(), self.parts, self.flags) {
            // After a shutdown, only a receive that blocks would be told of the end.
            Err(Errno::AGAIN) => return Ok(Some(sys::events(socket.fd()) & ready::PEER_CLOSED != 0)),
            outcome => outcome?,
        };
        if self.flags & MSG_PEEK == 0 {
            visit.count(Direction::Receive, self.received.len, self.received.from);
        }
        Ok(Some(true))
    }

    fn in_wreck(&mut self, _: &mut Wreck) -> Result<(), Errno> {
        unreachable!("only a connection is wrecked")
    }

    #[inline]
    fn has_progress(&self) -> bool {
        false
    }
}
