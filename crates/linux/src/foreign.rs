//! Descriptors that come from other processes, and who is at the other end of a Unix socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use libc::SOL_SOCKET;
use linux_raw_sys::net::{SO_PEERCRED, SO_PEERGROUPS};

use crate::sockopt::{Opt, SO_LINGER};

/// How long a close that may block is waited for. One that does not block takes microseconds.
const CLOSE_PATIENCE: Duration = Duration::from_millis(5);

/// The most supplementary groups that are looked at.
const GROUPS: usize = 4096;

/// A descriptor that another process passed. Dropping it never blocks for long, though the last close of a socket
/// with `SO_LINGER` does, and so may any close of a file.
#[derive(Debug)]
pub struct Foreign(Option<OwnedFd>);

impl From<OwnedFd> for Foreign {
    fn from(fd: OwnedFd) -> Self {
        Self(Some(fd))
    }
}

impl AsFd for Foreign {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("it is taken only when dropped").as_fd()
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        let Some(fd) = self.0.take() else { return };
        if !matches!(SO_LINGER.read(fd.as_fd()), Ok([0, _] | [_, 0])) {
            drop_aside(fd);
        }
    }
}

/// Drops descriptors on a thread of their own. It waits a moment, so that as a rule their owner's close is the last.
pub fn drop_aside(descriptors: impl Send + 'static) {
    let (done, finished) = mpsc::channel::<()>();
    if thread::Builder::new().name("sidelane-drop".into()).spawn(move || drop((descriptors, done))).is_ok() {
        let _ = finished.recv_timeout(CLOSE_PATIENCE);
    }
}

/// The process that connected a Unix socket, as it was then.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// Its id, unless it is outside our PID namespace.
    pub process: Option<u32>,
    /// Its effective user.
    pub user: u32,
    /// Its effective group and its supplementary ones.
    pub groups: Vec<u32>,
}

impl Credentials {
    /// The process, the user and the group at the other end of `fd`, for a caller that needs no more.
    pub fn ids_of_peer(fd: BorrowedFd<'_>) -> io::Result<[u32; 3]> {
        Ok(Opt::<[u32; 3]>::new("SO_PEERCRED", SOL_SOCKET, SO_PEERCRED).read(fd)?)
    }

    /// Those of the other end of `fd`.
    pub fn of_peer(fd: BorrowedFd<'_>) -> io::Result<Self> {
        let [process, user, group] = Self::ids_of_peer(fd)?;
        let mut others = [0u32; GROUPS];
        let length = Opt::new("SO_PEERGROUPS", SOL_SOCKET, SO_PEERGROUPS).exchange(fd, &mut others).unwrap_or(0);
        let groups = [&[group], &others[..length / size_of::<u32>()]].concat();
        Ok(Self { process: (process != 0).then_some(process), user, groups })
    }
}
