//! A receive from the kernel, and what any receive returns.

use std::io::IoSliceMut;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::io::Errno;
use rustix::net::SocketAddrAny;
use sidelane_flow::Stamp;
use syscalls::{Sysno, syscall};

/// The outcome of a receive.
#[derive(Clone, Copy, Debug, Default)]
pub struct Received {
    /// What the system call would return.
    pub len: usize,
    /// Whether a datagram was longer than the buffers.
    pub truncated: bool,
    /// A datagram's sender, in the socket's address family.
    pub from: Option<SocketAddr>,
    /// Where a datagram arrived. It is sure to be known only if the socket asks for packet information.
    pub arrival: Option<Arrival>,
    /// When the datagram or the last byte arrived, if the socket asks for timestamps.
    pub time: Option<Stamp>,
    /// The same by the NIC's clock, if it asks for that and the NIC has told it.
    pub hardware_time: Option<Stamp>,
    /// The socket's count of drops when a datagram arrived, if it has `SO_RXQ_OVFL`.
    pub drops: u32,
    /// A datagram's traffic class, if the socket asks for that.
    pub traffic_class: u8,
    /// Under `UDP_GRO`, the payload of each datagram that the kernel has merged into this one. Otherwise zero.
    pub segment_size: u16,
    /// What `TCP_INQ` tells: the bytes that a stream still has, or one if only its end is left.
    pub left: u32,
}

/// The contents of `IP_PKTINFO`.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The index of the interface.
    pub interface: u32,
    /// The destination in the packet.
    pub to: IpAddr,
    /// The address that a reply would come from.
    pub local: IpAddr,
}

/// [`receive_from_kernel`] that does not wait.
pub fn receive(fd: RawFd, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Errno> {
    receive_message(fd, parts, flags | libc::MSG_DONTWAIT)
}

/// `recvmsg`, with the sender and what the control messages say.
pub fn receive_from_kernel(fd: BorrowedFd<'_>, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Errno> {
    receive_message(fd.as_raw_fd(), parts, flags)
}

fn receive_message(fd: RawFd, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Errno> {
    // SAFETY: all zeros is a valid value of these C structs.
    let (mut name, mut message): (libc::sockaddr_storage, libc::msghdr) = unsafe { std::mem::zeroed() };
    let mut control = [0u64; 32];
    message.msg_name = (&raw mut name).cast();
    message.msg_namelen = size_of_val(&name) as _;
    message.msg_iov = parts.as_mut_ptr().cast();
    message.msg_iovlen = parts.len() as _;
    message.msg_control = control.as_mut_ptr().cast();
    message.msg_controllen = size_of_val(&control) as _;
    // SAFETY: the header points to live buffers of the stated sizes, and `IoSliceMut` has the layout of `iovec`.
    let len = unsafe { syscall!(Sysno::recvmsg, fd, &raw mut message, flags) };
    let len = len.map_err(|error| Errno::from_raw_os_error(error.into_raw()))?;
    let from = (message.msg_namelen >= 2).then(|| {
        // SAFETY: the kernel has written an address of this length.
        unsafe { SocketAddrAny::read((&raw const name).cast(), message.msg_namelen) }.try_into().ok()
    });
    let truncated = message.msg_flags & libc::MSG_TRUNC != 0;
    Ok(Received { len, truncated, from: from.flatten(), ..read_controls(&message) })
}

fn read_controls(message: &libc::msghdr) -> Received {
    use linux_raw_sys::net::{
        SO_TIMESTAMP_NEW, SO_TIMESTAMP_OLD, SO_TIMESTAMPING_NEW, SO_TIMESTAMPING_OLD, SO_TIMESTAMPNS_NEW,
        SO_TIMESTAMPNS_OLD,
    };
    let (mut found, mut time, mut rest) = (None, None, Received::default());
    // SAFETY: the kernel has filled in the control buffer, and each message's type says what its data is.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(message);
        while let Some(header) = next.as_ref() {
            let number = || libc::CMSG_DATA(next).cast::<u32>().read_unaligned();
            match (header.cmsg_level, header.cmsg_type) {
                (libc::IPPROTO_IP, libc::IP_TOS) => rest.traffic_class = *libc::CMSG_DATA(next),
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => rest.traffic_class = number() as u8,
                (libc::IPPROTO_UDP, libc::UDP_GRO) => rest.segment_size = number() as u16,
                (libc::IPPROTO_TCP, libc::TCP_CM_INQ) => rest.left = number(),
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let info = libc::CMSG_DATA(next).cast::<libc::in_pktinfo>().read_unaligned();
                    let ip = |address: libc::in_addr| IpAddr::V4(Ipv4Addr::from(address.s_addr.to_ne_bytes()));
                    let interface = info.ipi_ifindex as u32;
                    found = Some(Arrival { interface, to: ip(info.ipi_addr), local: ip(info.ipi_spec_dst) });
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let info = libc::CMSG_DATA(next).cast::<libc::in6_pktinfo>().read_unaligned();
                    let to = Ipv6Addr::from(info.ipi6_addr.s6_addr).to_canonical();
                    found = found.or(Some(Arrival { interface: info.ipi6_ifindex, to, local: to }));
                }
                (libc::SOL_SOCKET, libc::SO_RXQ_OVFL) => rest.drops = number(),
                (libc::SOL_SOCKET, kind) if header.cmsg_len >= libc::CMSG_LEN(16) as usize => {
                    let [seconds, part] = libc::CMSG_DATA(next).cast::<[i64; 2]>().read_unaligned();
                    // The finer `SO_TIMESTAMPING` comes last.
                    match kind as u32 {
                        SO_TIMESTAMP_OLD | SO_TIMESTAMP_NEW => time = Stamp::new(seconds, part * 1000),
                        SO_TIMESTAMPNS_OLD | SO_TIMESTAMPNS_NEW => time = Stamp::new(seconds, part),
                        SO_TIMESTAMPING_OLD | SO_TIMESTAMPING_NEW if header.cmsg_len >= libc::CMSG_LEN(48) as usize => {
                            let [.., [whole, fraction]] =
                                libc::CMSG_DATA(next).cast::<[[i64; 2]; 3]>().read_unaligned();
                            (time, rest.hardware_time) =
                                (Stamp::new(seconds, part).or(time), Stamp::new(whole, fraction));
                        }
                        _ => {}
                    }
                }
                _ => {}
            }
            next = libc::CMSG_NXTHDR(message, next);
        }
    }
    Received { arrival: found, time, ..rest }
}
