//! Socket options and queue lengths.
//!
//! A frozen socket still keeps its options, so most are set on it and read back from it. The few that would start
//! its timers, or that servers change with every request, are kept in the lane until the thaw.

use std::sync::Arc;
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET, TCP_CORK, TCP_NODELAY, TCP_QUICKACK};
use linux_raw_sys::net::{self, tcp_info};
use rustix::io::Errno;
use sidelane_flow::{Mode, Options, Protocol, Reason, Time};
use sidelane_linux::options::{self, Support, support};

use super::datagram;
use super::groups::{Change, set_group_option};
use super::transfer::Clock;
use crate::entry::{Entry, detour, enter};
use crate::lane::Kind;
use crate::os::clock::now;
use crate::os::sys;
use crate::promotion::{established, promote};
use crate::state::place::Place;
use crate::state::socket::Socket;
use crate::switch::{moves, timers};
use crate::visit::Visit;
use crate::{runtime, stats};

const TIMESTAMP_OPTIONS: [u32; 6] = [
    net::SO_TIMESTAMP_OLD,
    net::SO_TIMESTAMP_NEW,
    net::SO_TIMESTAMPNS_OLD,
    net::SO_TIMESTAMPNS_NEW,
    net::SO_TIMESTAMPING_OLD,
    net::SO_TIMESTAMPING_NEW,
];

/// What an `ioctl` measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QueueLength {
    /// `FIONREAD`.
    Unread,
    /// `SIOCOUTQ`.
    Unacknowledged,
    /// `SIOCOUTQNSD`.
    Unsent,
}

/// The switch in `options` that the lane keeps for this option.
fn kept(options: &mut Options, level: i32, name: i32) -> Option<&mut bool> {
    match (level, name) {
        (IPPROTO_TCP, TCP_NODELAY) => Some(&mut options.no_delay),
        (IPPROTO_TCP, TCP_CORK) => Some(&mut options.cork),
        (SOL_SOCKET, libc::SO_KEEPALIVE) => Some(&mut options.keep_alive.enabled),
        _ => None,
    }
}

/// `setsockopt`.
pub fn set_option(socket: &Arc<Socket>, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
    if let Some(change) = Change::by(level, name, value).filter(|_| socket.protocol() == Protocol::Udp) {
        return set_group_option(socket, &change, level, name, value);
    }
    let is_port_program = matches!(name as u32, net::SO_ATTACH_REUSEPORT_CBPF | net::SO_ATTACH_REUSEPORT_EBPF);
    if (level, socket.protocol()) == (SOL_SOCKET, Protocol::Udp) && is_port_program {
        moves::note_port_program(&mut runtime::current().link.lock());
    }
    timers::end_if(socket, |head_start| level == IPPROTO_TCP && head_start.own_value(name).is_some());
    let set = || sys::set_option(socket.fd(), level, name, value).inspect(|()| socket.habits.note(level, name, value));
    let support = support(socket.protocol(), level, name, value);
    if support == Support::Unknown {
        let _visit = crate::entry::visit(socket).unwrap_or_else(|| detour(socket, "setsockopt"));
        set()?;
        stats::note_detail(Reason::UnusualOption, &options::name(level, name));
        note_unknown_option(socket);
        return Ok(());
    }
    let (mut engine, key) = match enter(socket) {
        Entry::Lane(engine, key) => (engine, key),
        _held => return set(),
    };
    if let Kind::Tcp(tcp) = &mut engine.slots[key].kind
        && let is_quick_ack = (level, name) == (IPPROTO_TCP, TCP_QUICKACK)
        && (is_quick_ack || kept(&mut tcp.options, level, name).is_some())
    {
        let on = i32::from_ne_bytes(*value.first_chunk().ok_or(Errno::INVAL)?) != 0;
        match kept(&mut tcp.options, level, name) {
            Some(switch) => *switch = on,
            None if on => tcp.connection.quick_ack(),
            None => {}
        }
        tcp.connection.set_options(&tcp.options);
        engine.after_send(key);
        return Ok(());
    }
    // Servers set these with every request.
    if let Some(piped) = engine.pipes.get(key)
        && level == IPPROTO_TCP
        && [TCP_CORK, TCP_NODELAY, TCP_QUICKACK].contains(&name)
    {
        set()?;
        match (name, value.iter().take(size_of::<i32>()).any(|byte| *byte != 0)) {
            (TCP_CORK, is_on) => piped.set_cork(is_on),
            (TCP_NODELAY, true) => _ = piped.release(Time::NEVER),
            _ => {}
        }
        engine.after_piping(key, 0);
        return Ok(());
    }
    if support == Support::Examined {
        drop(engine);
        // The agent looks at the options again before the next promotion.
        let visit = detour(socket, "setsockopt");
        let outcome = set();
        drop(visit);
        if socket.has_joined() {
            established(socket);
        } else if level == SOL_SOCKET && TIMESTAMP_OPTIONS.contains(&(name as u32)) {
            // A refusal is noted in the record. A UDP socket's flows come back with their next datagrams.
            let _ = promote(socket);
        }
        return outcome;
    }
    // QUIC programs set the same traffic class before every send.
    let setting =
        value.try_into().ok().filter(|_| socket.protocol() == Protocol::Udp).map(|value| (level, name, value));
    if setting.is_some() && setting == *engine.last_setting(key) {
        return Ok(());
    }
    // What has arrived fits the buffer that it found.
    engine.drain(now());
    set()?;
    *engine.last_setting(key) = setting;
    socket.read_habits();
    engine.reread_options(key);
    engine.look_at_pipe(key, 0);
    engine.after_send(key);
    Ok(())
}

