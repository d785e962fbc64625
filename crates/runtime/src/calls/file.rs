//! `sendfile` on a connection in a lane.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;

use rustix::fs::SeekFrom;
use sidelane_flow::Protocol;

use super::stream::write_stream;
use crate::entry::{Entry, Stop, detour, enter};
use crate::os::sys;
use crate::state::socket::Socket;

/// It is on the stack, which in some threads is small.
const CHUNK: usize = 16 << 10;

/// Sends up to `count` bytes of `file` from `offset`, or else from its own position, and moves whichever it was.
pub fn send_file(socket: &Arc<Socket>, file: RawFd, offset: Option<&mut i64>, count: usize) -> Result<usize, Stop> {
    if let Entry::Kernel(visit) = enter(socket) {
        return Err(Stop::Kernel(visit));
    }
    let file = sys::borrow(file);
    let start = match &offset {
        Some(offset) => u64::try_from(**offset).ok(),
        None => rustix::fs::tell(file).ok(),
    };
    // Whatever is odd about the call, the kernel has the right errno for it.
    let Some(start) = start.filter(|_| socket.protocol() == Protocol::Tcp) else {
        return Err(Stop::Kernel(detour(socket, "sendfile")));
    };
    let mut buffer = [MaybeUninit::uninit(); CHUNK];
    let mut done = 0;
    while done < count {
        let room = CHUNK.min(count - done);
        let bytes = match rustix::io::pread(file, &mut buffer[..room], start + done as u64) {
            Ok((bytes, _)) if !bytes.is_empty() => bytes,
            Err(_) if done == 0 => return Err(Stop::Kernel(detour(socket, "sendfile"))),
            _ => break,
        };
        let sent = match write_stream(socket, &[IoSlice::new(bytes)], 0, done > 0) {
            Err(stop) if done == 0 => return Err(stop),
            outcome => outcome.unwrap_or(0),
        };
        done += sent;
        if sent < room {
            break;
        }
    }
    match offset {
        Some(offset) => *offset += done as i64,
        None => _ = rustix::fs::seek(file, SeekFrom::Start(start + done as u64)),
    }
    Ok(done)
}
