//! Socket options and queue lengths as typed constants. No call here is a cancellation point.

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, IPPROTO_UDP, SOL_SOCKET, c_int};
use linux_raw_sys::net::{self, tcp_info, tcp_repair_window};
use rustix::io::Errno;

use crate::{Error, Step};

/// A type that the kernel may read and fill.
///
/// # Safety
/// Every bit pattern must be a valid value.
pub unsafe trait Plain: Copy {}

macro_rules! plain {
    ($($type:ty),*) => {
        // SAFETY: integers, and structures of nothing else.
        $(unsafe impl Plain for $type {})*
    };
}
plain!(u8, i32, u32, u64, tcp_info, tcp_repair_window);

// SAFETY: an array of plain values.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// A socket option whose value is a `T`.
#[derive(Clone, Copy)]
pub struct Opt<T = i32> {
    /// Its name in the manual.
    pub name: &'static str,
    level: c_int,
    number: c_int,
    value: PhantomData<T>,
}

impl<T: Plain> Opt<T> {
    pub const fn new(name: &'static str, level: c_int, number: u32) -> Self {
        Self { name, level, number: number as c_int, value: PhantomData }
    }

    pub fn is(self, level: c_int, number: c_int) -> bool {
        (self.level, self.number) == (level, number)
    }

    /// The value, with zeros where the kernel's is shorter.
    pub fn read(self, fd: BorrowedFd<'_>) -> Result<T, Errno> {
        // SAFETY: `T` is `Plain`.
        let mut value: T = unsafe { std::mem::zeroed() };
        self.exchange(fd, &mut value)?;
        Ok(value)
    }

    /// Has the kernel overwrite `value`, which some options take as a question. Returns the length that it reports.
    pub fn exchange(self, fd: BorrowedFd<'_>, value: &mut T) -> Result<usize, Errno> {
        self.exchange_all(fd, std::slice::from_mut(value))
    }

    /// The same for an option whose value is a list.
    pub fn exchange_all(self, fd: BorrowedFd<'_>, values: &mut [T]) -> Result<usize, Errno> {
        let (pointer, mut length) = (values.as_mut_ptr().cast(), size_of_val(values) as libc::socklen_t);
        // SAFETY: the kernel writes at most `length` bytes, and any bytes are a `T`. `SO_GET_FILTER` counts in larger
        // units, and is declared with no room at all.
        check(unsafe { libc::getsockopt(fd.as_raw_fd(), self.level, self.number, pointer, &mut length) })?;
        Ok(length as usize)
    }

    pub fn get(self, fd: BorrowedFd<'_>) -> Result<T, Error> {
        self.read(fd).step(self.name)
    }

    pub fn set(self, fd: BorrowedFd<'_>, value: T) -> Result<(), Error> {
        self.set_all(fd, &[value])
    }

    /// Sets an option that takes a list.
    pub fn set_all(self, fd: BorrowedFd<'_>, values: &[T]) -> Result<(), Error> {
        let (pointer, length) = (values.as_ptr().cast(), size_of_val(values) as libc::socklen_t);
        // SAFETY: the kernel reads at most `length` bytes.
        check(unsafe { libc::setsockopt(fd.as_raw_fd(), self.level, self.number, pointer, length) }).step(self.name)
    }
}

/// Declares options under the kernel's names.
macro_rules! options {
    ($($level:ident { $($name:ident $(: $value:ty)?),* $(,)? })*) => {
        $($(pub const $name: Opt$(<$value>)? = Opt::new(stringify!($name), $level, net::$name);)*)*
    };
}