fn note_unknown_option(socket: &Socket) {
    socket.record.lock().has_unknown_option = true;
    socket.refuse(Reason::UnusualOption);
}

/// Notes that `socket` has the options of the `listener` that accepted it.
pub fn inherit_options(socket: &Socket, listener: &Socket) {
    // Another process may have made it listen.
    if !listener.is_pinned() {
        listener.refuse(Reason::Listening);
    }
    let is_unknown = listener.record.lock().has_unknown_option;
    if is_unknown {
        note_unknown_option(socket);
    }
}

/// `getsockopt`. Returns the length of the answer.
pub fn option(socket: &Arc<Socket>, level: i32, name: i32, value: &mut [u8]) -> Result<usize, Errno> {
    let is_error = (level, name) == (SOL_SOCKET, libc::SO_ERROR);
    let mut entry = enter_up_to_date(socket);
    if (level, name, socket.protocol()) == (IPPROTO_TCP, libc::TCP_INFO, Protocol::Tcp) {
        return info(socket, entry, value);
    }
    let answer = match &mut entry {
        Entry::Lane(engine, key) if matches!(engine.slots[*key].kind, Kind::Tcp(_)) => {
            let tcp = engine.slots[*key].kind.tcp();
            match (level, name) {
                (SOL_SOCKET, libc::SO_ERROR) | (IPPROTO_TCP, libc::TCP_REPAIR) => Some(0),
                (IPPROTO_TCP, libc::TCP_MAXSEG) => Some(tcp.connection.info().mss.into()),
                _ => kept(&mut tcp.options, level, name).map(|switch| i32::from(*switch)),
            }
        }
        Entry::Wrecked if is_error => {
            Some(socket.with_wreck(|wreck| wreck.error.take().map_or(0, Errno::raw_os_error)))
        }
        _ if level == IPPROTO_TCP => socket.record.lock().head_start.as_ref().and_then(|it| it.own_value(name)),
        _ => None,
    };
    let Some(answer) = answer else {
        let len = sys::option(socket.fd(), level, name, value)?;
        if (level, name as u32, socket.protocol()) == (SOL_SOCKET, net::SO_MEMINFO, Protocol::Udp) {
            amend_memory_info(socket, &mut entry, &mut value[..len]);
        }
        // This is how a program learns that its non-blocking connect has ended.
        if is_error && matches!(entry, Entry::Kernel(_)) {
            drop(entry);
            established(socket);
        }
        return Ok(len);
    };
    let len = value.len().min(size_of_val(&answer));
    value[..len].copy_from_slice(&answer.to_ne_bytes()[..len]);
    Ok(len)
}

/// Adds a lane's queue and its drops to what `SO_MEMINFO` says of a UDP socket.
fn amend_memory_info(socket: &Socket, entry: &mut Entry, value: &mut [u8]) {
    let mut amend = |index: i32, change: &dyn Fn(u32) -> u32| {
        if let Some(word) = value.as_chunks_mut().0.get_mut(index as usize) {
            *word = change(u32::from_ne_bytes(*word)).to_ne_bytes();
        }
    };
    let Entry::Lane(engine, key) = entry else {
        return amend(libc::SK_MEMINFO_DROPS, &|count| count.wrapping_add(socket.habits.drop_offset()));
    };
    engine.drain(now());
    let core = &mut engine.core;
    let udp = &*core.slots[*key].kind.udp();
    amend(libc::SK_MEMINFO_RMEM_ALLOC, &|bytes| bytes.saturating_add(udp.queue.charge() as u32));
    amend(libc::SK_MEMINFO_DROPS, &|_| udp.drop_count(udp.kernel_losses(socket, &core.watch)));
}

