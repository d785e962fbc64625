//! Reads a connection out of its socket.

use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use linux_raw_sys::net::{TCPI_OPT_SACK, TCPI_OPT_TIMESTAMPS, TCPI_OPT_WSCALE};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use sidelane_flow::{Ending, Reason, Snapshot, WindowScales};

use super::saved::TIMERS;
use super::*;
use crate::Step;
use crate::candidate::{Connection, check_open};

/// Paced segments carry the time at which they are due to leave. A timestamp below one of those would have the peer
/// drop our segments as old duplicates.
const PACING_LEAD_MS: u32 = 250;

/// The kernel reports its clock rounded down to even.
const ROUNDING_LEAD_MS: u32 = 1;

/// Only packets that were already past the filter can move the queues, so a second look settles it.
const ATTEMPTS: usize = 16;

/// The first buffer of the send queue may begin with bytes that are already acknowledged.
const ACKNOWLEDGED_SLACK: usize = 64 << 10;

impl Repair {
    /// Takes the connection out of the socket that it was examined on. On failure it is still there, unless `lost`,
    /// and `unmute` may have been called to let the kernel send.
    ///
    /// The snapshot is shown to `announce` while the socket still has it too, so that it is in some safe place whenever
    /// this process dies. If that returns false, the connection stays.
    pub fn freeze(
        &self,
        socket: Foreign,
        connection: &Connection,
        unmute: impl FnOnce(),
        announce: impl FnOnce(SavedSocket, &Snapshot) -> bool,
    ) -> Result<(Frozen, Snapshot), FreezeError> {
        let intact = |cause| FreezeError { cause, lost: None };
        let fd = socket.as_fd();
        let reuse = SO_REUSEADDR.get(fd).map_err(intact)?;
        let window_clamp = TCP_WINDOW_CLAMP.get(fd).map_err(intact)?;
        let timers = TIMERS.map(|timer| timer.read(fd).ok());
        SO_ATTACH_BPF.set(fd, self.drop_all.as_raw_fd()).map_err(intact)?;
        let Connection { local, remote, .. } = *connection;
        let is_ephemeral = self.ephemeral_ports().is_some_and(|ports| ports.contains(&local.port()));
        let captured = TCP_REPAIR.set(fd, ON).and_then(|()| capture(fd)).and_then(|(snapshot, max_window)| {
            let saved = SavedSocket { local, remote, is_ephemeral, window_clamp, max_window, timers };
            if announce(saved, &snapshot) { Ok((snapshot, saved)) } else { Err(Reason::NoMemory.into()) }
        });
        let (snapshot, saved) = match captured {
            Ok(captured) => captured,
            Err(cause) => {
                unmute();
                let _ = TCP_REPAIR_QUEUE.set(fd, NO_QUEUE);
                // An ACK may have been dropped meanwhile, and the probe fetches another.
                let _ = leave_repair(fd, OFF_WITH_PROBE, reuse);
                return Err(intact(cause));
            }
        };

        let frozen = Frozen { socket, saved };
        match scrub(&frozen, reuse) {
            Ok(()) => Ok((frozen, snapshot)),
            Err(cause) => {
                let lost = self.thaw(frozen, &snapshot, &connection.options, unmute).is_err();
                Err(FreezeError { cause, lost: lost.then(|| snapshot.into()) })
            }
        }
    }

    fn ephemeral_ports(&self) -> Option<RangeInclusive<u16>> {
        let mut text = [0; 16];
        let len = self.port_range.as_ref()?.read_at(&mut text, 0).ok()?;
        let mut ports = str::from_utf8(&text[..len]).ok()?.split_whitespace().flat_map(str::parse);
        Some(ports.next()?..=ports.next()?)
    }
}

/// Rebuilds the socket empty, so that it keeps its port and none of its timers fires.
fn scrub(frozen: &Frozen, reuse: i32) -> Result<(), Error> {
    let fd = frozen.socket.as_fd();
    let rebuilt = SO_KEEPALIVE.set(fd, 0).and_then(|()| frozen.reconnect(|| Ok(())));
    SO_REUSEADDR.set(fd, reuse).and(rebuilt)
}

