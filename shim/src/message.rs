//! Buffers, vectors and control messages between C and Rust.
//!
//! Arguments that the kernel would refuse give `None`, and the call is then left to the kernel for its errno.

use std::ffi::{c_int, c_void};
use std::io::IoSliceMut;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{ptr, slice};

use libc::{cmsghdr, in_addr, in_pktinfo, in6_addr, in6_pktinfo, iovec, msghdr};
use sidelane_flow::{Protocol, mapped};
use sidelane_runtime::{Arrival, Destination, PacketInfo, Received, Socket, Stamp};

/// The kernel moves no more in one call.
const MOST_BYTES: usize = 0x7fff_f000;
/// The kernel refuses more before it looks at the socket.
pub const MOST_PARTS: usize = libc::UIO_MAXIOV as usize;

/// One buffer as a vector.
#[inline]
pub fn single(buffer: *const c_void, len: usize) -> iovec {
    iovec { iov_base: buffer.cast_mut(), iov_len: len }
}

/// The one buffer of `count` vectors, if there is just one and it is neither empty nor absurd.
///
/// # Safety
/// `parts` is null or points to `count` vectors.
#[inline(always)]
pub unsafe fn sole_part(parts: *const iovec, count: usize) -> Option<*mut [u8]> {
    // SAFETY: the caller vouches for the vector.
    let part = if count == 1 { unsafe { parts.as_ref() }? } else { return None };
    let is_sound = !part.iov_base.is_null() && (1..=MOST_BYTES).contains(&part.iov_len);
    is_sound.then(|| ptr::slice_from_raw_parts_mut(part.iov_base.cast(), part.iov_len))
}

/// Whether a vectored call has no bytes to move. Unlike `read` and `write`, it then returns before the protocol.
///
/// # Safety
/// `parts` is null or points to `count` vectors.
#[inline]
pub unsafe fn is_empty(parts: *const iovec, count: c_int) -> bool {
    let count = Some(count as usize).filter(|count| *count == 0 || (*count <= MOST_PARTS && !parts.is_null()));
    // SAFETY: the caller vouches for the vectors.
    count.is_some_and(|count| (0..count).all(|at| unsafe { (*parts.add(at)).iov_len } == 0))
}

