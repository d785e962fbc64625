//! The TCP header, read and written.

use smoltcp::wire::{TcpOption, TcpPacket};

use crate::Wire;
use crate::checksum::{copy_and_sum, fold, sum};
use crate::framing::{Framing, get, put};

pub(crate) const TCP_LEN: usize = 20;
pub(crate) const TIMESTAMPS_LEN: usize = 12;

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const PSH: u8 = 0x08;
pub(crate) const ACK: u8 = 0x10;
pub(crate) const URG: u8 = 0x20;

const NOP: u8 = 1;
const SACK: u8 = 5;
const TIMESTAMPS: u8 = 8;
/// The layout that RFC 7323, appendix A, suggests and that every stack uses.
const ALIGNED_TIMESTAMPS: [u8; 4] = [NOP, NOP, TIMESTAMPS, 10];

/// A TCP segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment<'a> {
    pub(crate) seq: u32,
    pub(crate) ack: u32,
    pub(crate) flags: u8,
    pub(crate) window: u16,
    pub(crate) timestamps: Option<Timestamps>,
    /// SACK blocks as they are on the wire.
    pub(crate) sack: &'a [u8],
    /// The data that it carries.
    pub payload: &'a [u8],
}

/// The timestamps option of RFC 7323.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timestamps {
    pub value: u32,
    pub echo: u32,
}

impl<'a> Segment<'a> {
    /// Whether it announces urgent data, which only the kernel serves. See [`crate::Trouble::Urgent`].
    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.flags & URG != 0
    }

    /// Whether it is a SYN, with or without an ACK.
    #[inline]
    pub fn is_syn(&self) -> bool {
        self.flags & SYN != 0
    }

    /// Whether it is a SYN that asks for a new connection.
    #[inline]
    pub fn is_opening(&self) -> bool {
        self.flags & (FIN | SYN | RST | ACK) == SYN
    }

    /// `None` if the header's length is impossible.
    #[inline(always)]
    pub(crate) fn read(bytes: &'a [u8]) -> Option<Self> {
        Self::read_plain(bytes).or_else(|| Self::read_any(bytes))
    }

    /// `None` unless its options are none, or timestamps alone in their usual layout.
    #[inline(always)]
    pub(crate) fn read_plain(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<TCP_LEN>()?;
        match (header[12] >> 4, rest.split_first_chunk::<TIMESTAMPS_LEN>()) {
            (8, Some((options, payload))) if get(options, 0) == ALIGNED_TIMESTAMPS => {
                Some(Self { timestamps: Some(timestamps(&options[4..])), ..Self::bare(header, payload) })
            }
            (5, _) => Some(Self::bare(header, rest)),
            _ => None,
        }
    }

    #[cold]
    fn read_any(bytes: &'a [u8]) -> Option<Self> {
        let packet = TcpPacket::new_checked(bytes).ok()?;
        let mut segment = Self::bare(bytes.first_chunk()?, packet.payload());
        for (option, raw) in options(packet.options()) {
            match option {
                TcpOption::TimeStamp { tsval, tsecr } => {
                    segment.timestamps = Some(Timestamps { value: tsval, echo: tsecr })
                }
                // smoltcp's own list has no place for a fourth block.
                TcpOption::SackRange(_) => segment.sack = &raw[2..],
                _ => {}
            }
        }
        Some(segment)
    }

    #[inline(always)]
    fn bare(header: &[u8; TCP_LEN], payload: &'a [u8]) -> Self {
        Self {
            seq: u32::from_be_bytes(get(header, 4)),
            ack: u32::from_be_bytes(get(header, 8)),
            flags: header[13],
            window: u16::from_be_bytes(get(header, 14)),
            timestamps: None,
            sack: &[],
            payload,
        }
    }

    /// The start and end of each SACK block.
    pub(crate) fn sack_blocks(&self) -> impl Iterator<Item = (u32, u32)> {
        let edges = |block: &[u8; 8]| (u32::from_be_bytes(get(block, 0)), u32::from_be_bytes(get(block, 4)));
        self.sack.as_chunks().0.iter().map(edges)
    }

    /// Sends it in one frame. Returns false if the wire is full.
    #[inline(always)]
    pub(crate) fn transmit(&self, framing: &mut Framing, wire: &mut impl Wire) -> bool {
        self.transmit_with(
            framing,
            self.payload.len(),
            #[inline(always)]
            |payload| copy_and_sum(self.payload, payload),
            wire,
        )
    }

    /// Sends its header before `len` bytes, which `fill` writes and sums.
    #[inline(always)]
    pub(crate) fn transmit_with(
        &self,
        framing: &mut Framing,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> u64,
        wire: &mut impl Wire,
    ) -> bool {
        let sack_at = TCP_LEN + if self.timestamps.is_some() { TIMESTAMPS_LEN } else { 0 };
        let header_len = sack_at + if self.sack.is_empty() { 0 } else { 4 + self.sack.len() };
        wire.transmit(
            framing.len() + header_len + len,
            #[inline(always)]
            |frame| {
                // The sum is taken from the values: reading back what was just written would stall on the stores.
                let (segment, mut total) = framing.write(frame);
                let (header, mut rest) = segment.split_at_mut(TCP_LEN);
                let mut word = |bytes: &mut [u8], at: usize, value: u32| {
                    put(bytes, at, value.to_be_bytes());
                    total += u64::from(value);
                };
                word(header, 4, self.seq);
                word(header, 8, self.ack);
                word(header, 12, (header_len as u32) << 26 | u32::from(self.flags) << 16 | u32::from(self.window));
                if let Some(Timestamps { value, echo }) = self.timestamps {
                    let option;
                    (option, rest) = rest.split_at_mut(TIMESTAMPS_LEN);
                    word(option, 0, u32::from_be_bytes(ALIGNED_TIMESTAMPS));
                    word(option, 4, value);
                    word(option, 8, echo);
                }
                let (option, payload) = rest.split_at_mut(header_len - sack_at);
                if !self.sack.is_empty() {
                    word(option, 0, u32::from_be_bytes([NOP, NOP, SACK, 2 + self.sack.len() as u8]));
                    option[4..].copy_from_slice(self.sack);
                    total += sum(self.sack);
                }
                put(header, 16, (u32::from(!fold(total + fill(payload))) << 16).to_be_bytes());
            },
        )
    }
}

#[inline(always)]
fn timestamps(bytes: &[u8]) -> Timestamps {
    Timestamps { value: u32::from_be_bytes(get(bytes, 0)), echo: u32::from_be_bytes(get(bytes, 4)) }
}

/// Each option with its bytes. Like Linux, skips one whose length does not suit its kind, and stops at one that has
/// no possible length.
pub(crate) fn options(mut bytes: &[u8]) -> impl Iterator<Item = (TcpOption<'_>, &[u8])> {
    let cut = move || match *bytes {
        [NOP, ..] => bytes.split_off(..1),
        [2..=255, len @ 2..=255, ..] => bytes.split_off(..len.into()),
        _ => None,
    };
    std::iter::from_fn(cut).filter_map(|raw| Some((TcpOption::parse(raw).ok()?.1, raw)))
}
