//! How much of a flow gets past a host's kernel.

use crate::Host;

/// Measures how much of what a peer sends to a host gets past the host's kernel stack.
pub struct Bypass<'a> {
    host: &'a Host,
    peer: &'a Host,
    packets_before: u64,
    frames_before: (u64, u64),
}

/// The frames that `peer` has sent, and that have arrived at `host`.
fn frames(host: &Host, peer: &Host) -> (u64, u64) {
    (peer.counters().frames_sent(), host.counters().get("LinkInFrames"))
}

impl<'a> Bypass<'a> {
    /// Starts to count what `peer` sends to `host`.
    pub fn start(host: &'a Host, peer: &'a Host) -> Self {
        let packets_before = host.counters().kernel_packets();
        Self { host, peer, packets_before, frames_before: frames(host, peer) }
    }

    /// The frames that the peer has sent since the start.
    pub fn frames(&self) -> u64 {
        let (sent, arrived) = frames(self.host, self.peer);
        // virtio-net does not count what it sends in zero-copy mode.
        (sent - self.frames_before.0).max(arrived - self.frames_before.1)
    }

    /// The packets that the host's kernel stack has received since the start.
    pub fn kernel_packets(&self) -> u64 {
        self.host.counters().kernel_packets() - self.packets_before
    }

    /// The share of the frames that the kernel stack never saw, from 0 to 1. ARP and the like count as bypassed, so
    /// it means little below a few hundred frames.
    pub fn share(&self) -> f64 {
        // In this order, traffic that still flows can only lower the result.
        let frames = self.frames();
        frames.saturating_sub(self.kernel_packets()) as f64 / frames.max(1) as f64
    }
}
