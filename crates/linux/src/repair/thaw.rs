//! Writes a connection back into its socket.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use linux_raw_sys::net::tcp_repair_window;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use sidelane_flow::{Ending, Options, Snapshot};

use super::room::Room;
use super::saved::TIMERS;
use super::*;
use crate::Step;
use crate::packet::{ACK, FIN, RST, Segment};

/// The range that `TCP_MAXSEG` takes.
const MSS_RANGE: (u16, u16) = (88, 32_767);

/// An injected packet is as a rule processed before its call returns, but receive steering may put it off.
const INJECTION_PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

impl Repair {
    /// Gives the connection back to the kernel. `unmute` is called once the kernel may send. Of the options,
    /// `no_delay`, `cork` and `keep_alive.enabled` are written.
    ///
    /// On failure the socket is left as by [`Frozen::abort`].
    pub fn thaw(
        &self,
        frozen: Frozen,
        snapshot: &Snapshot,
        options: &Options,
        unmute: impl FnOnce(),
    ) -> Result<(), Error> {
        let outcome = Room::save(frozen.socket.as_fd()).and_then(|mut room| {
            let resumed = self.resume(&frozen, &mut room, snapshot, options, unmute);
            room.restore(snapshot.unread.len() + snapshot.rcv_wnd as usize).and(resumed)
        });
        outcome.and_then(|()| finish(&frozen, options)).inspect_err(|_| frozen.abort())
    }

    fn resume(
        &self,
        frozen: &Frozen,
        room: &mut Room<'_>,
        snapshot: &Snapshot,
        options: &Options,
        unmute: impl FnOnce(),
    ) -> Result<(), Error> {
        let fd = frozen.socket.as_fd();
        let reuse = SO_REUSEADDR.get(fd)?;
        let lead = snapshot.lead(options);
        rebuild(frozen, room, snapshot, lead)?;
        TCP_CORK.set(fd, 0)?;
        TCP_NODELAY.set(fd, options.no_delay.into())?;

        // A reset throws the send queue away, and the peer must hear no more of it.
        let (unacknowledged, unsent): (&[u8], &[u8]) = match snapshot.ending {
            Ending::Reset { .. } => (&[], &[]),
            _ => (&snapshot.unacknowledged, &snapshot.unsent),
        };
        // The socket would take a timeout to notice that the flight was lost. So one segment is simply sent
        // again. More is not: the peer's ACK of a part that we had yet to resend would be void.
        let window = usize::from(scaled_window(snapshot)) << snapshot.scales.send;
        let fits = unacknowledged.len() <= window.min(TCP_INFO.get(fd)?.tcpi_snd_mss as usize);
        let (in_flight, resent): (&[u8], &[u8]) = if fits { (&[], unacknowledged) } else { (unacknowledged, &[]) };
        let mut unmute = Some(unmute);
        let mut unmute = || unmute.take().map(|unmute| unmute());
        // The flag keeps the byte in a segment of its own.
        let write_lead = || send(fd, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL | SendFlags::EOR).step("the lead");
        let is_lead_sent = lead > 0 && snapshot.timestamp.is_none();
        if is_lead_sent {
            // The kernel times only what it has sent itself. The peer has had this byte, and takes it for a keep-alive.
            unmute();
            TCP_REPAIR.set(fd, OFF)?;
            write_lead()?;
            TCP_REPAIR.set(fd, ON)?;
        }
        TCP_REPAIR_QUEUE.set(fd, SEND_QUEUE)?;
        if is_lead_sent {
            // If it could not leave, this has it count as sent.
            TCP_CORK.set(fd, 0)?;
        } else if lead > 0 {
            write_lead()?;
        }
        room.write(in_flight)?;
        TCP_REPAIR_QUEUE.set(fd, NO_QUEUE)?;
        let has_lead = lead > 0 && !self.acknowledge_lead(frozen, snapshot)?;

        unmute();
        // A peer answers two probes a second, so one is spent only when we wait on its ACK.
        let waiting = has_lead || !in_flight.is_empty() || unsent.len() > window;
        leave_repair(fd, if waiting { OFF_WITH_PROBE } else { OFF }, reuse)?;
        self.replay_ending(frozen, room, snapshot)?;
        match room.write(resent).and_then(|()| room.write(unsent)) {
            // The peer has just reset the connection. The write took the error that is the application's to see.
            Err(Error::Fault(_, Errno::CONNRESET | Errno::PIPE)) => self.replay_reset(frozen, room, snapshot),
            outcome => outcome,
        }
    }