/// Returns the snapshot and the largest window that the peer has offered.
fn capture(fd: BorrowedFd<'_>) -> Result<(Snapshot, u32), Error> {
    // With the send queue selected the kernel counts whatever it would send as sent, so this comes first.
    let unsent = Length::Unsent.get(fd)? as usize;
    for _ in 0..ATTEMPTS {
        TCP_REPAIR_QUEUE.set(fd, RECEIVE_QUEUE)?;
        let rcv_nxt = TCP_QUEUE_SEQ.get(fd)?;
        let queued = Length::Queued.get(fd)? as usize;
        let (waiting, at_mark) = measure_unread(fd)?;
        let unread = peek(fd, waiting, 0)?;

        TCP_REPAIR_QUEUE.set(fd, SEND_QUEUE)?;
        let (end, written) = (TCP_QUEUE_SEQ.get(fd), peek(fd, queued, ACKNOWLEDGED_SLACK));
        TCP_REPAIR_QUEUE.set(fd, RECEIVE_QUEUE)?;
        let (end, mut written) = (end?, written?);

        let (window, info) = (TCP_REPAIR_WINDOW.get(fd)?, TCP_INFO.get(fd)?);
        check_open(fd, &info)?;
        if TCP_QUEUE_SEQ.get(fd)? != rcv_nxt || Length::Queued.get(fd)? as usize != queued {
            continue;
        }
        // A read stops short at an urgent byte, even at one that the application has already taken.
        if at_mark || unread.len() < waiting {
            return Err(Reason::UrgentData.into());
        }
        // Either is short only if another holder of the socket is writing to it.
        let (acknowledged, sent) =
            written.len().checked_sub(queued).zip(queued.checked_sub(unsent)).ok_or(Reason::InUse)?;
        written.drain(..acknowledged);

        let agreed = |option| u32::from(info.tcpi_options) & option != 0;
        let scales = WindowScales { send: info.tcpi_snd_wscale(), receive: info.tcpi_rcv_wscale() };
        let promised = window.rcv_wup.wrapping_add(window.rcv_wnd).wrapping_sub(rcv_nxt) as i32;
        let lead = if queued > 0 { PACING_LEAD_MS } else { ROUNDING_LEAD_MS };
        let snapshot = Snapshot {
            snd_una: end.wrapping_sub(queued as u32),
            snd_wnd: window.snd_wnd,
            unsent: written.split_off(sent),
            unacknowledged: written,
            rcv_nxt,
            rcv_wnd: promised.max(0) as u32,
            unread,
            // In repair mode this is the peer's limit, not the size in use.
            mss: TCP_MAXSEG.get(fd)? as u16,
            scales: if agreed(TCPI_OPT_WSCALE) { scales } else { WindowScales::default() },
            sack: agreed(TCPI_OPT_SACK),
            timestamp: Some(TCP_TIMESTAMP.get(fd)?.wrapping_add(lead)).filter(|_| agreed(TCPI_OPT_TIMESTAMPS)),
            round_trip: Duration::from_micros(info.tcpi_rtt.into()),
            congestion_window: info.tcpi_snd_cwnd.saturating_mul(info.tcpi_snd_mss),
            silence: Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()),
            ending: Ending::Open,
        };
        TCP_REPAIR_QUEUE.set(fd, NO_QUEUE)?;
        return Ok((snapshot, window.max_window));
    }
    Err(Reason::InUse.into())
}

/// The bytes in the receive queue, and whether the first is urgent. Without `SO_OOBINLINE` the count stops at that.
fn measure_unread(fd: BorrowedFd<'_>) -> Result<(usize, bool), Error> {
    let inline = SO_OOBINLINE.get(fd)?;
    SO_OOBINLINE.set(fd, 1)?;
    let waiting = Length::Unread.get(fd);
    SO_OOBINLINE.set(fd, inline)?;
    Ok((waiting? as usize, Length::AtMark.get(fd)? != 0))
}

/// Copies the selected queue, which should hold `length` bytes.
fn peek(fd: BorrowedFd<'_>, length: usize, slack: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    if length > 0 {
        bytes.try_reserve_exact(length + slack).map_err(|_| Reason::NoMemory)?;
        match rustix::net::recv(fd, spare_capacity(&mut bytes), RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Ok(_) | Err(Errno::AGAIN) => {}
            Err(errno) => return Err(errno).step("reading a queue"),
        }
    }
    Ok(bytes)
}
