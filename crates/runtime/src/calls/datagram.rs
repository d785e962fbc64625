//! Sending and receiving datagrams. The kernel's half of the socket stays at work beside the lane.

use std::borrow::Cow;
use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_PEEK, MSG_TRUNC};
use rustix::io::Errno;
use sidelane_flow::{Flow, Mode, Reason, mapped};
use sidelane_lane::{Direction, ready};

use super::groups::receive_aside;
use super::transfer::{Begun, Clock, MSG_FOLLOWING, Transfer, transfer, would_hide_error};
use crate::entry::{Entry, Stop, enter, visit_meanwhile};
use crate::lane::{Engine, Marks, Sink, SlotKey};
use crate::os::sys;
use crate::promotion::promote_if_left;
use crate::setup::settings;
use crate::state::candidates::canonical;
use crate::state::place::Place;
use crate::state::record::Wreck;
use crate::state::socket::Socket;
use crate::visit::Visit;
use crate::{policy, thread};
use sidelane_linux::received::{self, Arrival, Received};

/// The most datagrams that every kernel lets one send make.
const SEGMENTS: usize = 64;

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
    /// The size of the datagrams to split it into, or zero, if the call says.
    pub segment_size: Option<u16>,
}

impl Destination {
    /// Whether a flow that leaves by `interface` will do.
    #[inline]
    fn allows(&self, flow: &Flow, interface: u32) -> bool {
        [0, interface].contains(&self.interface)
            && self.source.is_none_or(|source| source.to_canonical() == flow.local().ip())
    }
}

