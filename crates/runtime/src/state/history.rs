//! `TCP_INFO` across switches. The kernel and a lane each count from zero when they get a connection.

use std::time::Duration;

use linux_raw_sys::net::tcp_info;
use sidelane_flow::{Ending, Snapshot, Time};
use sidelane_linux::socket::Progress;
use sidelane_stack::Connection;

/// `tcpi_state` once the peer has closed, and `tcpi_ca_state` after a timeout.
const CLOSE_WAIT: u8 = 8;
const LOSS: u8 = 4;

/// What a connection had to report at its last switch.
pub(crate) struct History {
    info: tcp_info,
    at: Time,
    /// The bytes that the new owner was given as sent, and will not count as such.
    in_flight: u64,
    /// The bytes and the segments that the kernel counts of a thaw's own.
    lead: u32,
}

impl History {
    /// At a freeze, which has followed the look at `progress`.
    pub(crate) fn at_freeze(earlier: Option<&Self>, progress: &Progress, snapshot: &Snapshot, at: Time) -> Self {
        let (mut info, in_flight) = (progress.info, snapshot.unacknowledged.len() as u64);
        info.tcpi_bytes_received = progress.read + snapshot.unread.len() as u64;
        info.tcpi_bytes_acked = progress.written.saturating_sub(in_flight + snapshot.unsent.len() as u64);
        Self { info: earlier.map_or(info, |earlier| earlier.add_to(info, at)), at, in_flight, lead: 0 }
    }

    /// Follows the export of `connection`, to a thaw with this [`lead`](Snapshot::lead).
    pub(crate) fn note_thaw(&mut self, connection: &Connection, lead: u32, now: Time) {
        *self = Self { info: self.in_lane(connection, now), at: now, in_flight: 0, lead };
        // The kernel counts these as they are written back.
        self.info.tcpi_bytes_received = self.info.tcpi_bytes_received.saturating_sub(connection.unread() as u64);
    }

    /// What to report of a connection in a lane.
    pub(crate) fn in_lane(&self, connection: &Connection, now: Time) -> tcp_info {
        let (own, mut info) = (connection.info(), self.info);
        let micros = |span: Duration| span.as_micros().min(u32::MAX.into()) as u32;
        let (mss, timeouts) = (u32::from(own.mss), own.timeouts as u8);
        let (retransmits, probes) = if own.unacknowledged > 0 { (timeouts, 0) } else { (0, timeouts) };
        (info.tcpi_retransmits, info.tcpi_probes, info.tcpi_backoff) =
            (retransmits, probes + own.keep_alives, timeouts);
        info.tcpi_ca_state = if retransmits > 0 { LOSS } else { 0 };
        if connection.ending() == Ending::Closed {
            info.tcpi_state = CLOSE_WAIT;
        }
        (info.tcpi_rto, info.tcpi_rtt) = (micros(own.timeout), micros(own.round_trip).max(1));
        (info.tcpi_rttvar, info.tcpi_min_rtt) = (micros(own.round_trip_variance), info.tcpi_min_rtt.min(info.tcpi_rtt));
        (info.tcpi_snd_mss, info.tcpi_snd_wnd) = (mss, own.snd_wnd);
        (info.tcpi_unacked, info.tcpi_snd_cwnd) =
            (own.unacknowledged.div_ceil(mss), own.congestion_window.div_ceil(mss));
        info.tcpi_notsent_bytes = connection.unsent() as u32;

        let fresh = (own.bytes_acked + u64::from(own.unacknowledged)).saturating_sub(self.in_flight);
        (info.tcpi_bytes_sent, info.tcpi_bytes_retrans) = (fresh + own.bytes_resent, own.bytes_resent);
        (info.tcpi_bytes_acked, info.tcpi_bytes_received) = (own.bytes_acked, own.bytes_received);
        (info.tcpi_segs_in, info.tcpi_segs_out) = (own.segments_in as u32, own.segments_out as u32);
        (info.tcpi_data_segs_in, info.tcpi_data_segs_out) = (own.data_segments_in as u32, own.data_segments_out as u32);
        info.tcpi_total_retrans = own.retransmits;
        info.tcpi_delivered = info.tcpi_data_segs_out.saturating_sub(own.retransmits + info.tcpi_unacked);
        [info.tcpi_last_data_recv, info.tcpi_last_data_sent, info.tcpi_last_ack_recv] =
            [own.last_data_in, own.last_data_out, own.last_heard].map(|then| millis_since(then, now));
        self.add_to(info, now)
    }

    /// Adds the past to what the connection's present owner reports.
    pub(crate) fn add_to(&self, mut info: tcp_info, now: Time) -> tcp_info {
        let (past, since) = (&self.info, millis_since(self.at, now));
        info.tcpi_bytes_acked = info.tcpi_bytes_acked.saturating_sub(self.lead.into());
        [info.tcpi_segs_in, info.tcpi_delivered] =
            [info.tcpi_segs_in, info.tcpi_delivered].map(|it| it.saturating_sub(self.lead));
        for (count, age, earlier) in [
            (info.tcpi_data_segs_in, &mut info.tcpi_last_data_recv, past.tcpi_last_data_recv),
            (info.tcpi_data_segs_out, &mut info.tcpi_last_data_sent, past.tcpi_last_data_sent),
            (info.tcpi_segs_in, &mut info.tcpi_last_ack_recv, past.tcpi_last_ack_recv),
        ] {
            if count == 0 {
                *age = earlier.saturating_add(since);
            }
        }
        macro_rules! add {
            ($($field:ident)*) => { $(info.$field = info.$field.wrapping_add(past.$field);)* };
        }
        add!(tcpi_bytes_sent tcpi_bytes_retrans tcpi_bytes_acked tcpi_bytes_received tcpi_total_retrans tcpi_delivered);
        add!(tcpi_segs_in tcpi_segs_out tcpi_data_segs_in tcpi_data_segs_out);
        info
    }
}

fn millis_since(then: Time, now: Time) -> u32 {
    now.since(then).as_millis().min(u32::MAX.into()) as u32
}
