//! Messages with file descriptors over a Unix stream socket.
//!
//! On the wire a message is its length and its number of descriptors, as two little-endian `u32`, and then its
//! postcard encoding. The descriptors ride on its first bytes. No call blocks except those that take a timeout.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest message. A snapshot holds both of a connection's queues.
pub const MAX_MESSAGE: usize = 256 << 20;
/// The most descriptors in one message.
pub const MAX_FDS: usize = 8 * FDS_PER_CALL;

/// The kernel takes 253 in one call.
const FDS_PER_CALL: usize = 250;
const HEADER: usize = 8;
const SMALL_READ: usize = 4096;

/// Why a channel failed. After any of these but [`Error::Descriptors`] and [`Error::TimedOut`] it is useless.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The other side hung up.
    #[error("the other side hung up")]
    Closed,
    /// The other side did not answer in time.
    #[error("the other side did not answer in time")]
    TimedOut,
    /// A message was too large or could not be decoded.
    #[error("a message was too large or malformed")]
    Malformed,
    /// A whole message was dropped, because its descriptors did not fit under the limit on open files.
    #[error("a message's descriptors did not fit under the limit on open files")]
    Descriptors,
    /// A system call failed.
    #[error("{0}")]
    Io(Errno),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        if matches!(errno, Errno::PIPE | Errno::CONNRESET) { Self::Closed } else { Self::Io(errno) }
    }
}

/// A message that the socket has not taken whole.
struct Outgoing {
    bytes: Vec<u8>,
    sent: usize,
    fds: Vec<OwnedFd>,
}

/// One end of a conversation.
pub struct Channel<F = OwnedFd> {
    socket: F,
    outgoing: VecDeque<Outgoing>,
    incoming: Vec<u8>,
    fds: VecDeque<OwnedFd>,
    lost_fds: bool,
}

impl<F: AsFd> AsFd for Channel<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<F: AsFd> Channel<F> {
    /// Wraps a connected Unix stream socket, blocking or not.
    pub fn new(socket: F) -> Self {
        Self { socket, outgoing: VecDeque::new(), incoming: Vec::new(), fds: VecDeque::new(), lost_fds: false }
    }