/// Lends `count` vectors as `IoSlice` or `IoSliceMut`, which have their layout.
///
/// # Safety
/// `T` is one of those two, and the vectors describe memory that may be used so.
#[inline(always)]
pub unsafe fn with_parts<T, R>(parts: *const iovec, count: usize, lend: impl FnOnce(&mut [T]) -> R) -> Option<R> {
    const { assert!(size_of::<T>() == size_of::<IoSliceMut<'_>>()) };
    // SAFETY: the caller vouches for the vector, and the layouts are the same.
    unsafe {
        match sole_part(parts, count) {
            Some(part) => Some(lend(slice::from_mut(&mut std::mem::transmute_copy(&single(part.cast(), part.len()))))),
            _ => with_any_parts(parts, count, lend),
        }
    }
}

/// # Safety
/// As for [`with_parts`].
#[inline(never)]
unsafe fn with_any_parts<T, R>(parts: *const iovec, count: usize, lend: impl FnOnce(&mut [T]) -> R) -> Option<R> {
    if count > MOST_PARTS || (parts.is_null() && count > 0) {
        return None;
    }
    // SAFETY: the caller vouches for `count` vectors.
    let parts = if count == 0 { &[] } else { unsafe { slice::from_raw_parts(parts, count) } };
    if parts.iter().any(|part| part.iov_len > MOST_BYTES || (part.iov_base.is_null() && part.iov_len > 0)) {
        return None;
    }
    // The program's array may be read-only, and a Rust slice may not be null even when it is empty.
    let sound = |part: &iovec| if part.iov_len == 0 { single(ptr::dangling(), 0) } else { *part };
    // SAFETY: the layouts are the same.
    let lend = |copy: &mut [iovec]| lend(unsafe { slice::from_raw_parts_mut(copy.as_mut_ptr().cast(), copy.len()) });
    Some(match parts {
        _ if count <= 16 => lend(
            &mut std::array::from_fn::<_, 16, _>(|at| parts.get(at).map_or(single(ptr::null(), 0), sound))[..count],
        ),
        _ => lend(&mut parts.iter().map(sound).collect::<Vec<_>>()),
    })
}

/// The level, type and data of each control message.
///
/// # Safety
/// The header's control buffer is valid.
unsafe fn controls(message: &msghdr) -> impl Iterator<Item = (c_int, c_int, &[u8])> {
    let mut rest = match message.msg_control.is_null() {
        true => &[][..],
        // SAFETY: the caller vouches for it.
        false => unsafe { slice::from_raw_parts(message.msg_control.cast::<u8>(), message.msg_controllen) },
    };
    std::iter::from_fn(move || {
        let header: cmsghdr = value(rest.get(..size_of::<cmsghdr>())?)?;
        let data = rest.get(size_of::<cmsghdr>()..header.cmsg_len)?;
        rest = rest.get(header.cmsg_len.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
        Some((header.cmsg_level, header.cmsg_type, data))
    })
}

/// Reads a C struct of integers.
fn value<T: Copy>(bytes: &[u8]) -> Option<T> {
    // SAFETY: the size is checked, and any bytes make such a struct.
    (bytes.len() == size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

/// The descriptors that a message passes.
///
/// # Safety
/// The header's control buffer is valid.
pub unsafe fn passed_fds(message: &msghdr) -> impl Iterator<Item = c_int> {
    // SAFETY: the caller vouches for it.
    let rights =
        unsafe { controls(message) }.filter(|(level, kind, _)| (*level, *kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS));
    rights.flat_map(|(_, _, data)| data.chunks_exact(size_of::<c_int>()).filter_map(value))
}

/// The peer that a message names, if any; `None` if that is no address of the socket's family.
///
/// # Safety
/// The header's name is valid.
#[inline(always)]
pub unsafe fn peer(socket: &Socket, message: &msghdr) -> Option<Option<SocketAddr>> {
    if message.msg_name.is_null() || socket.protocol() == Protocol::Tcp {
        return Some(None);
    }
    // SAFETY: the caller vouches for it.
    let to = unsafe { crate::address::read(message.msg_name.cast(), message.msg_namelen) };
    to.filter(|to| to.is_ipv6() == socket.is_ipv6()).map(Some)
}

/// Where a message goes, unless it asks for something that only the kernel does.
///
/// # Safety
/// The header's name and control buffer are valid.
#[inline]
pub unsafe fn destination(socket: &Socket, message: &msghdr) -> Option<Destination> {
    // SAFETY: the caller vouches for it.
    let mut destination = Destination { to: unsafe { peer(socket, message) }?, ..Destination::default() };
    if message.msg_controllen == 0 {
        return Some(destination);
    }
    // The kernel reads the messages of the family that the datagram has on the wire.
    let to = destination.to.or_else(|| socket.connected_peer());
    let is_ipv4 = to.is_some_and(|to| to.ip().to_canonical().is_ipv4());
    let class = |data: &[u8]| value::<c_int>(data).and_then(|class| u8::try_from(class).ok());
    let mut rest = message.msg_controllen;
    // SAFETY: the caller vouches for it.
    for (level, kind, data) in unsafe { controls(message) } {
        rest = rest.saturating_sub((size_of::<cmsghdr>() + data.len()).next_multiple_of(size_of::<usize>()));
        match (level, kind) {
            (libc::IPPROTO_IP, libc::IP_PKTINFO) if is_ipv4 => {
                let info: in_pktinfo = value(data)?;
                destination.source = Some(info.ipi_spec_dst.s_addr.to_ne_bytes().into());
                destination.interface = info.ipi_ifindex as u32;
            }
            (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) if socket.is_ipv6() => {
                let info: in6_pktinfo = value(data)?;
                (destination.source, destination.interface) = (Some(info.ipi6_addr.s6_addr.into()), info.ipi6_ifindex);
            }
            (libc::IPPROTO_IP, libc::IP_TOS) if is_ipv4 => {
                destination.traffic_class = Some(value(data).or(class(data))?)
            }
            (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) if !is_ipv4 => destination.traffic_class = Some(class(data)?),
            (libc::IPPROTO_UDP, libc::UDP_SEGMENT) => destination.segment_size = Some(value(data)?),
            _ => return None,
        }
    }
    destination.source.take_if(|source| source.is_unspecified());
    // A header that is left over is malformed.
    (rest < size_of::<cmsghdr>()).then_some(destination)
}

/// Writes the control messages that the socket asks for, and sets the header's length and `MSG_CTRUNC`.
///
/// # Safety
/// The header's control buffer is valid.
#[inline]
pub unsafe fn write_controls(socket: &Socket, received: &Received, message: &mut msghdr) {
    let room = std::mem::take(&mut message.msg_controllen);
    if received.time.or(received.hardware_time).is_some() {
        // SAFETY: the caller vouches for the buffer.
        unsafe { write_timestamps(socket, received, message, room) };
    }
    if socket.habits.tells_drops()
        && let drops @ 1.. = socket.habits.tell_drops(received.drops)
    {
        // SAFETY: the caller vouches for the buffer.
        unsafe { append(message, room, libc::SOL_SOCKET, libc::SO_RXQ_OVFL, drops) };
    }
    if socket.habits.tells_rest() {
        // SAFETY: the caller vouches for the buffer.
        unsafe { append(message, room, libc::IPPROTO_TCP, libc::TCP_CM_INQ, received.left) };
    }
    if received.segment_size != 0 {
        // SAFETY: the caller vouches for the buffer.
        unsafe { append(message, room, libc::IPPROTO_UDP, libc::UDP_GRO, c_int::from(received.segment_size)) };
    }
    let Some(from) = received.from else { return };
    let wanted = socket.habits.packet_info();
    if let Some(arrival) = received.arrival {
        // SAFETY: the caller vouches for the buffer.
        unsafe { write_packet_info(wanted, arrival, message, room) };
    }
    // SAFETY: the caller vouches for the buffer.
    unsafe {
        match (wanted.ipv4_class || wanted.ipv6_class).then(|| from.ip().to_canonical().is_ipv4()) {
            Some(true) if wanted.ipv4_class => {
                append(message, room, libc::IPPROTO_IP, libc::IP_TOS, received.traffic_class)
            }
            Some(false) if wanted.ipv6_class => {
                append(message, room, libc::IPPROTO_IPV6, libc::IPV6_TCLASS, c_int::from(received.traffic_class));
            }
            _ => {}
        }
    }
}

/// # Safety
/// The header's control buffer is null or has `room` bytes.
#[inline]
unsafe fn write_packet_info(
    wanted: PacketInfo,
    Arrival { interface, to, local }: Arrival,
    message: &mut msghdr,
    room: usize,
) {
    if wanted.ipv6 {
        let info = in6_pktinfo { ipi6_addr: in6_addr { s6_addr: mapped(to).octets() }, ipi6_ifindex: interface };
        // SAFETY: the caller vouches for the buffer.
        unsafe { append(message, room, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info) };
    }
    if let (true, IpAddr::V4(to), IpAddr::V4(local)) = (wanted.ipv4, to, local) {
        let raw = |ip: Ipv4Addr| in_addr { s_addr: u32::from_ne_bytes(ip.octets()) };
        let info = in_pktinfo { ipi_ifindex: interface as c_int, ipi_spec_dst: raw(local), ipi_addr: raw(to) };
        // SAFETY: the caller vouches for the buffer.
        unsafe { append(message, room, libc::IPPROTO_IP, libc::IP_PKTINFO, info) };
    }
}

/// With 64-bit words, the old and the new forms of each message differ only in their type.
///
/// # Safety
/// The header's control buffer is null or has `room` bytes.
unsafe fn write_timestamps(socket: &Socket, received: &Received, message: &mut msghdr, room: usize) {
    const SO_TIMESTAMP_NEW: c_int = 63;
    let words = |time: Option<Stamp>| {
        time.map(Stamp::since_epoch).map_or([0; 2], |it| [it.as_secs(), it.subsec_nanos().into()])
    };
    let (wanted, [seconds, nanoseconds]) = (socket.habits.timestamps(), words(received.time));
    let (plain, extended) = (c_int::from(wanted.plain), c_int::from(wanted.extended));
    if plain != 0 {
        let part =
            if matches!(plain, libc::SO_TIMESTAMP | SO_TIMESTAMP_NEW) { nanoseconds / 1000 } else { nanoseconds };
        // SAFETY: the caller vouches for the buffer.
        unsafe { append(message, room, libc::SOL_SOCKET, plain, [seconds, part]) };
    }
    let (software, hardware) =
        (received.time.filter(|_| wanted.software), received.hardware_time.filter(|_| wanted.hardware));
    if software.or(hardware).is_some() {
        // SAFETY: the caller vouches for the buffer.
        unsafe { append(message, room, libc::SOL_SOCKET, extended, [software, None, hardware].map(words)) };
    }
}

/// Has `amend` change the count of drops in a message that the kernel has written, with `room` for its control messages.
///
/// # Safety
/// The header's control buffer is null or has `room` bytes.
#[cold]
pub unsafe fn amend_drops(message: &mut msghdr, room: usize, amend: impl FnOnce(u32) -> u32) {
    // SAFETY: the caller vouches for the buffer, in which the count lies behind its header.
    unsafe {
        let is_count = |&(level, kind, _): &(_, _, _)| (level, kind) == (libc::SOL_SOCKET, libc::SO_RXQ_OVFL);
        let found = controls(message).find(is_count).map(|(.., data)| (data.as_ptr().addr(), value::<u32>(data)));
        // The kernel leaves out a count of zero.
        match found.map_or(Some(0), |(_, count)| count).map(|count| (found, amend(count))) {
            Some((Some((at, _)), 0)) => {
                let start = at - size_of::<cmsghdr>() - message.msg_control.addr();
                let all = slice::from_raw_parts_mut(message.msg_control.cast::<u8>(), message.msg_controllen);
                let end = all.len().min(start + libc::CMSG_SPACE(size_of::<u32>() as u32) as usize);
                all.copy_within(end.., start);
                message.msg_controllen -= end - start;
            }
            Some((Some((at, _)), count)) => message.msg_control.with_addr(at).cast::<u32>().write_unaligned(count),
            Some((None, count @ 1..)) => append(message, room, libc::SOL_SOCKET, libc::SO_RXQ_OVFL, count),
            _ => {}
        }
    }
}

/// Adds a control message, cut short as the kernel would.
///
/// # Safety
/// The header's control buffer is null or has `room` bytes.
unsafe fn append<T: Copy>(message: &mut msghdr, room: usize, level: c_int, kind: c_int, data: T) {
    #[repr(C)]
    struct Control<T>(cmsghdr, T);
    let left = if message.msg_control.is_null() { 0 } else { room - message.msg_controllen };
    let whole = size_of::<cmsghdr>() + size_of::<T>();
    if left < whole {
        message.msg_flags |= libc::MSG_CTRUNC;
    }
    if left >= size_of::<cmsghdr>() {
        let control = Control(cmsghdr { cmsg_len: whole.min(left), cmsg_level: level, cmsg_type: kind }, data);
        // SAFETY: no more is written than is left.
        unsafe {
            let target = message.msg_control.cast::<u8>().add(message.msg_controllen);
            target.copy_from_nonoverlapping((&raw const control).cast(), control.0.cmsg_len);
        }
        message.msg_controllen += size_of::<Control<T>>().min(left);
    }
}

/// A header without a name or control messages.
#[inline]
pub fn header(parts: *const iovec, count: usize) -> msghdr {
    // SAFETY: all zeros is a valid header.
    msghdr { msg_iov: parts.cast_mut(), msg_iovlen: count, ..unsafe { std::mem::zeroed() } }
}
