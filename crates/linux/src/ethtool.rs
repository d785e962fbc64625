//! The ethtool ioctl.

use std::mem;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

use crate::sockopt::check;

/// The way to a device's driver. It knows the device by its index, because the name may change.
pub(crate) struct Ethtool {
    socket: OwnedFd,
    index: u32,
}

impl Ethtool {
    /// For a device of the calling thread's namespace.
    pub fn open(index: u32) -> Result<Self, Errno> {
        Ok(Self { socket: socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?, index })
    }

    /// Runs a command that reads a structure of at most 256 bytes.
    pub fn read(&self, command: Reading) -> Result<[u32; 64], Errno> {
        let mut words = [0; 64];
        words[0] = command as u32;
        // SAFETY: there is room for the answer to each `Reading`.
        unsafe { self.run(words.as_mut_ptr().cast()) }.map(|()| words)
    }

    /// # Safety
    /// `structure` must begin with a command, and have room for all that this command reads and writes.
    pub unsafe fn run(&self, structure: *mut u8) -> Result<(), Errno> {
        let name = netdevice::index_to_name(&self.socket, self.index)?;
        // SAFETY: all zeros is a valid `ifreq`, and the caller vouches for what it points to.
        check(unsafe {
            let mut request: libc::ifreq = mem::zeroed();
            request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte as _);
            request.ifr_ifru.ifru_data = structure.cast();
            libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request)
        })
    }
}

/// Commands that change nothing, by their numbers in `linux/ethtool.h`.
#[derive(Clone, Copy)]
pub(crate) enum Reading {
    Driver = 0x03,
    Coalescing = 0x0e,
    Flags = 0x25,
    Rings = 0x2d,
    Channels = 0x3c,
}
