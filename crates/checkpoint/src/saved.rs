//! Reading a checkpoint. The file is a client's to write, so any content gives a snapshot or none, in bounded time.

use std::mem::offset_of;

use sidelane_flow::{Options, Snapshot};

use crate::layout::{LOST, Place, Queue, Record, Table, Ticket, ending_from, set_switches};

/// More than a freeze takes, and than a lane lets a queue grow to.
const LONGEST_QUEUE: usize = 128 << 20;
/// RFC 7323, section 2.3.
const WIDEST_WINDOW: usize = 1 << 30;

/// A lane's file, to be read.
pub trait File {
    /// Fills `bytes` from `offset` on, unless the file ends among them.
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Option<()>;
}

/// Whether the program has [given up](crate::Store::disown) on the connections in `file`.
pub fn is_disowned(file: &impl File) -> bool {
    let mut word = [0; 4];
    file.read(offset_of!(Table, is_disowned) as u64, &mut word).is_none() || word != [0; 4]
}

/// A copy of a connection's [`Record`].
pub struct Saved([u8; size_of::<Record>()]);

impl Saved {
    /// `None` if the connection has not begun to keep its checkpoint, and so is still as it was frozen.
    pub fn read(file: &impl File, ticket: Ticket) -> Option<Self> {
        let mut saved = Self([0; size_of::<Record>()]);
        file.read((offset_of!(Table, records) + ticket.record as usize * size_of::<Record>()) as u64, &mut saved.0)?;
        (saved.long(offset_of!(Record, serial)) & !LOST == ticket.serial).then_some(saved)
    }

    /// The least and the greatest sequence number that the peer may expect next.
    pub fn expected(&self) -> [u32; 2] {
        let (first, len) = self.span(offset_of!(Record, outgoing));
        [first, first.wrapping_add(self.beyond(first, offset_of!(Record, sent), len) as u32)]
    }

    /// Whether the program has stopped keeping it, as it does once the connection has left its lane.
    pub fn is_lost(&self) -> bool {
        self.long(offset_of!(Record, serial)) & LOST != 0
    }

    /// The bytes in both queues.
    pub fn queued(&self) -> u64 {
        [offset_of!(Record, outgoing), offset_of!(Record, incoming)].map(|at| self.span(at).1 as u64).iter().sum()
    }

    /// Brings up to date what the connection was frozen with. `None` if it cannot go on.
    pub fn restore(&self, file: &impl File, frozen: &Snapshot, mut options: Options) -> Option<(Snapshot, Options)> {
        if self.is_lost() {
            return None;
        }
        let (snd_una, mut unacknowledged) = self.queue(file, offset_of!(Record, outgoing))?;
        let (first_unread, unread) = self.queue(file, offset_of!(Record, incoming))?;
        let rcv_nxt = first_unread.wrapping_add(unread.len() as u32);
        let flight = self.beyond(snd_una, offset_of!(Record, sent), unacknowledged.len());
        set_switches(&mut options, self.word(offset_of!(Record, switches)));
        let snapshot = Snapshot {
            snd_una,
            snd_wnd: self.beyond(snd_una, offset_of!(Record, send_edge), WIDEST_WINDOW) as u32,
            unsent: unacknowledged.split_off(flight),
            unacknowledged,
            rcv_nxt,
            rcv_wnd: self.beyond(rcv_nxt, offset_of!(Record, receive_edge), WIDEST_WINDOW) as u32,
            unread,
            timestamp: frozen.timestamp.map(|_| self.word(offset_of!(Record, timestamp))),
            ending: ending_from(self.word(offset_of!(Record, ending)))?,
            ..*frozen
        };
        Some((snapshot, options))
    }

    /// The number of a queue's first byte, and its bytes.
    fn queue(&self, file: &impl File, at: usize) -> Option<(u32, Vec<u8>)> {
        let ((first, len), mut bytes) = (self.span(at), Vec::new());
        if len > 0 {
            let place = Place::from_word(self.long(at + offset_of!(Queue, place)));
            let capacity = 1usize << place.order();
            if len > capacity.min(LONGEST_QUEUE) {
                return None;
            }
            bytes = vec![0; len];
            let start = first.wrapping_sub(place.origin) as usize % capacity;
            let (front, back) = bytes.split_at_mut(len.min(capacity - start));
            file.read(place.offset() + start as u64, front)?;
            file.read(place.offset(), back)?;
        }
        Some((first, bytes))
    }

    fn span(&self, at: usize) -> (u32, usize) {
        let span = self.long(at + offset_of!(Queue, span));
        (span as u32, (span >> 32) as usize)
    }

    /// How far the number at `at` lies beyond `from`, up to `most`.
    fn beyond(&self, from: u32, at: usize, most: usize) -> usize {
        most.min(self.word(at).wrapping_sub(from).cast_signed().max(0) as usize)
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_ne_bytes(self.0.as_chunks().0[at / 4])
    }

    fn long(&self, at: usize) -> u64 {
        u64::from_ne_bytes(self.0.as_chunks().0[at / 8])
    }
}
