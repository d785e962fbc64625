//! Sending UDP datagrams.

use std::io::IoSlice;

use sidelane_flow::{Flow, Options, Path};

use crate::Wire;
use crate::checksum::{Sum, copy_and_sum, fold};
use crate::framing::{ETHERNET_LEN, Framing, IPV4_LEN, put};

pub(crate) const UDP_LEN: usize = 8;

/// The prepared headers of one UDP flow.
#[derive(Clone, Debug)]
pub struct Datagrams {
    framing: Framing,
    max_payload: usize,
    traffic_class: u8,
    hop_limit: u8,
}

impl Datagrams {
    /// Prepares the headers. Of the options, those of the IP header apply.
    pub fn new(flow: Flow, path: &Path, &Options { traffic_class, hop_limit, fragmenting, .. }: &Options) -> Self {
        let mut framing = Framing::new(flow, path, traffic_class, hop_limit);
        fragmenting.inspect(|first| framing.allow_fragments(*first));
        Self { max_payload: framing.room(path).saturating_sub(UDP_LEN), framing, traffic_class, hop_limit }
    }

    /// The traffic class of a datagram that may ask for its `own`. That may differ from the flow's only in the bits of ECN,
    /// since the others may choose another route.
    #[inline(always)]
    pub fn class(&self, own: Option<u8>) -> Option<u8> {
        Some(own.unwrap_or(self.traffic_class)).filter(|class| class >> 2 == self.traffic_class >> 2)
    }

    /// As [`Self::send`], in [a traffic class of its own](Self::class).
    pub fn send_in_class(&mut self, class: u8, parts: &[IoSlice<'_>], wire: &mut impl Wire) -> bool {
        self.framing.mark(class, self.hop_limit);
        let is_sent = self.class(Some(class)).is_some() && self.send(parts, wire);
        self.framing.mark(self.traffic_class, self.hop_limit);
        is_sent
    }

    /// The longest payload that fits both the path and a frame.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.max_payload
    }

    /// Sends `parts` as one datagram. Returns false if the wire is full or they exceed [`Self::max_payload`].
    #[inline(always)]
    pub fn send(&mut self, parts: &[IoSlice<'_>], wire: &mut impl Wire) -> bool {
        let len = parts.iter().fold(0usize, |len, part| len.saturating_add(part.len()));
        len <= self.max_payload
            && wire.transmit(
                self.framing.len() + UDP_LEN + len,
                #[inline(always)]
                |frame| write(&mut self.framing, parts, frame),
            )
    }

    /// As [`Self::send`], for `len` bytes that `fill` writes straight into the frame.
    #[inline(always)]
    pub fn send_in_place(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> Sum, wire: &mut impl Wire) -> bool {
        len <= self.max_payload
            && wire.transmit(
                self.framing.len() + UDP_LEN + len,
                #[inline(always)]
                |frame| {
                    let (datagram, total) = self.framing.write(frame);
                    let Sum(payload) = fill(&mut datagram[UDP_LEN..]);
                    seal(datagram, total + u64::from(payload));
                },
            )
    }
}

/// The IP packet in which the peer of `flow` would have sent us `payload`, which is cut to what a packet can hold.
pub fn udp_packet(flow: Flow, traffic_class: u8, payload: &[u8]) -> Vec<u8> {
    let nowhere = Path { interface: 0, source: [0; 6], next_hop: [0; 6], mtu: u16::MAX };
    let mut framing = Framing::new(flow.reversed(), &nowhere, traffic_class, Options::default().hop_limit);
    // Only IPv4 counts its own header in the length field.
    let counted = if framing.len() == ETHERNET_LEN + IPV4_LEN { IPV4_LEN + UDP_LEN } else { UDP_LEN };
    let payload = &payload[..payload.len().min(usize::from(u16::MAX) - counted)];
    let mut frame = vec![0; framing.len() + UDP_LEN + payload.len()];
    write(&mut framing, &[IoSlice::new(payload)], &mut frame);
    frame.drain(..ETHERNET_LEN);
    frame
}

#[inline(always)]
fn write(framing: &mut Framing, parts: &[IoSlice<'_>], frame: &mut [u8]) {
    let (datagram, mut total) = framing.write(frame);
    let mut at = UDP_LEN;
    for part in parts {
        // A part at an odd offset has the bytes of its words swapped.
        total += copy_and_sum(part, &mut datagram[at..at + part.len()]) << (at % 2 * 8);
        at += part.len();
    }
    seal(datagram, total);
}

/// Writes the length and the checksum. `total` is the sum of all else.
#[inline(always)]
fn seal(datagram: &mut [u8], total: u64) {
    let len = datagram.len() as u16;
    // RFC 768: zero stands for no checksum.
    let checksum = match !fold(total + u64::from(len)) {
        0 => 0xffff,
        checksum => checksum,
    };
    put(datagram, 4, len.to_be_bytes());
    put(datagram, 6, checksum.to_be_bytes());
}
