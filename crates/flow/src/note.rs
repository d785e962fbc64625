//! What the ingress program writes behind a frame that says too little by itself.

use crate::{Stamp, group_address};

/// The first byte of such a frame. No address of a steered frame begins so.
const MARK: u8 = 5;
/// The bytes of a note.
pub const LEN: usize = 24;

/// What follows a group's frame, and that of a flow whose socket asks for hardware timestamps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Note {
    /// When it arrived, in nanoseconds of `CLOCK_TAI`, or zero if nobody has asked.
    pub time: u64,
    /// The same by the NIC's clock.
    pub hardware_time: Option<Stamp>,
    /// The index of the interface that it came by.
    pub interface: u32,
    /// The latch of the member that a group's frame is for.
    pub latch: u32,
}

impl Note {
    /// The latch of a frame that is for nobody.
    pub const VOID: u32 = u32::MAX;

    /// The note of a frame that has one.
    #[inline(always)]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let bytes = frame.last_chunk::<LEN>().filter(|_| frame[0] == MARK)?;
        let (times, numbers) = (bytes.as_chunks().0, bytes.as_chunks().0);
        Some(Self {
            time: u64::from_ne_bytes(times[0]),
            hardware_time: Stamp::new(0, i64::from_ne_bytes(times[1])),
            interface: u32::from_ne_bytes(numbers[4]),
            latch: u32::from_ne_bytes(numbers[5]),
        })
    }

    /// Makes a noted frame that of the member with this latch. A void one is of no protocol.
    #[inline]
    pub fn address(frame: &mut [u8], latch: u32) {
        frame.last_chunk_mut().into_iter().for_each(|bytes| *bytes = latch.to_ne_bytes());
        frame.get_mut(12..14).filter(|_| latch == Self::VOID).into_iter().for_each(|protocol| protocol.fill(0));
    }

    /// `frame` as the ingress program would write it with this note.
    pub fn on(self, frame: &[u8]) -> Vec<u8> {
        let hardware_time = self.hardware_time.map_or(0, |time| time.since_epoch().as_nanos() as u64);
        let (times, numbers) = ([self.time, hardware_time], [self.interface, self.latch]);
        let (times, numbers) = (times.map(u64::to_ne_bytes), numbers.map(u32::to_ne_bytes));
        [&[MARK], &frame[1..], times.as_flattened(), numbers.as_flattened()].concat()
    }
}

/// Whether the ingress program has written the time of arrival over a frame's destination address. No address of a steered
/// frame has these three bits.
#[inline]
pub fn is_stamped(frame: &[u8]) -> bool {
    frame.first().is_some_and(|byte| byte & 0b111 == 0b111)
}

/// Shows `see` a steered frame as it was on the link, whose own address is `ours`. A void one is not shown.
pub fn as_on_link(frame: &[u8], ours: [u8; 6], see: impl FnOnce(&[u8])) {
    let frame = match Note::of(frame) {
        Some(note) if note.latch == Note::VOID => return,
        Some(_) => &frame[..frame.len() - LEN],
        None if is_stamped(frame) => frame,
        None => return see(frame),
    };
    let to = match frame.get(12..14) {
        Some([0x08, 0x00]) => frame.get(30..).and_then(<[u8]>::first_chunk::<4>).map(|ip| (*ip).into()),
        _ => frame.get(38..).and_then(<[u8]>::first_chunk::<16>).map(|ip| (*ip).into()),
    };
    see(&[&to.and_then(group_address).unwrap_or(ours), frame.get(6..).unwrap_or_default()].concat());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(frame: &[u8]) -> Option<Vec<u8>> {
        let mut seen = None;
        as_on_link(frame, [2; 6], |frame| seen = Some(frame.to_vec()));
        seen
    }

    #[test]
    fn a_stamped_or_noted_frame_is_shown_as_it_came() {
        let mut frame = [0xff; 34];
        frame[12..14].copy_from_slice(&[0x08, 0x00]);
        assert_eq!(restored(&frame).unwrap(), [&[2; 6], &frame[6..]].concat());
        frame[30..].copy_from_slice(&[239, 129, 2, 3]);
        let note = Note { time: 1, hardware_time: Stamp::new(2, 3), interface: 4, latch: 5 };
        assert_eq!(Note::of(&note.on(&frame)), Some(note));
        assert_eq!(restored(&note.on(&frame)).unwrap(), [&[0x01, 0x00, 0x5e, 1, 2, 3], &frame[6..]].concat());
        assert_eq!(restored(&Note { latch: Note::VOID, ..note }.on(&frame)), None);
    }
}
