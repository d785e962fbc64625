//! What an agent needs of the host, for the agent itself and for `sidelane doctor`.

use rustix::thread::CapabilitySet;
use sidelane_xdp::Release;
pub use sidelane_xdp::locked_bytes;

/// The first release with tcx.
const OLDEST_KERNEL: Release = Release(6, 6);

/// Whether the kernel that `uname -r` names so is too old. One that cannot be read has the benefit of the doubt.
pub fn is_too_old(release: &str) -> bool {
    Release::parse(release).is_some_and(|release| release < OLDEST_KERNEL)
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
        (CapabilitySet::CHECKPOINT_RESTORE | CapabilitySet::SYS_ADMIN, "CAP_CHECKPOINT_RESTORE"),
    ];
    needed.into_iter().filter(move |(any, _)| !held.intersects(*any)).map(|(_, name)| name)
}