pub(super) fn receive_datagram(
    socket: &Arc<Socket>,
    parts: &mut [IoSliceMut<'_>],
    flags: i32,
    begun: Option<Begun>,
) -> Result<Received, Stop> {
    let mut receive = Receive { parts, flags, received: Received::default(), by_kernel: false, is_member: false };
    // A member that the background thread keeps finding in a call must not wait for its first datagram.
    if begun.is_none() && socket.has_joined() && matches!(socket.place.get(), Place::Kernel) {
        promote_if_left(socket);
    }
    if let Some(visit) =
        (begun.is_none() && flags & MSG_FOLLOWING == 0).then(|| visit_meanwhile(socket, flags)).flatten()
    {
        return Err(Stop::Kernel(visit));
    }
    transfer(socket, &mut receive, flags, begun)?;
    if receive.by_kernel {
        Visit::aside(socket).finish_with(&receive.received, receive.is_member);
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
    let len = parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
    let udp = driver.slots[key].kind.udp();
    let (to, size) =
        (destination.to.map(canonical).or(udp.connected), destination.segment_size.unwrap_or(udp.segment_size));
    let is_sent = to.is_some_and(|to| match usize::from(size) {
        size @ 1.. if len > size => send_segments(&mut driver, key, parts, (to, destination), (len, size)),
        _ => send_each(&mut driver, key, (to, destination), (len, len), [(parts, len)]),
    });
    if is_sent && (more || driver.mode == Mode::Pipe) {
        driver.touch(key);
    } else if is_sent {
        let now = driver.after_send(key);
        driver.lane().note_driven(now);
    } else {
        if let Some(to) = to.filter(|to| driver.slots[key].kind.udp().take_outdated(*to)) {
            socket.record.lock().candidate(&to).into_iter().for_each(|candidate| candidate.refuse(Reason::SharedGroup));
        }
        drop(driver);
        return Err(Stop::Kernel(send_aside(socket, to)));
    }
    Ok(len)
}

/// Queues datagrams of `len` bytes in all, each as its parts and its length, of which none is beyond `longest`. Returns false if
/// only the kernel can send them.
fn send_each<'a>(
    engine: &mut Engine,
    key: SlotKey,
    (to, destination): (SocketAddr, &Destination),
    (len, longest): (usize, usize),
    datagrams: impl IntoIterator<Item = (impl AsRef<[IoSlice<'a>]>, usize)> + Clone,
) -> bool {
    if engine.mode == Mode::Pipe {
        let way = (to, destination.traffic_class, |flow: &Flow, interface| destination.allows(flow, interface));
        return engine.send_piped(key, way, (len.max(1).div_ceil(longest.max(1)) as u32, len), datagrams);
    }
    let (core, interface) = (&mut engine.core, engine.id.interface);
    let slot = &mut core.slots[key];
    let udp = slot.kind.udp();
    let way = udp.headers(&slot.socket, &core.watch, to, longest, core.now);
    let Some((_, headers)) = way.filter(|(flow, _)| destination.allows(flow, interface)) else { return false };
    let sent = datagrams.into_iter().take_while(|(parts, _)| match destination.traffic_class {
        Some(class) => headers.send_in_class(class, parts.as_ref(), &mut core.wire),
        None => headers.send(parts.as_ref(), &mut core.wire),
    });
    let (count, bytes) = sent.fold((0, 0), |(count, bytes), (_, len)| (count + 1, bytes + len));
    udp.count_out(count, bytes);
    count > 0
}

/// The same for one send of `len` bytes that is split into datagrams of `size`. It queues all or none.
fn send_segments(
    engine: &mut Engine,
    key: SlotKey,
    parts: &[IoSlice<'_>],
    way: (SocketAddr, &Destination),
    (len, size): (usize, usize),
) -> bool {
    let count = len.div_ceil(size);
    let fits = engine.mode == Mode::Pipe || (!policy::is_bulk_send(settings(), len) && engine.has_room_for(count));
    if count > SEGMENTS || !fits {
        return false;
    }
    let bytes: Cow<'_, [u8]> = match parts {
        [bytes] => Cow::Borrowed(bytes),
        _ => parts.iter().flat_map(|part| part.iter().copied()).collect(),
    };
    let segments = bytes.chunks(size).map(|segment| ([IoSlice::new(segment)], segment.len()));
    send_each(engine, key, way, (len, size), segments)
}

/// Prepares for a datagram that the kernel sends, after those that the lane has. It goes `to` this peer, if that is known.
pub(super) fn send_aside(socket: &Arc<Socket>, to: Option<SocketAddr>) -> Visit {
    match enter(socket) {
        Entry::Kernel(visit) => return visit,
        Entry::Lane(mut engine, key) => {
            engine.kick();
            engine.close_peers_latches(key, to);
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
    /// Whether the socket was a member then.
    is_member: bool,
}

/// A datagram's length, its flow and its marks.
pub(super) type Taken = (usize, Flow, Marks);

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
pub(super) fn origin(engine: &Engine, key: SlotKey, flow: &Flow, marks: &Marks) -> Received {
    let (socket, interface) = (&engine.slots[key].socket, marks.interface_or(engine.id.interface));
    let (remote, to) = (flow.remote(), flow.local().ip());
    let from = match remote.ip() {
        ip @ IpAddr::V4(_) if socket.is_ipv6() => SocketAddr::new(mapped(ip).into(), remote.port()),
        IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, remote.port(), 0, interface).into(),
        _ => remote,
    };
    let local = match to {
        IpAddr::V4(group) if group.is_multicast() && socket.habits.packet_info().ipv4 => {
            engine.replies.to(remote.ip(), interface, engine.watch.changes())
        }
        _ => to,
    };
    Received {
        from: Some(from),
        arrival: Some(Arrival { interface, to, local }),
        drops: marks.drops,
        ..Received::default()
    }
}

impl Receive<'_, '_> {
    #[inline]
    fn describe(&mut self, engine: &Engine, key: SlotKey, (len, flow, marks): Taken) {
        let room = self.parts.iter().fold(0usize, |sum, part| sum.saturating_add(part.len()));
        let (len, truncated) = (if self.flags & MSG_TRUNC != 0 { len } else { len.min(room) }, len > room);
        let Marks { times, traffic_class, .. } = marks;
        let (time, hardware_time) =
            (times.software.filter(|_| engine.slots[key].socket.habits.timestamps().any()), times.hardware);
        self.received =
            Received { len, truncated, time, hardware_time, traffic_class, ..origin(engine, key, &flow, &marks) };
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
        engine.show_more_room(key);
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
        let amend =
            |received: Received| Received { drops: udp.amend_drops(received.drops, &engine.core.watch), ..received };
        let outcome = receive_aside(socket, self.parts, self.flags, udp.wants_destination()).map(amend);
        udp.transfers += 1;
        if let Ok(received) = &outcome
            && let Some(from) = received.from
            && self.flags & MSG_PEEK == 0
        {
            let count =
                if received.segment_size == 0 { 1 } else { received.len.div_ceil(received.segment_size.into()) };
            udp.account(canonical(from), received.arrival.map(|arrival| arrival.to), count as u32, &engine.core.watch);
            (self.by_kernel, self.is_member) = (true, udp.is_member());
        }
        let has_more = self.by_kernel && outcome.is_ok() && udp.is_assured_of_more(socket, &engine.core.watch);
        engine.touch(key);
        engine.judge_pipes(key);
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
            let arrived = engine.slots[key].kind.udp().marks();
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
        self.received.drops = self.received.drops.wrapping_add(socket.habits.drop_offset());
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