    /// A rebuilt socket knows no round trip, and would wait 3 s before it sent anything again. It takes one from an
    /// ACK, or the timestamp that it echoes. Returns false if the firewall has dropped that, so that the peer must be asked.
    fn acknowledge_lead(&self, frozen: &Frozen, snapshot: &Snapshot) -> Result<bool, Error> {
        let round_trip = snapshot.round_trip.as_millis() as u32;
        let echo = snapshot.timestamp.map(|now| now.wrapping_sub(round_trip));
        let packet =
            Segment { echo, ..from_peer(snapshot, ACK, snapshot.rcv_nxt) }.packet(&frozen.saved.flow().reversed());
        let is_sent = self.injector.deliver_past_filter(&packet, frozen.saved.flow().local().ip()).is_ok();
        Ok(is_sent && TCP_INFO.get(frozen.socket.as_fd())?.tcpi_bytes_acked > 0)
    }

    /// Shows the kernel what the peer did, so that it gives the application the true errno. The peer will not repeat
    /// a FIN that the lane has acknowledged.
    pub(super) fn replay_ending(&self, frozen: &Frozen, room: &mut Room<'_>, snapshot: &Snapshot) -> Result<(), Error> {
        let (closed, reset) = match snapshot.ending {
            Ending::Open => return Ok(()),
            Ending::Closed => (true, false),
            Ending::Reset { closed } => (closed, true),
        };
        // A full receive buffer would turn the FIN away.
        room.lift()?;
        let flow = frozen.saved.flow().reversed();
        let takes = |flags, sequence, sign| {
            let packet = from_peer(snapshot, flags, sequence).packet(&flow);
            self.injector.deliver(&packet, flow.remote().ip()).is_ok() && shows(frozen.socket.as_fd(), sign)
        };
        // If the firewall drops the FIN, the application still reads its data and then the end of the stream.
        if closed && !takes(FIN | ACK, snapshot.rcv_nxt, PollFlags::RDHUP) {
            rustix::net::shutdown(&frozen.socket, Shutdown::Read).step("ending the stream")?;
        }
        if reset && !takes(RST | ACK, snapshot.rcv_nxt.wrapping_add(closed.into()), PollFlags::HUP) {
            return Err(Errno::TIMEDOUT).step("replaying the peer's reset");
        }
        Ok(())
    }

    /// Starts over, as if the reset had come before the thaw.
    fn replay_reset(&self, frozen: &Frozen, room: &mut Room<'_>, snapshot: &Snapshot) -> Result<(), Error> {
        let fd = frozen.socket.as_fd();
        let snapshot =
            Snapshot { ending: Ending::Reset { closed: snapshot.ending == Ending::Closed }, ..snapshot.clone() };
        let reuse = SO_REUSEADDR.get(fd)?;
        SO_ATTACH_BPF.set(fd, self.drop_all.as_raw_fd())?;
        rebuild(frozen, room, &snapshot, 0)?;
        leave_repair(fd, OFF, reuse)?;
        self.replay_ending(frozen, room, &snapshot)
    }
}

