//! One connection and a scripted peer. Tests count both streams from zero; on the wire they are about to wrap.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::time::Duration;

use sidelane_flow::{Options, Snapshot, Time, WindowScales};

use super::{Frames, PATH, flow, segment};
use crate::segment::{ACK, Timestamps};
use crate::tcp::sequence::distance;
use crate::{Connection, Segment};

pub const OURS: u32 = u32::MAX - 2000;
pub const THEIRS: u32 = u32::MAX - 3;
pub const OUR_CLOCK: u32 = u32::MAX - 1;
pub const MSS: usize = 1448;
pub const SCALE: u8 = 7;

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn snapshot() -> Snapshot {
    Snapshot {
        snd_una: OURS,
        snd_wnd: 1000 << SCALE,
        rcv_nxt: THEIRS,
        rcv_wnd: 1024,
        mss: 1460,
        scales: WindowScales { send: SCALE, receive: SCALE },
        sack: true,
        timestamp: Some(OUR_CLOCK),
        round_trip: Duration::from_micros(20),
        congestion_window: 20 * MSS as u32,
        ..Snapshot::default()
    }
}

pub fn no_delay() -> Options {
    Options { no_delay: true, ..Options::default() }
}

/// With buffers that the application chose.
pub fn buffers(send_buffer: u32, receive_buffer: u32) -> Options {
    Options { send_buffer, receive_buffer, is_send_buffer_locked: true, is_receive_buffer_locked: true, ..no_delay() }
}

/// The peer's segment with `payload` at `seq` of its stream, which acknowledges ours up to `ack`.
pub fn peer(seq: isize, ack: isize, payload: &[u8]) -> Segment<'_> {
    let (seq, ack) = (THEIRS.wrapping_add(seq as u32), OURS.wrapping_add(ack as u32));
    Segment { seq, ack, flags: ACK, window: 1000, timestamps: None, sack: &[], payload }
}

pub fn stamped(segment: Segment<'_>, value: u32, echo: u32) -> Segment<'_> {
    Segment { timestamps: Some(Timestamps { value, echo }), ..segment }
}

/// The SACK option's value for blocks of our stream.
pub fn blocks(blocks: &[(usize, usize)]) -> Vec<u8> {
    blocks
        .iter()
        .flat_map(|&(start, end)| [start, end])
        .flat_map(|at| OURS.wrapping_add(at as u32).to_be_bytes())
        .collect()
}

/// The peer's bare ACK up to the full segment `ack`, with SACK blocks that count segments too.
pub fn sack(rig: &mut Rig, ack: usize, held: &[(usize, usize)]) {
    let held: Vec<_> = held.iter().map(|(start, end)| (start * MSS, end * MSS)).collect();
    rig.input(Segment { sack: &blocks(&held), ..peer(0, at(ack), b"") });
}

/// A segment that we sent.
#[derive(Debug, PartialEq, Eq)]
pub struct Sent {
    pub seq: isize,
    pub ack: isize,
    pub flags: u8,
    pub window: usize,
    pub timestamps: Option<Timestamps>,
    pub sack: Vec<(isize, isize)>,
    pub payload: Vec<u8>,
}

pub struct Rig {
    pub connection: Connection,
    pub wire: Frames,
    pub now: Time,
    pub deadline: Time,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(&snapshot(), &no_delay())
    }

    /// A connection that has not been polled.
    pub fn adopt(snapshot: &Snapshot, options: &Options) -> Self {
        let now = Time(5_000_000_000);
        let connection = Connection::adopt(flow(false), &PATH, snapshot, options, now).unwrap();
        Self { connection, wire: Frames::new(), now, deadline: now }
    }

    /// A connection whose first frames have gone.
    pub fn with(snapshot: &Snapshot, options: &Options) -> Self {
        let mut rig = Self::adopt(snapshot, options);
        rig.poll();
        rig.wire.sent.clear();
        rig
    }

    pub fn poll(&mut self) {
        self.deadline = self.connection.poll(self.now, &mut self.wire);
    }

    /// Lets `span` pass, polling at each deadline and at no other time.
    pub fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        while self.deadline <= end {
            self.now = self.deadline;
            self.poll();
        }
        self.now = end;
    }

    pub fn input(&mut self, segment: Segment<'_>) {
        self.connection.input(&segment, self.now, &mut self.wire);
        self.poll();
    }

    pub fn write(&mut self, bytes: &[u8], more: bool) -> usize {
        let taken = self.connection.send(&[IoSlice::new(bytes)], more, self.now, &mut self.wire);
        self.poll();
        taken
    }

    pub fn send(&mut self, bytes: &[u8]) {
        assert_eq!(self.write(bytes, false), bytes.len());
    }

    pub fn set_options(&mut self, options: Options) {
        self.connection.set_options(&options);
        self.poll();
    }

    pub fn read(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.connection.unread()];
        assert_eq!(self.connection.recv(&mut [IoSliceMut::new(&mut bytes)], false), bytes.len());
        bytes
    }

    /// The congestion window in full segments.
    pub fn window(&self) -> usize {
        self.connection.info().congestion_window as usize / MSS
    }

    pub fn export(mut self) -> Snapshot {
        self.connection.export(self.now, &mut self.wire)
    }

    /// Takes what was sent since the last look.
    pub fn sent(&mut self) -> Vec<Sent> {
        let theirs = |seq| distance(THEIRS, seq);
        let describe = |frame: Vec<u8>| {
            let sent = segment(&frame);
            Sent {
                seq: distance(OURS, sent.seq),
                ack: theirs(sent.ack),
                flags: sent.flags,
                window: usize::from(sent.window) << SCALE,
                timestamps: sent.timestamps,
                sack: sent.sack_blocks().map(|(start, end)| (theirs(start), theirs(end))).collect(),
                payload: sent.payload.to_vec(),
            }
        };
        self.wire.sent.drain(..).map(describe).collect()
    }

    /// The one segment that was sent since the last look.
    #[track_caller]
    pub fn only(&mut self) -> Sent {
        let mut sent = self.sent();
        assert_eq!(sent.len(), 1, "{sent:?}");
        sent.remove(0)
    }

    /// The start and length of each segment that was sent since the last look.
    pub fn spans(&mut self) -> Vec<(isize, usize)> {
        self.sent().iter().map(|sent| (sent.seq, sent.payload.len())).collect()
    }

    #[track_caller]
    pub fn assert_silent(&mut self) {
        assert_eq!(self.sent(), []);
    }
}

/// The spans of the full segments with these indices.
pub fn full(indices: Range<usize>) -> Vec<(isize, usize)> {
    indices.map(|index| (at(index), MSS)).collect()
}

/// Where the full segment with this index starts.
pub fn at(index: usize) -> isize {
    (index * MSS) as isize
}
