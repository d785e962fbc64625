//! Keeps a connection to an echo server busy both ways at once, and checks every byte.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::LazyLock;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{PATIENCE, random_bytes};

/// The stream repeats at a prime, so that no piece fits where a buffer's size could misplace it.
const PERIOD: usize = 1_000_003;
static STREAM: LazyLock<Vec<u8>> = LazyLock::new(|| random_bytes(PERIOD));

/// Up to `most` bytes of the stream from `position` on.
fn piece(position: usize, most: usize) -> &'static [u8] {
    let rest = &STREAM[position % PERIOD..];
    &rest[..most.min(rest.len())]
}

/// Writes pieces of random sizes, with up to `window` bytes on their way, for as long as `more` says so when told how
/// many have come back. Then reads the rest, and returns their number.
///
/// An early end of the stream is [`ErrorKind::UnexpectedEof`]. A wrong byte, or a stall, is a panic.
#[track_caller]
pub fn duplex(mut stream: &TcpStream, window: usize, mut more: impl FnMut(usize) -> bool) -> io::Result<usize> {
    let (mut rng, mut buffer) = (Rng::with_seed(window as u64), vec![0; 1 << 16]);
    let (mut written, mut read, mut is_writing) = (0, 0, true);
    stream.set_nonblocking(true)?;
    loop {
        is_writing = is_writing && more(read);
        if !is_writing && read == written {
            return stream.set_nonblocking(false).map(|()| read);
        }
        let room = if is_writing { window - (written - read) } else { 0 };
        let wanted = if room > 0 { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let (mut fds, patience) = ([PollFd::new(stream, wanted)], Timespec::try_from(PATIENCE).unwrap());
        let ready = rustix::io::retry_on_intr(|| poll(&mut fds, Some(&patience)))?;
        assert!(ready > 0, "stalled with {read} of {written} bytes back");
        match stream.read(&mut buffer[..piece(read, 1 << 16).len()]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(length) => {
                assert!(read + length <= written, "more came back than was sent");
                assert!(buffer[..length] == *piece(read, length), "wrong bytes came back after {read}");
                read += length;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        let longest = 1 << rng.u32(4..=14);
        match stream.write(piece(written, rng.usize(1..=longest).min(room))) {
            Ok(length) => written += length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
}