/// Establishes the connection at the snapshot's sequence numbers, with the unread bytes and an empty send queue.
fn rebuild(frozen: &Frozen, room: &mut Room<'_>, snapshot: &Snapshot, lead: u32) -> Result<(), Error> {
    const MSS: u32 = 2;
    const WINDOW_SCALE: u32 = 3;
    const SACK_PERMITTED: u32 = 4;
    const TIMESTAMPS: u32 = 8;

    let fd = frozen.socket.as_fd();
    TCP_REPAIR.set(fd, ON)?;
    frozen.reconnect(|| {
        TCP_REPAIR_QUEUE.set(fd, SEND_QUEUE)?;
        TCP_QUEUE_SEQ.set(fd, snapshot.snd_una.wrapping_sub(lead))?;
        TCP_REPAIR_QUEUE.set(fd, RECEIVE_QUEUE)?;
        TCP_QUEUE_SEQ.set(fd, snapshot.rcv_nxt.wrapping_sub(snapshot.unread.len() as u32))?;
        // The size in use is worked out while connecting, before the options below can be set.
        TCP_MAXSEG.set(fd, snapshot.mss.clamp(MSS_RANGE.0, MSS_RANGE.1).into())
    })?;

    // The scales are given even when zero, since connecting has chosen one.
    let scales = u32::from(snapshot.scales.send) | u32::from(snapshot.scales.receive) << 16;
    let mut agreed = vec![[MSS, snapshot.mss.max(MSS_RANGE.0).into()], [WINDOW_SCALE, scales]];
    agreed.extend(snapshot.sack.then_some([SACK_PERMITTED, 0]));
    agreed.extend(snapshot.timestamp.map(|_| [TIMESTAMPS, 0]));
    TCP_REPAIR_OPTIONS.set_all(fd, &agreed)?;
    if let Some(timestamp) = snapshot.timestamp {
        // An odd value would switch the clock to microseconds.
        TCP_TIMESTAMP.set(fd, timestamp.wrapping_add(1) & !1)?;
    }
    room.write(&snapshot.unread)?;
    let window = tcp_repair_window {
        snd_wl1: snapshot.rcv_nxt,
        snd_wnd: snapshot.snd_wnd.saturating_add(lead),
        max_window: frozen.saved.max_window.max(snapshot.snd_wnd.saturating_add(lead)),
        // Older kernels take no FIN into a closed window.
        rcv_wnd: snapshot.rcv_wnd.max((snapshot.ending != Ending::Open).into()),
        rcv_wup: snapshot.rcv_nxt,
    };
    TCP_REPAIR_WINDOW.set(fd, window)
}

pub(super) fn finish(frozen: &Frozen, options: &Options) -> Result<(), Error> {
    let fd = frozen.socket.as_fd();
    TCP_WINDOW_CLAMP.set(fd, frozen.saved.window_clamp)?;
    for (timer, value) in TIMERS.into_iter().zip(frozen.saved.timers) {
        // The kernel refuses a few values that it reports, and those are its defaults.
        let _ = value.map(|value| timer.set(fd, value));
    }
    SO_KEEPALIVE.set(fd, options.keep_alive.enabled.into())?;
    if options.cork {
        TCP_CORK.set(fd, 1)?;
    }
    // Refilling the receive queue wakes nobody. Setting this option does.
    SO_RCVLOWAT.set(fd, SO_RCVLOWAT.get(fd)?)
}

fn from_peer(snapshot: &Snapshot, flags: u8, sequence: u32) -> Segment<'static> {
    Segment {
        sequence,
        acknowledgement: snapshot.snd_una,
        flags,
        window: scaled_window(snapshot),
        ..Segment::default()
    }
}

/// The peer's window as it would announce it. The kernel has checked the scale by the time this is called.
fn scaled_window(snapshot: &Snapshot) -> u16 {
    (snapshot.snd_wnd >> snapshot.scales.send).try_into().unwrap_or(u16::MAX)
}

fn shows(fd: BorrowedFd<'_>, sign: PollFlags) -> bool {
    poll(&mut [PollFd::new(&fd, sign)], Some(&INJECTION_PATIENCE)) == Ok(1)
}
