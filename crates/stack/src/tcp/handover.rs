//! Taking a connection from its previous owner, and giving it to the next.

use sidelane_flow::{Ending, Flow, Options, Path, Protocol, Reason, Snapshot, Time, WindowScales};

use super::buffer::{Buffer, MAX_CAPACITY};
use super::reassembly::Reassembly;
use super::receiver::Receiver;
use super::recovery::Recovery;
use super::sender::Sender;
use super::timers::Timers;
use super::timestamps::Clock;
use super::{Connection, Counters};
use crate::Wire;
use crate::framing::Framing;
use crate::segment::{TCP_LEN, TIMESTAMPS_LEN};

/// RFC 7323, section 2.3.
const MAX_SCALE: u8 = 14;
/// Linux's least segment size, which leaves room for the options of a bare ACK.
pub(super) const MIN_MSS: usize = 48;

impl Connection {
    /// Continues the connection that `snapshot` describes. An ACK is owed at the first poll.
    ///
    /// Fails with [`Reason::Closing`] if the peer has ended it, [`Reason::NoMemory`] if its buffers cannot be had,
    /// and [`Reason::Fault`] if its window scales or segment size are impossible.
    pub fn adopt(flow: Flow, path: &Path, snapshot: &Snapshot, options: &Options, now: Time) -> Result<Self, Reason> {
        if snapshot.ending != Ending::Open {
            return Err(Reason::Closing);
        }
        let framing = Framing::new(flow, path, 0, 0);
        let options_len = if snapshot.timestamp.is_some() { TIMESTAMPS_LEN } else { 0 };
        let peer_mss = usize::from(snapshot.mss.min(path.mtu)).saturating_sub(options_len);
        let mss = peer_mss.min(framing.room(path).saturating_sub(TCP_LEN + options_len));
        let WindowScales { send, receive } = snapshot.scales;
        if flow.protocol() != Protocol::Tcp || mss < MIN_MSS || send.max(receive) > MAX_SCALE {
            return Err(Reason::Fault);
        }
        let (sender, receiver) = (Sender::new(snapshot, options, mss), Receiver::new(snapshot, peer_mss, now));
        let unread = Buffer::new(&[&snapshot.unread]).filter(|_| receiver.capacity <= MAX_CAPACITY);
        let queue = Buffer::new(&[&snapshot.unacknowledged, &snapshot.unsent]);
        let (unread, queue) = unread.zip(queue).ok_or(Reason::NoMemory)?;
        let mut connection = Self {
            now,
            ending: Ending::Open,
            stirred: true,
            blocked: false,
            probe_owed: false,
            reset_owed: None,
            trouble: None,
            framing,
            clock: Clock::new(snapshot.timestamp, now),
            sender,
            receiver,
            queue,
            unread,
            reassembly: Reassembly::new(),
            recovery: Recovery::new(snapshot, mss),
            timers: Timers::new(options, now),
            counters: Counters::default(),
            announced_mss: snapshot.mss,
            sack: snapshot.sack,
            #[cfg(test)]
            has_short_cuts: true,
        };
        connection.set_options(options);
        Ok(connection)
    }

    /// Sends any ACK that is owed, and gives the connection up. Data that is held beyond a gap is dropped.
    pub fn export(mut self, now: Time, wire: &mut impl Wire) -> Snapshot {
        self.now = self.now.max(now);
        if self.receiver.owes_ack() && !self.is_dead() {
            self.reassembly.clear();
            self.send_ack(wire);
        }
        let closed = matches!(self.ending, Ending::Closed | Ending::Reset { closed: true });
        Snapshot {
            snd_una: self.sender.oldest,
            snd_wnd: self.sender.window as u32,
            unacknowledged: self.queue.pieces(0, self.sender.flight).concat(),
            unsent: self.queue.pieces(self.sender.flight, self.unsent()).concat(),
            rcv_nxt: self.receiver.next.wrapping_sub(closed.into()),
            rcv_wnd: self.receiver.promised as u32,
            unread: self.unread.pieces(0, self.unread()).concat(),
            mss: self.announced_mss,
            scales: WindowScales { send: self.sender.scale, receive: self.receiver.scale },
            sack: self.sack,
            timestamp: self.clock.stamp(self.now).map(|stamps| stamps.value),
            round_trip: self.recovery.round_trip.smoothed(),
            congestion_window: self.recovery.window() as u32,
            ending: self.ending,
        }
    }
}