/// Takes a connection's pending error, as `recvmmsg` does before it looks for bytes. A datagram's receive does so anyway.
pub fn take_stream_error(socket: &Arc<Socket>) -> Option<Errno> {
    let mut value = [0; 4];
    (socket.protocol() == Protocol::Tcp).then(|| option(socket, SOL_SOCKET, libc::SO_ERROR, &mut value));
    Some(i32::from_ne_bytes(value)).filter(|error| *error != 0).map(Errno::from_raw_os_error)
}

/// The length of a queue, or a visit for asking the kernel.
pub fn queue_length(socket: &Arc<Socket>, which: QueueLength) -> Result<usize, Visit> {
    let (mut engine, key) = match enter_up_to_date(socket) {
        Entry::Lane(engine, key) => (engine, key),
        Entry::Kernel(visit) => return Err(visit),
        Entry::Wrecked if which == QueueLength::Unread => return Ok(socket.with_wreck(|wreck| wreck.unread.len())),
        Entry::Wrecked => return Ok(0),
    };
    if let Some(piped) = engine.pipes.get(key) {
        let fd = socket.fd();
        return Ok(match which {
            QueueLength::Unread => piped.unread() + rustix::io::ioctl_fionread(sys::borrow(fd)).unwrap_or(0) as usize,
            _ => piped.unsent() + sys::output_queue(fd) as usize,
        });
    }
    let length = match (&engine.slots[key].kind, which) {
        (Kind::Tcp(tcp), QueueLength::Unread) => Some(tcp.connection.unread()),
        (Kind::Tcp(tcp), QueueLength::Unacknowledged) => Some(tcp.connection.queued()),
        (Kind::Tcp(tcp), QueueLength::Unsent) => Some(tcp.connection.unsent()),
        (Kind::Udp(_), QueueLength::Unread) => {
            engine.ask_kernel(key, now());
            let is_ours = !datagram::is_kernels_turn(&mut engine, key, &mut Clock::default());
            is_ours.then(|| engine.slots[key].kind.udp().queue.next_len().unwrap_or(0))
        }
        _ => None,
    };
    length.ok_or_else(|| Visit::aside(socket))
}

/// Holds the socket, once its lane has taken in what has come.
fn enter_up_to_date(socket: &Arc<Socket>) -> Entry {
    if let Place::Lane(lane, _) = socket.place.get() {
        runtime::current().lanes.all[lane].drive(now());
    }
    enter(socket)
}

/// `TCP_INFO`, as far as the caller has room and the kernel knows its fields.
fn info(socket: &Socket, mut entry: Entry, value: &mut [u8]) -> Result<usize, Errno> {
    let (len, now) = (sys::option(socket.fd(), IPPROTO_TCP, libc::TCP_INFO, value)?, now());
    let (connection, piped) = match &mut entry {
        Entry::Lane(engine, key) if engine.mode == Mode::Pipe => {
            let idle = now.since(engine.slots[*key].last_used);
            (None, engine.pipes.get(*key).map(|piped| piped.totals(idle)))
        }
        Entry::Lane(engine, key) => {
            engine.settle(now);
            (Some(&engine.slots[*key].kind.tcp().connection), None)
        }
        _ => (None, None),
    };
    let record = socket.record.lock();
    if record.history.is_none() && piped.is_none() && record.piped == [0; 2] {
        return Ok(len);
    }
    type Bytes = [u8; size_of::<tcp_info>()];
    let mut info = match (connection, &record.history) {
        (Some(connection), Some(history)) => history.in_lane(connection, now),
        (_, history) => {
            // The caller's buffer may end before the counts that the times depend on.
            let mut whole = [0; size_of::<tcp_info>()];
            sys::option(socket.fd(), IPPROTO_TCP, libc::TCP_INFO, &mut whole)?;
            // SAFETY: the structure is made of integers.
            let info = unsafe { std::mem::transmute::<Bytes, tcp_info>(whole) };
            history.as_ref().map_or(info, |history| history.add_to(info, now))
        }
    };
    for ([sent, received], idle) in [(record.piped, Duration::MAX)].into_iter().chain(piped) {
        (info.tcpi_bytes_sent, info.tcpi_bytes_acked) = (info.tcpi_bytes_sent + sent, info.tcpi_bytes_acked + sent);
        info.tcpi_bytes_received += received;
        for age in [&mut info.tcpi_last_data_sent, &mut info.tcpi_last_data_recv, &mut info.tcpi_last_ack_recv] {
            *age = idle.as_millis().min((*age).into()) as u32;
        }
    }
    // SAFETY: the structure has no padding.
    let bytes = unsafe { std::mem::transmute::<tcp_info, Bytes>(info) };
    let known = len.min(bytes.len());
    value[..known].copy_from_slice(&bytes[..known]);
    Ok(len)
}
