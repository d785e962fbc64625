//! A connection that may die at any instant: before and after each store to its checkpoint, and as each frame leaves.

use std::cell::RefCell;
use std::io::{IoSlice, IoSliceMut};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use sidelane_checkpoint::{Checkpoint, File, Pages, Saved, Store, Ticket, is_disowned};
use sidelane_flow::{Ending, Options, Snapshot, Time, WindowScales};

use super::link::{Link, Quality};
use super::{Frames, PATH, flow, for_each_seed, noise, pick, segment};
use crate::segment::FIN;
use crate::tcp::sequence::{after, distance};
use crate::{Closing, Connection, Sum, Wire};

const TICKET: Ticket = Ticket { record: 3, serial: 7 };
const SCALE: u8 = 7;

/// Bytes, and their offset in the file.
type Mapping = (u64, Vec<u8>);

/// A file on the heap.
#[derive(Clone, Default)]
struct Memory(Arc<Mutex<Vec<Mapping>>>);

// SAFETY: each mapping is aligned below, and its vector is neither freed nor resized.
unsafe impl Pages for Memory {
    fn map(&self, offset: u64, len: usize) -> Option<NonNull<u8>> {
        let mut mappings = self.0.lock().unwrap();
        mappings.push((offset, vec![0; len + 64]));
        NonNull::new(start_of(&mut mappings.last_mut()?.1))
    }

    unsafe fn discard(&self, pages: NonNull<[u8]>) {
        // SAFETY: the caller is done with them.
        unsafe { pages.cast::<u8>().write_bytes(0, pages.len()) };
    }

    fn is_inherited(&self) -> bool {
        false
    }
}

fn start_of(mapping: &mut Vec<u8>) -> *mut u8 {
    mapping.as_mut_ptr().map_addr(|address| address.next_multiple_of(64))
}

impl Memory {
    fn locate(&self, offset: u64, len: usize) -> Option<*mut u8> {
        let mut mappings = self.0.lock().unwrap();
        let (start, mapping) = mappings.iter_mut().rfind(|(start, _)| *start <= offset)?;
        let within = (offset - *start) as usize;
        (within + len + 64 <= mapping.len()).then(|| start_of(mapping).wrapping_add(within))
    }
}

impl File for Memory {
    fn read(&self, offset: u64, bytes: &mut [u8]) -> Option<()> {
        // SAFETY: they are within a mapping, whose writer is this thread.
        self.locate(offset, bytes.len()).map(|from| unsafe { from.copy_to(bytes.as_mut_ptr(), bytes.len()) })
    }
}

/// What the program and the peer know. Positions count from the first byte of each stream that was frozen.
#[derive(Default)]
struct Truth {
    memory: Memory,
    frozen: Snapshot,
    /// From the connection, and to it.
    streams: [Vec<u8>; 2],
    /// What the calls that have returned wrote and read, and what the running one may add.
    written: (usize, usize),
    read: (usize, usize),
    /// The furthest that the frames which have left say.
    sent: usize,
    acknowledged: usize,
    edge: usize,
    timestamp: u32,
    /// The furthest that the peer's frames have acknowledged.
    delivered: usize,
    has_begun: bool,
    instants: usize,
}

thread_local!(static TRUTH: RefCell<Option<Truth>> = const { RefCell::new(None) });

fn truth<T>(with: impl FnOnce(&mut Truth) -> T) -> T {
    TRUTH.with_borrow_mut(|truth| with(truth.as_mut().unwrap()))
}

/// The program may die here.
pub fn instant() {
    TRUTH.with_borrow_mut(|truth| truth.as_mut().map(Truth::check));
}

impl Truth {
    fn outgoing(&self, seq: u32) -> usize {
        distance(self.frozen.snd_una, seq).try_into().unwrap()
    }

    fn incoming(&self, seq: u32) -> usize {
        (distance(self.frozen.rcv_nxt, seq) + self.frozen.unread.len() as isize).try_into().unwrap()
    }

