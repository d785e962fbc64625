//! Gives the kernel a connection whose agent has gone, at whatever step of a freeze or a thaw.

use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use sidelane_flow::{Ending, Options, Snapshot};

use super::room::Room;
use super::thaw::finish;
use super::*;
use crate::Step;
use crate::socket::{connection, progress};

impl Repair {
    /// Undoes a freeze that had yet to announce its snapshot, and so has left the connection in the socket.
    pub fn back_out(&self, socket: &Foreign, saved: &SavedOptions) -> Result<(), Error> {
        let fd = socket.as_fd();
        if is_on(fd) {
            TCP_REPAIR_QUEUE.set(fd, NO_QUEUE)?;
            TCP_REPAIR.set(fd, OFF_WITH_PROBE)?;
        }
        saved.unfilter(fd).and(saved.write(fd))
    }

    /// As [`Repair::thaw`], for a socket that its owner has passed. `mute` is called with whether the kernel must be
    /// kept from sending.
    pub fn rescue(
        &self,
        socket: Foreign,
        (saved, settings): (SavedSocket, &SavedOptions),
        snapshot: &Snapshot,
        options: &Options,
        mut mute: impl FnMut(bool),
    ) -> Result<(), Error> {
        let frozen = Frozen { socket, saved };
        let fd = frozen.socket.as_fd();
        settings.write(fd)?;
        if is_unfinished(fd) {
            mute(true);
            return self.thaw(frozen, snapshot, options, || mute(false));
        }
        mute(false);
        // The kernel has had the connection since, and it may have ended there.
        if connection(fd) != Some(saved.flow()) {
            return Ok(());
        }
        self.complete(&frozen, snapshot, options)
            .and_then(|()| finish(&frozen, options))
            .inspect_err(|_| frozen.abort())
    }

    /// As [`Repair::rescue`], for a connection whose socket has gone with its program. It gets a new one, which is
    /// closed. That fails while the old one is still there.
    pub fn rescue_orphan(
        &self,
        saved: SavedSocket,
        snapshot: &Snapshot,
        options: &Options,
        mut mute: impl FnMut(bool),
    ) -> Result<(), Error> {
        let family = if saved.local.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None).step("making a socket")?;
        if saved.local.is_ipv6() {
            IPV6_V6ONLY.set(socket.as_fd(), 0)?;
        }
        SO_ATTACH_BPF.set(socket.as_fd(), self.drop_all.as_raw_fd())?;
        // The port must stay open to a server that is started again.
        SO_REUSEADDR.set(socket.as_fd(), 1)?;
        mute(true);
        self.thaw(Frozen { socket: socket.into(), saved }, snapshot, options, || mute(false))
    }

    /// Does what a thaw does after it has left repair mode, but for the bytes that it had written.
    fn complete(&self, frozen: &Frozen, snapshot: &Snapshot, options: &Options) -> Result<(), Error> {
        let fd = frozen.socket.as_fd();
        let written = progress(fd).map_err(|_| Errno::INVAL).step("counting the bytes")?.written;
        let written = written.saturating_sub(snapshot.lead(options).into());
        let queued = [&snapshot.unacknowledged[..], &snapshot.unsent].concat();
        let is_reset = matches!(snapshot.ending, Ending::Reset { .. });
        let rest = queued.get(written as usize..).filter(|_| !is_reset).unwrap_or_default();
        let mut room = Room::save(fd)?;
        let outcome = self.replay_ending(frozen, &mut room, snapshot).and_then(|()| room.write(rest));
        room.restore(snapshot.unread.len() + snapshot.rcv_wnd as usize).and(outcome)
    }
}
