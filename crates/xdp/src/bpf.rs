//! The `bpf` system call, for what aya does not offer.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

pub(crate) const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
pub(crate) const PROG_LOAD: u32 = 5;
const OBJ_GET_INFO_BY_FD: u32 = 15;
pub(crate) const BTF_LOAD: u32 = 18;
pub(crate) const MAP_FREEZE: u32 = 22;
pub(crate) const LINK_CREATE: u32 = 28;
pub(crate) const LINK_DETACH: u32 = 34;

/// Runs a command whose first attributes are words that hold no pointer. The kernel takes the others to be zero.
pub(crate) fn run(command: u32, attributes: &[u32]) -> io::Result<RawFd> {
    // SAFETY: they hold no pointer.
    unsafe { call(command, attributes.to_vec().as_mut_slice()) }
}

/// As [`run`], for a command that opens a descriptor.
pub(crate) fn create(command: u32, attributes: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: they hold no pointer.
    unsafe { open(command, attributes.to_vec().as_mut_slice()) }
}

/// As [`create`], with any attributes.
///
/// # Safety
/// What they point to must suit the command.
pub(crate) unsafe fn open<T: ?Sized>(command: u32, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for them, and the kernel has just opened the descriptor for us.
    unsafe { call(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// The id of a program.
pub(crate) fn id_of(program: BorrowedFd<'_>) -> io::Result<u32> {
    #[repr(C)]
    struct Query(RawFd, u32, u64);
    let mut kind_and_id = [0u32; 2];
    let mut query = Query(program.as_raw_fd(), size_of_val(&kind_and_id) as u32, kind_and_id.as_mut_ptr() as u64);
    // SAFETY: the kernel writes no more of the answer than the query has room for.
    unsafe { call(OBJ_GET_INFO_BY_FD, &mut query) }.map(|_| kind_and_id[1])
}

/// An Ethernet header whose EtherType the kernel makes nothing of.
pub(crate) const INERT_HEADER: [u8; 14] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x88, 0xb5];

/// Runs a program once, on a `frame` from this `interface` of the calling thread's network namespace.
pub(crate) fn test_run(program: BorrowedFd<'_>, frame: &[u8], interface: u32) -> io::Result<()> {
    const PROG_TEST_RUN: u32 = 10;
    // An `__sk_buff`, as far as its `ifindex`.
    let context = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, interface];
    let mut run = [0u64; 10];
    (run[2], run[6]) = (frame.as_ptr() as u64, context.as_ptr() as u64);
    // SAFETY: the attributes begin with four words: the program, its result, and the lengths of its input and output.
    // The eleventh is the length of the context. The kernel reads that and the frame, and writes only within the attributes.
    let result = unsafe {
        run.as_mut_ptr().cast::<[u32; 4]>().write([program.as_raw_fd().cast_unsigned(), 0, frame.len() as u32, 0]);
        run.as_mut_ptr().cast::<u32>().add(10).write(size_of_val(&context) as u32);
        libc::syscall(libc::SYS_bpf, PROG_TEST_RUN, run.as_mut_ptr(), size_of_val(&run))
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// An array of maps.
#[derive(Clone, Copy)]
pub(crate) struct Maps<'a>(pub BorrowedFd<'a>);

impl Maps<'_> {
    /// Takes effect at once, and then waits until no program that ran before that still does.
    pub fn set(self, index: u32, map: Option<BorrowedFd<'_>>) -> io::Result<()> {
        match map {
            Some(map) => self.access(MAP_UPDATE_ELEM, index, Some(&mut map.as_raw_fd())),
            None => self.access(MAP_DELETE_ELEM, index, None),
        }
    }

    pub fn has(self, index: u32) -> bool {
        self.access(MAP_LOOKUP_ELEM, index, Some(&mut 0)).is_ok()
    }

    fn access(self, command: u32, index: u32, value: Option<&mut RawFd>) -> io::Result<()> {
        #[repr(C)]
        struct Element {
            map: [RawFd; 2],
            key: u64,
            value: u64,
        }
        let value = value.map_or(0, |value| std::ptr::from_mut(value) as u64);
        // SAFETY: such an array's keys and values have four bytes, and both outlive the call.
        unsafe { call(command, &mut Element { map: [self.0.as_raw_fd(), 0], key: &raw const index as u64, value }) }
            .map(drop)
    }
}

/// # Safety
/// What the attributes point to must suit the command.
unsafe fn call<T: ?Sized>(command: u32, attributes: &mut T) -> io::Result<RawFd> {
    let (size, start) = (size_of_val(attributes), std::ptr::from_mut(attributes).cast::<u8>());
    // SAFETY: the kernel writes only within the attributes, and the caller vouches for the rest.
    match unsafe { libc::syscall(libc::SYS_bpf, command, start, size) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}