    /// Sends what the socket takes now, and queues the rest for [`Channel::flush`].
    pub fn send(&mut self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        let mut bytes = postcard::to_extend(message, vec![0; HEADER]).map_err(|_| Error::Malformed)?;
        let length = bytes.len() - HEADER;
        if length > MAX_MESSAGE || fds.len() > MAX_FDS {
            return Err(Error::Malformed);
        }
        bytes[..4].copy_from_slice(&(length as u32).to_le_bytes());
        bytes[4..HEADER].copy_from_slice(&(fds.len() as u32).to_le_bytes());
        let (sent, passed) = if self.outgoing.is_empty() { write(self.socket.as_fd(), &bytes, fds)? } else { (0, 0) };
        if sent < bytes.len() {
            let copies = fds[passed..].iter().map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 3));
            self.outgoing.push_back(Outgoing { bytes, sent, fds: copies.collect::<Result<_, _>>()? });
        }
        Ok(())
    }

    /// Sends what is queued, as far as the socket takes it. Returns whether all is sent.
    pub fn flush(&mut self) -> Result<bool, Error> {
        while let Some(message) = self.outgoing.front_mut() {
            let fds: Vec<_> = message.fds.iter().map(AsFd::as_fd).collect();
            let (sent, passed) = write(self.socket.as_fd(), &message.bytes[message.sent..], &fds)?;
            message.sent += sent;
            message.fds.drain(..passed);
            if message.sent < message.bytes.len() {
                return Ok(false);
            }
            self.outgoing.pop_front();
        }
        Ok(true)
    }

    /// Whether the other side has hung up, at this very moment. What it sent first may still be unread.
    pub fn has_hung_up(&self) -> bool {
        poll(&mut [PollFd::new(&self.socket, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
    }

    /// How many bytes wait for [`Channel::flush`].
    pub fn backlog(&self) -> usize {
        self.outgoing.iter().map(|message| message.bytes.len() - message.sent).sum()
    }

    /// The next message, if it has arrived whole. Further ones may be buffered: call until it gives `None`.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Option<(M, Vec<OwnedFd>)>, Error> {
        loop {
            let (length, fds) = match self.incoming.first_chunk::<HEADER>() {
                Some(&[a, b, c, d, e, f, g, h]) => {
                    (u32::from_le_bytes([a, b, c, d]) as usize, u32::from_le_bytes([e, f, g, h]) as usize)
                }
                None => (0, 0),
            };
            if length > MAX_MESSAGE || fds > MAX_FDS || self.fds.len() > MAX_FDS + FDS_PER_CALL {
                return Err(Error::Malformed);
            }
            let end = HEADER + length;
            if self.incoming.len() >= end {
                return self.take(end, fds).map(Some);
            }
            // Memory grows with what has arrived, not with what a header claims.
            let wanted = (end - self.incoming.len()).min(self.incoming.len()).max(SMALL_READ);
            if !self.read(wanted)? {
                return Ok(None);
            }
        }
    }

    /// Sends what is queued and waits for the next message.
    pub fn wait<M: DeserializeOwned>(&mut self, timeout: Duration) -> Result<(M, Vec<OwnedFd>), Error> {
        let deadline = Instant::now() + timeout;
        loop {
            let flushed = self.flush()?;
            if let Some(message) = self.receive()? {
                return Ok(message);
            }
            self.sleep(if flushed { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT }, deadline)?;
        }
    }

    fn sleep(&self, events: PollFlags, deadline: Instant) -> Result<(), Error> {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        match poll(&mut [PollFd::new(&self.socket, events)], left.as_ref()) {
            Ok(0) => Err(Error::TimedOut),
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn take<M: DeserializeOwned>(&mut self, end: usize, fds: usize) -> Result<(M, Vec<OwnedFd>), Error> {
        let message = postcard::from_bytes(&self.incoming[HEADER..end]).map_err(|_| Error::Malformed)?;
        self.incoming.drain(..end);
        self.incoming.shrink_to(4 * SMALL_READ);
        if fds > self.fds.len() {
            self.fds.clear();
            return Err(if std::mem::take(&mut self.lost_fds) { Error::Descriptors } else { Error::Malformed });
        }
        Ok((message, self.fds.drain(..fds).collect()))
    }

    /// Returns whether anything arrived.
    fn read(&mut self, most: usize) -> Result<bool, Error> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FDS_PER_CALL), ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let start = self.incoming.len();
        self.incoming.resize(start + most, 0);
        let mut parts = [IoSliceMut::new(&mut self.incoming[start..])];
        let result = recvmsg(&self.socket, &mut parts, &mut control, RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        self.incoming.truncate(start + result.as_ref().map_or(0, |received| received.bytes));
        match result {
            Ok(received) if received.bytes == 0 => Err(Error::Closed),
            Ok(received) => {
                self.lost_fds |= received.flags.contains(ReturnFlags::CTRUNC);
                for message in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(fds) = message {
                        self.fds.extend(fds);
                    }
                }
                Ok(true)
            }
            Err(Errno::AGAIN) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

/// Writes until the socket is full. Returns how many bytes and descriptors it took.
fn write(socket: BorrowedFd<'_>, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Result<(usize, usize), Error> {
    let (mut sent, mut passed) = (0, 0);
    while sent < bytes.len() {
        let batch = &fds[passed..fds.len().min(passed + FDS_PER_CALL)];
        // Each batch of descriptors needs a byte to ride on, and the header has enough for them all.
        let end = if passed + batch.len() < fds.len() { sent + 1 } else { bytes.len() };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(FDS_PER_CALL))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !batch.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(batch));
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match sendmsg(socket, &[IoSlice::new(&bytes[sent..end])], &mut control, flags) {
            Ok(count) => (sent, passed) = (sent + count, passed + batch.len()),
            Err(Errno::AGAIN) => break,
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok((sent, passed))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn pair() -> (Channel<UnixStream>, Channel<UnixStream>) {
        let (a, b) = UnixStream::pair().unwrap();
        (Channel::new(a), Channel::new(b))
    }

    #[test]
    fn large_messages_and_many_descriptors_arrive_whole_and_in_order() {
        let (mut a, mut b) = pair();
        let file = std::fs::File::open("/dev/null").unwrap();
        let sent = [("x".repeat(3_000_000), 1), ("second".into(), 260), (String::new(), 0)];
        for (text, fds) in &sent {
            a.send(text, &vec![file.as_fd(); *fds]).unwrap();
        }
        assert!(a.backlog() > 0);
        let mut received = Vec::new();
        while received.len() < sent.len() {
            a.flush().unwrap();
            received.extend(b.receive::<String>().unwrap().map(|(text, fds)| (text, fds.len())));
        }
        assert!(received == sent);
        assert_eq!(a.backlog(), 0);
    }

    #[test]
    fn silence_and_hanging_up_are_errors() {
        let (mut a, b) = pair();
        assert_eq!(a.wait::<u8>(Duration::from_millis(5)).unwrap_err(), Error::TimedOut);
        drop(b);
        assert_eq!(a.wait::<u8>(Duration::from_secs(5)).unwrap_err(), Error::Closed);
    }

    #[test]
    fn a_header_that_lies_is_refused() {
        for bytes in [&[255, 255, 255, 255, 0, 0, 0, 0][..], &[1, 0, 0, 0, 1, 0, 0, 0, 7]] {
            let (mut a, mut b) = pair();
            a.socket.write_all(bytes).unwrap();
            assert_eq!(b.receive::<u8>().unwrap_err(), Error::Malformed);
        }
    }
}
