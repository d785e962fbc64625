//! What an agent needs of the host, for the agent itself and for `sidelane doctor`.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::thread::CapabilitySet;
use sidelane_linux::netdev::has_tcx;
pub use sidelane_xdp::locked_bytes;

/// An AF_XDP socket that is bound to nothing.
pub fn probe() -> Result<OwnedFd, Errno> {
    socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
}

/// What the kernel is seen to lack. It is asked, since a release's number says little: RHEL 9 has tcx in its 5.14.
pub fn missing_feature(probe: &Result<OwnedFd, Errno>) -> Option<&'static str> {
    // Without privilege the probe fails too, but only after the family has been found.
    match probe {
        Err(Errno::AFNOSUPPORT) => Some("AF_XDP"),
        _ => (has_tcx() == Some(false)).then_some("tcx"),
    }
}

/// The capabilities that a process lacks if it has these.
pub fn missing_capabilities(held: CapabilitySet) -> impl Iterator<Item = &'static str> {
    let needed = [
        (CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
        (CapabilitySet::NET_RAW, "CAP_NET_RAW"),
        // Rebuilding a socket binds it again. To fail at that would cost the connection.
        (CapabilitySet::NET_BIND_SERVICE, "CAP_NET_BIND_SERVICE"),
        (CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN, "CAP_PERFMON"),
        (CapabilitySet::BPF | CapabilitySet::SYS_ADMIN, "CAP_BPF"),
    ];
    needed.into_iter().filter(move |(any, _)| !held.intersects(*any)).map(|(_, name)| name)
}
