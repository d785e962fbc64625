//! What the kernel says about a network device. It is asked by ioctl, since `/sys` may show another namespace.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};

use crate::error::{Doing, Error};

const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GRXRINGS: u32 = 0x2d;
const ETHTOOL_GCHANNELS: u32 = 0x3c;

/// A device, known by its index because its name may change.
pub(crate) struct Device {
    pub index: u32,
    /// Any socket of the device's namespace will do.
    socket: OwnedFd,
}

impl Device {
    pub fn open(index: u32) -> Result<Self, Error> {
        let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        Ok(Self { index, socket: socket.doing("open a socket")? })
    }

    /// How many queues it receives on, and how many it transmits on.
    pub fn queues(&self) -> (u32, u32) {
        match self.ethtool(ETHTOOL_GCHANNELS) {
            Some([_, _, _, _, _, rx, tx, _, combined, ..]) => ((rx + combined).max(1), (tx + combined).max(1)),
            // sfc and ixgbevf have no channels, yet many rings. The count is one word of 64 bits.
            None => (self.ethtool(ETHTOOL_GRXRINGS).map_or(1, |[_, _, one, other, ..]| (one | other).max(1)), 1),
        }
    }

    /// How many buffers each of its own RX rings holds.
    pub fn ring(&self) -> Option<u32> {
        self.ethtool(ETHTOOL_GRINGPARAM).map(|[_, _, _, _, _, rx, ..]| rx).filter(|&rx| rx != 0)
    }

    pub fn mtu(&self) -> Result<u32, Error> {
        let answer = self.ask(libc::SIOCGIFMTU as _, |_| ()).doing("read the interface's MTU")?;
        // SAFETY: this request answers in this field.
        Ok(unsafe { answer.ifr_ifru.ifru_mtu }.cast_unsigned())
    }

    pub fn mac(&self) -> Result<[u8; 6], Error> {
        let answer = self.ask(libc::SIOCGIFHWADDR as _, |_| ()).doing("read the interface's address")?;
        // SAFETY: this request answers in this field.
        let address = unsafe { answer.ifr_ifru.ifru_hwaddr };
        Ok(std::array::from_fn(|i| address.sa_data[i].to_ne_bytes()[0]))
    }

    /// Runs a command that reads a structure of at most 256 bytes.
    fn ethtool(&self, command: u32) -> Option<[u32; 64]> {
        let mut words = [0; 64];
        words[0] = command;
        self.ask(libc::SIOCETHTOOL as _, |request| request.ifr_ifru.ifru_data = words.as_mut_ptr().cast()).ok()?;
        Some(words)
    }

    fn ask(&self, code: libc::Ioctl, prepare: impl FnOnce(&mut libc::ifreq)) -> io::Result<libc::ifreq> {
        let name = netdevice::index_to_name(&self.socket, self.index)?;
        // SAFETY: all zeros is a valid `ifreq`.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(place, byte)| *place = byte as _);
        prepare(&mut request);
        // SAFETY: each of this file's requests takes an `ifreq`, and `ethtool` points it at room for the answer.
        match unsafe { libc::ioctl(self.socket.as_raw_fd(), code, &mut request) } {
            0 => Ok(request),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