    fn check(&mut self) {
        let Some(saved) = Saved::read(&self.memory, TICKET) else { return assert!(!self.has_begun) };
        let (snapshot, _) = saved.restore(&self.memory, &self.frozen, Options::default()).unwrap();
        self.instants += 1;

        let oldest = self.outgoing(snapshot.snd_una);
        let next = oldest + snapshot.unacknowledged.len();
        let end = next + snapshot.unsent.len();
        assert!(oldest <= self.delivered, "bytes that the peer may lack are gone");
        assert!(next >= self.sent, "the peer may acknowledge what a thawed kernel has not sent");
        assert!((self.written.0..=self.written.0 + self.written.1).contains(&end), "accepted bytes are missing");
        assert!(
            snapshot.unacknowledged == self.streams[0][oldest..next] && snapshot.unsent == self.streams[0][next..end]
        );

        let received = self.incoming(snapshot.rcv_nxt);
        let (read, is_closed) = (received - snapshot.unread.len(), snapshot.ending == Ending::Closed);
        assert!((self.read.0..=self.read.0 + self.read.1).contains(&read), "the next reader would repeat or skip");
        assert!(snapshot.unread == self.streams[1][read..received]);
        assert!(received + usize::from(is_closed) >= self.acknowledged, "the peer will not send these again");
        assert!(!is_closed || received == self.streams[1].len(), "the stream ends short");
        assert!(received + snapshot.rcv_wnd as usize >= self.edge, "the window has shrunk");
        assert!(distance(self.timestamp, snapshot.timestamp.unwrap()) >= 0, "the clock has gone back");
    }
}

/// A wire whose frames leave as soon as they are written.
struct Eager(Frames);

impl Wire for Eager {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let is_sent = self.0.transmit(len, fill);
        if let Some(sent) = self.0.sent.last().filter(|_| is_sent).map(|frame| segment(frame)) {
            truth(|truth| {
                if !sent.payload.is_empty() {
                    truth.sent = truth.sent.max(truth.outgoing(sent.seq) + sent.payload.len());
                }
                truth.acknowledged = truth.incoming(sent.ack);
                truth.edge = truth.edge.max(truth.acknowledged + (usize::from(sent.window) << SCALE));
                truth.timestamp = sent.timestamps.unwrap().value;
                truth.check();
            });
        }
        is_sent
    }
}

/// Runs one call of the program, which may write and read this much, and returns how much it did.
fn call(most: [usize; 2], call: impl FnOnce() -> [usize; 2]) {
    truth(|truth| [truth.written.1, truth.read.1] = most);
    let [written, read] = call();
    truth(|truth| {
        (truth.written, truth.read) = ((truth.written.0 + written, 0), (truth.read.0 + read, 0));
        truth.check();
    });
}

fn write(ours: &mut Connection, bytes: &[u8], way: u8, now: Time, wire: &mut Eager) -> usize {
    let fill = |payload: &mut [u8]| {
        payload.copy_from_slice(bytes);
        Sum::of(bytes)
    };
    match way {
        0 => usize::from(ours.send_in_place(bytes.len(), fill, wire)) * bytes.len(),
        1 => ours.send(&[IoSlice::new(bytes)], false, now, wire),
        _ => ours.send(&<[_; 2]>::from(bytes.split_at(bytes.len() / 2)).map(IoSlice::new), way == 2, now, wire),
    }
}

