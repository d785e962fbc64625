//! Packets that the rings have caught and only the kernel can deal with.

use sidelane_flow::Flow;

/// The most bytes that wait. Their senders repeat any beyond that.
const MOST_BYTES: usize = 32 << 20;

/// IP packets, in the order of their arrival.
#[derive(Default)]
pub(crate) struct Strays {
    packets: Vec<(Flow, Vec<u8>)>,
    bytes: usize,
}

impl Strays {
    #[cold]
    pub(crate) fn push(&mut self, flow: Flow, packet: &[u8]) {
        if self.bytes + packet.len() <= MOST_BYTES {
            self.bytes += packet.len();
            self.packets.push((flow, packet.to_vec()));
        }
    }

    pub(crate) fn take(&mut self, is_sought: impl Fn(&Flow) -> bool) -> Vec<(Flow, Vec<u8>)> {
        let taken = self.packets.extract_if(.., |(flow, _)| is_sought(flow));
        taken.inspect(|(_, packet)| self.bytes -= packet.len()).collect()
    }
}
