//! System calls that rustix lacks, or does not offer with a signal mask.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SocketAddrAny};
use syscalls::{Sysno, syscall};

use crate::lane::Stamp;
use crate::policy::crowding::Usage;
use crate::socket::{Arrival, Received};
use crate::wait::epoll::Event;

/// A set of signals as the kernel takes it: signal `n` is bit `n - 1`.
pub(crate) type Signals = u64;

fn errno(error: syscalls::Errno) -> Errno {
    Errno::from_raw_os_error(error.into_raw())
}

fn pointer(mask: Option<&Signals>) -> *const Signals {
    mask.map_or(std::ptr::null(), std::ptr::from_ref)
}

/// Lends a number that the application or [`super::private`] owns, for one system call.
#[inline]
pub(crate) fn borrow<'a>(fd: RawFd) -> BorrowedFd<'a> {
    // SAFETY: the number is not -1. If its owner closes it meanwhile, the call fails as the owner's own would.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { RawFd::MAX } else { fd }) }
}

pub(crate) const NO_TIME: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 0 };

pub(crate) fn readable(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

/// The timeout is a cell because a signal handler may zero it up to the moment that the kernel reads it.
pub(crate) fn ppoll(
    fds: &mut [libc::pollfd],
    timeout: &std::cell::Cell<libc::timespec>,
    mask: Option<&Signals>,
) -> Result<usize, Errno> {
    // SAFETY: the pointers are to live values of the types and lengths that the call takes.
    unsafe { syscall!(Sysno::ppoll, fds.as_mut_ptr(), fds.len(), timeout.as_ptr(), pointer(mask), 8) }.map_err(errno)
}

/// What the calling thread has used so far.
pub(crate) fn usage() -> Option<Usage> {
    let mut usage = MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the call takes a pointer to this type, and fills all of it if it succeeds.
    let usage = unsafe {
        syscall!(Sysno::getrusage, libc::RUSAGE_THREAD, usage.as_mut_ptr()).ok()?;
        usage.assume_init()
    };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    Some(Usage {
        cpu: time(usage.ru_utime) + time(usage.ru_stime),
        switches: (usage.ru_nvcsw + usage.ru_nivcsw) as u64,
    })
}

/// The events that `fd` has now.
pub(crate) fn events(fd: RawFd) -> u32 {
    events_among(fd, libc::POLLIN | libc::POLLRDNORM | libc::POLLRDHUP)
}

pub(crate) fn events_among(fd: RawFd, events: i16) -> u32 {
    let mut fds = [libc::pollfd { fd, events, revents: 0 }];
    let _ = ppoll(&mut fds, &NO_TIME.into(), None);
    fds[0].revents as u32
}

/// Waits until `timeout` has run out, or not at all without one.
pub(crate) fn epoll_wait(
    fd: RawFd,
    events: &mut [MaybeUninit<Event>],
    timeout: Option<(&std::cell::Cell<libc::timespec>, Option<&Signals>)>,
) -> Result<usize, Errno> {
    let (list, room) = (events.as_mut_ptr(), events.len());
    // SAFETY: the pointers are to live values of the types and lengths that the calls take.
    unsafe {
        match timeout {
            Some((timeout, mask)) => syscall!(Sysno::epoll_pwait2, fd, list, room, timeout.as_ptr(), pointer(mask), 8),
            None => syscall!(Sysno::epoll_pwait, fd, list, room, 0, 0, 8),
        }
    }
    .map_err(errno)
}

pub(crate) fn epoll_ctl(epoll: RawFd, operation: i32, fd: RawFd, event: Event) -> Result<(), Errno> {
    // SAFETY: `Event` has the kernel's layout, and outlives the call.
    unsafe { syscall!(Sysno::epoll_ctl, epoll, operation, fd, &raw const event) }.map(drop).map_err(errno)
}

pub(crate) fn int_option(fd: RawFd, level: i32, name: i32) -> Result<i32, Errno> {
    let (mut value, mut length) = (0i32, 4u32);
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    unsafe { syscall!(Sysno::getsockopt, fd, level, name, &raw mut value, &raw mut length) }.map_err(errno)?;
    Ok(value)
}

/// Returns how much of `value` was written.
pub(crate) fn option(fd: RawFd, level: i32, name: i32, value: &mut [u8]) -> Result<usize, Errno> {
    let mut length = value.len() as u32;
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    unsafe { syscall!(Sysno::getsockopt, fd, level, name, value.as_mut_ptr(), &raw mut length) }.map_err(errno)?;
    Ok(length as usize)
}

pub(crate) fn set_option(fd: RawFd, level: i32, name: i32, value: &[u8]) -> Result<(), Errno> {
    // SAFETY: the kernel reads at most the slice.
    unsafe { syscall!(Sysno::setsockopt, fd, level, name, value.as_ptr(), value.len()) }.map(drop).map_err(errno)
}

/// Sends `SIGPIPE` to this thread, as the kernel does for a write to a broken connection.
pub(crate) fn raise_broken_pipe() {
    let (process, thread) = (rustix::process::getpid().as_raw_pid(), rustix::thread::gettid().as_raw_pid());
    // SAFETY: the call takes no pointers.
    let _ = unsafe { syscall!(Sysno::tgkill, process, thread, libc::SIGPIPE) };
}

/// [`receive_from_kernel`] that does not wait.
pub(crate) fn receive(fd: RawFd, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Errno> {
    receive_from_kernel(borrow(fd), parts, flags | libc::MSG_DONTWAIT)
}

/// `recvmsg`, with the sender, the packet information and the time of arrival.
pub fn receive_from_kernel(fd: BorrowedFd<'_>, parts: &mut [IoSliceMut<'_>], flags: i32) -> Result<Received, Errno> {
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
    let len = unsafe { syscall!(Sysno::recvmsg, fd.as_raw_fd(), &raw mut message, flags) }.map_err(errno)?;
    let from = (message.msg_namelen >= 2).then(|| {
        // SAFETY: the kernel has written an address of this length.
        unsafe { SocketAddrAny::read((&raw const name).cast(), message.msg_namelen) }.try_into().ok()
    });
    let truncated = message.msg_flags & libc::MSG_TRUNC != 0;
    let (arrival, time) = read_controls(&message);
    Ok(Received { len, truncated, from: from.flatten(), arrival, time })
}

fn read_controls(message: &libc::msghdr) -> (Option<Arrival>, Option<Stamp>) {
    use linux_raw_sys::net::{
        SO_TIMESTAMP_NEW, SO_TIMESTAMP_OLD, SO_TIMESTAMPING_NEW, SO_TIMESTAMPING_OLD, SO_TIMESTAMPNS_NEW,
        SO_TIMESTAMPNS_OLD,
    };
    let (mut found, mut time) = (None, None);
    // SAFETY: the kernel has filled in the control buffer, and each message's type says what its data is.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(message);
        while let Some(header) = next.as_ref() {
            match (header.cmsg_level, header.cmsg_type) {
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
                (libc::SOL_SOCKET, kind) if header.cmsg_len >= libc::CMSG_LEN(16) as usize => {
                    let [seconds, part] = libc::CMSG_DATA(next).cast::<[i64; 2]>().read_unaligned();
                    // The finer `SO_TIMESTAMPING` comes last.
                    match kind as u32 {
                        SO_TIMESTAMP_OLD | SO_TIMESTAMP_NEW => time = Stamp::new(seconds, part * 1000),
                        SO_TIMESTAMPNS_OLD | SO_TIMESTAMPNS_NEW | SO_TIMESTAMPING_OLD | SO_TIMESTAMPING_NEW => {
                            time = Stamp::new(seconds, part);
                        }
                        _ => {}
                    }
                }
                _ => {}
            }
            next = libc::CMSG_NXTHDR(message, next);
        }
    }
    (found, time)
}

/// `sendmsg` that does not wait.
pub(crate) fn send(fd: RawFd, parts: &[IoSlice<'_>], to: Option<SocketAddr>, flags: i32) -> Result<usize, Errno> {
    let flags = rustix::net::SendFlags::from_bits_retain((flags | libc::MSG_DONTWAIT) as u32);
    let control = &mut SendAncillaryBuffer::default();
    match to {
        Some(to) => rustix::net::sendmsg_addr(borrow(fd), &to, parts, control, flags),
        None => rustix::net::sendmsg(borrow(fd), parts, control, flags),
    }
}

/// The bytes that the kernel has yet to send on a socket.
pub(crate) fn output_queue(fd: RawFd) -> i32 {
    let mut bytes = 0i32;
    // SAFETY: the request writes one `int`.
    let _ = unsafe { syscall!(Sysno::ioctl, fd, libc::TIOCOUTQ, &raw mut bytes) };
    bytes
}