/// Returns the peer's end too, which is not watched.
fn begin(random: &mut Rng, lens: [usize; 2], options: &Options) -> [Connection; 2] {
    let streams = lens.map(|len| noise(random.u64(..), len));
    let [unsent, unread] = [0, 1].map(|way| streams[way][..pick(random, &[0, 0, 10, 5000])].to_vec());
    let [snd_una, rcv_nxt, timestamp] =
        [(); 3].map(|()| pick(random, &[0, 1 << 31]) as u32).map(|near| near.wrapping_sub(random.u32(..9000)));
    let plain = Snapshot {
        snd_wnd: 20_000,
        rcv_wnd: 20_000,
        mss: 1460,
        scales: WindowScales { send: SCALE, receive: SCALE },
        sack: random.bool(),
        timestamp: Some(timestamp),
        ..Snapshot::default()
    };
    let theirs = Snapshot { snd_una: rcv_nxt, rcv_nxt: snd_una, ..plain.clone() };
    let theirs = Connection::adopt(flow(false).reversed(), &PATH, &theirs, options, Time(0)).unwrap();
    let (memory, frozen) = (Memory::default(), Snapshot { snd_una, rcv_nxt, unsent, unread, ..plain });
    let store = Store::new(memory.clone()).unwrap();
    // An earlier connection has left its numbers in the record.
    let mut earlier = adopt(store.checkpoint(Ticket { serial: 6, ..TICKET }).unwrap(), &frozen, options);
    earlier.send(&[IoSlice::new(b"earlier")], false, Time(0), &mut Frames::new());
    earlier.reset(&mut Frames::new());
    drop(earlier);

    let written = (frozen.unsent.len(), 0);
    TRUTH.set(Some(Truth { memory, frozen: frozen.clone(), streams, written, timestamp, ..Truth::default() }));
    let ours = adopt(store.checkpoint(TICKET).unwrap(), &frozen, options);
    truth(|truth| truth.has_begun = true);
    [ours, theirs]
}

fn adopt(checkpoint: Checkpoint, snapshot: &Snapshot, options: &Options) -> Connection {
    Connection::adopt_in(checkpoint, flow(false), &PATH, snapshot, options, Time(0)).unwrap()
}

fn converse(seed: u64) {
    let random = &mut Rng::with_seed(seed);
    // Some queues outgrow the ring that is set aside too.
    let is_large = seed.is_multiple_of(20);
    let (len, largest) = if is_large { (300_000, 600_000) } else { (20_000, pick(random, &[300, 3000, 20_000])) };
    let receive_buffer = if is_large { 1 << 20 } else { pick(random, &[6000, 1 << 20]) };
    let options = Options {
        no_delay: random.bool(),
        send_buffer: 1 << 20,
        receive_buffer,
        is_receive_buffer_locked: true,
        ..Options::default()
    };
    let mut link = Link::new(seed, Quality { loss: pick(random, &[0, 30]), ..Quality::any(random) });
    let [mut ours, mut theirs] = begin(random, [len; 2], &options);
    let ([outgoing, incoming], mut offered) = truth(|truth| (truth.streams.clone(), truth.frozen.unread.len()));
    let (mut closing, mut now, mut buffer) = (Closing::default(), Time(0), vec![0; largest]);

    let is_done = |ours: &Connection| truth(|truth| truth.delivered == len) && ours.ending() == Ending::Closed;
    while !is_done(&ours) || ours.unread() > 0 {
        assert!(now < Time(3_600_000_000_000), "the conversation has stalled");
        // A long pause lets a large ring be given up.
        now.0 += if random.u8(..50) == 0 { 11_000_000_000 } else { random.u64(..2 * link.quality.delay) };
        let (mut wire, mut back) = (Eager(Frames::new()), Frames::new());
        wire.0.room = pick(random, &[0, 2, usize::MAX, usize::MAX]);
        let mut arrivals = Vec::new();
        while let Some((to, frame)) = link.receive(now) {
            if to == 1 {
                arrivals.push(frame);
                continue;
            }
            let (segment, room) = (segment(&frame), pick(random, &[0, largest]));
            truth(|truth| truth.delivered = truth.delivered.max(truth.outgoing(segment.ack)));
            let most = if segment.flags & FIN == 0 { segment.payload.len().min(room) } else { 0 };
            call([0, most], || [0, ours.input_into(&segment, &mut buffer[..room], now, &mut wire)]);
        }
        let (written, size, way) = (truth(|truth| truth.written.0), random.usize(1..=largest), random.u8(..4));
        let bytes = &outgoing[written..len.min(written + size)];
        match random.u8(..4) {
            0 | 1 => call([bytes.len(), 0], || [write(&mut ours, bytes, way, now, &mut wire), 0]),
            2 if is_large && ours.ending() == Ending::Open => {}
            2 => call([0, size], || [0, ours.recv(&mut [IoSliceMut::new(&mut buffer[..size])], false)]),
            _ => {}
        }
        ours.poll(now, &mut wire);

        let watched = TRUTH.take();
        arrivals.iter().for_each(|frame| theirs.input(&segment(frame), now, &mut back));
        theirs.recv(&mut [IoSliceMut::new(&mut buffer)], false);
        if offered < len {
            offered += theirs.send(&[IoSlice::new(&incoming[offered..len.min(offered + size)])], false, now, &mut back);
        } else {
            closing.poll(&mut theirs, now, &mut back);
        }
        theirs.poll(now, &mut back);
        TRUTH.set(watched);
        wire.0.sent.into_iter().for_each(|frame| link.send(1, frame, now));
        back.sent.into_iter().for_each(|frame| link.send(0, frame, now));
    }
    let Truth { memory, frozen, instants, read, .. } = TRUTH.take().unwrap();
    assert!(instants > 100 && read.0 == len);

    let restore = || Saved::read(&memory, TICKET).unwrap().restore(&memory, &frozen, Options::default());
    let changed = Options { cork: true, no_delay: !options.no_delay, ..options };
    ours.set_options(&changed);
    let exported = ours.export(now, &mut Frames::new());
    let (snapshot, Options { cork, no_delay, .. }) = restore().unwrap();
    assert_eq!((snapshot.snd_una, snapshot.snd_wnd), (after(frozen.snd_una, len), exported.snd_wnd));
    assert_eq!((snapshot.ending, cork, no_delay), (Ending::Closed, true, changed.no_delay));
    if random.bool() {
        ours.reset(&mut Frames::new())
    } else {
        drop(ours)
    }
    assert!(restore().is_none(), "a connection that has been given up could be thawed");
}