options! {
    SOL_SOCKET {
        SO_ATTACH_BPF, SO_BINDTOIFINDEX, SO_BUF_LOCK, SO_DETACH_FILTER, SO_DONTROUTE, SO_ERROR, SO_GET_FILTER: [u8; 0],
        SO_KEEPALIVE, SO_LINGER: [i32; 2], SO_LOCK_FILTER, SO_MARK: u32, SO_MAX_PACING_RATE, SO_MEMINFO: [u32; 9],
        SO_NETNS_COOKIE: u64, SO_OOBINLINE, SO_PEEK_OFF, SO_PROTOCOL, SO_RCVBUF, SO_RCVBUFFORCE, SO_RCVLOWAT,
        SO_RCVMARK, SO_RCVPRIORITY, SO_REUSEADDR, SO_RXQ_OVFL, SO_SNDBUF, SO_SNDBUFFORCE, SO_TIMESTAMPING_OLD,
        SO_TIMESTAMPNS_NEW, SO_TIMESTAMPNS_OLD, SO_TIMESTAMP_NEW, SO_TIMESTAMP_OLD, SO_TXTIME, SO_TYPE, SO_WIFI_STATUS,
        SO_PRIORITY: u32, SO_TIMESTAMPING_NEW, SO_REUSEPORT, SO_COOKIE: u64, SO_NO_CHECK, SO_NOFCS,
        SO_RESERVE_MEM, SO_SELECT_ERR_QUEUE, SO_TXREHASH,
    }
    IPPROTO_IP {
        IP_CHECKSUM, IP_MINTTL, IP_MTU_DISCOVER, IP_OPTIONS: [u8; 40], IP_PASSSEC, IP_RECVFRAGSIZE, IP_RECVOPTS,
        IP_RECVORIGDSTADDR, IP_RECVTTL, IP_RETOPTS, IP_TOS, IP_TRANSPARENT, IP_TTL, IP_UNICAST_IF,
        IP_HDRINCL, IP_PKTINFO, IP_LOCAL_PORT_RANGE: u32, IP_MULTICAST_IF: [u8; 4], IP_MULTICAST_LOOP, IP_MULTICAST_TTL,
        IP_MULTICAST_ALL, IP_RECVERR_RFC4884,
    }
    IPPROTO_IPV6 {
        IPV6_2292DSTOPTS, IPV6_2292HOPLIMIT, IPV6_2292HOPOPTS, IPV6_2292PKTINFO, IPV6_2292RTHDR, IPV6_DSTOPTS: [u8; 8],
        IPV6_FLOWINFO, IPV6_FLOWINFO_SEND, IPV6_HOPOPTS: [u8; 8], IPV6_MINHOPCOUNT, IPV6_RECVDSTOPTS,
        IPV6_RECVFRAGSIZE, IPV6_RECVHOPLIMIT, IPV6_RECVHOPOPTS, IPV6_RECVORIGDSTADDR, IPV6_RECVPATHMTU,
        IPV6_RECVRTHDR, IPV6_RTHDR: [u8; 24], IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_UNICAST_IF,
        IPV6_V6ONLY, IPV6_RECVPKTINFO, IPV6_MULTICAST_HOPS, IPV6_MULTICAST_IF: u32, IPV6_MULTICAST_LOOP, IPV6_MULTICAST_ALL,
        IPV6_AUTOFLOWLABEL, IPV6_RECVERR_RFC4884,
    }
    IPPROTO_TCP {
        TCP_CORK, TCP_DELACK_MAX_US, TCP_FASTOPEN_CONNECT, TCP_INFO: tcp_info, TCP_KEEPCNT, TCP_KEEPIDLE,
        TCP_KEEPINTVL, TCP_MAXSEG, TCP_NODELAY, TCP_NOTSENT_LOWAT, TCP_QUEUE_SEQ: u32, TCP_REPAIR,
        TCP_REPAIR_OPTIONS: [u32; 2], TCP_REPAIR_QUEUE, TCP_REPAIR_WINDOW: tcp_repair_window, TCP_RTO_MIN_US,
        TCP_SAVE_SYN, TCP_TIMESTAMP: u32, TCP_TX_DELAY, TCP_ULP, TCP_USER_TIMEOUT, TCP_WINDOW_CLAMP,
        TCP_CONGESTION: [u8; 16], TCP_RTO_MAX_MS, TCP_THIN_LINEAR_TIMEOUTS,
    }
}

pub const UDP_CORK: Opt = Opt::new("UDP_CORK", IPPROTO_UDP, 1);
pub const UDP_ENCAP: Opt = Opt::new("UDP_ENCAP", IPPROTO_UDP, 100);
pub const UDP_SEGMENT: Opt = Opt::new("UDP_SEGMENT", IPPROTO_UDP, 103);

/// A number that a TCP socket reports about its queues.
#[derive(Clone, Copy)]
pub enum Length {
    /// Bytes received and not read.
    Unread = libc::FIONREAD as isize,
    /// Bytes written and not acknowledged, whether sent or not.
    Queued = libc::TIOCOUTQ as isize,
    /// Bytes written and not sent.
    Unsent = 0x894b,
    /// One if the next byte to read is urgent.
    AtMark = 0x8905,
}

impl Length {
    pub fn read(self, fd: BorrowedFd<'_>) -> Result<u32, Errno> {
        let mut bytes = 0u32;
        // SAFETY: each of these requests writes one `int`.
        check(unsafe { libc::ioctl(fd.as_raw_fd(), self as _, &mut bytes) })?;
        Ok(bytes)
    }

    pub fn get(self, fd: BorrowedFd<'_>) -> Result<u32, Error> {
        self.read(fd).step("measuring a queue")
    }
}

/// The outcome of a call to the C library.
pub fn check(result: c_int) -> Result<(), Errno> {
    if result < 0 { Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)) } else { Ok(()) }
}