#[test]
fn the_checkpoint_is_a_valid_snapshot_at_every_instant() {
    for_each_seed(100, converse);
}

#[test]
fn a_record_of_nonsense_gives_a_snapshot_that_fits_its_file_or_none() {
    let (memory, mut random, mut restored) = (Memory::default(), Rng::with_seed(1), 0);
    let store = Store::new(memory.clone()).unwrap();
    let checkpoint = store.checkpoint(TICKET).unwrap();
    let words = std::ptr::from_ref(&*checkpoint).cast::<[std::sync::atomic::AtomicU32; 16]>();
    for _ in 0..100_000 {
        // SAFETY: a record is 64 bytes of atomics.
        for word in unsafe { &*words } {
            word.store(random.u32(..) >> random.u32(..32) >> random.u32(..16), std::sync::atomic::Ordering::Relaxed);
        }
        checkpoint.serial.store(TICKET.serial, std::sync::atomic::Ordering::Relaxed);
        let saved = Saved::read(&memory, TICKET).unwrap();
        let [least, most] = saved.expected();
        // The agent has no room for more either.
        if saved.queued() < 1 << 16
            && let Some((snapshot, _)) = saved.restore(&memory, &Snapshot::default(), Options::default())
        {
            let Snapshot { unacknowledged, unsent, unread, .. } = snapshot;
            assert_eq!((unacknowledged.len() + unsent.len() + unread.len()) as u64, saved.queued());
            assert_eq!((snapshot.snd_una, after(least, unacknowledged.len())), (least, most));
            restored += 1;
        }
    }
    assert!(restored > 1000 && !is_disowned(&memory));
    store.disown();
    assert!(is_disowned(&memory) && store.checkpoint(Ticket { record: u32::MAX, ..TICKET }).is_none());
}
