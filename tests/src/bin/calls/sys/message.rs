//! `sendmsg`, `recvmsg` and their batched forms.

use std::ffi::c_int;
use std::io::{IoSlice, IoSliceMut};
use std::{fmt, ptr};

use libc::{cmsghdr, mmsghdr, msghdr};
use socket2::SockAddr;

use super::socket::with_address;
use super::{Fd, Plain, count};
use crate::transcript::{Address, Bytes, Outcome};

const HEADER: usize = size_of::<cmsghdr>();
const WORD: usize = size_of::<usize>();

/// The level, the type and the data of a control message.
pub type Control = (c_int, c_int, Bytes);

pub struct Message {
    len: usize,
    parts: Vec<Bytes>,
    flags: c_int,
    from: Option<Address>,
    pub control: Vec<Control>,
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { len, parts, flags, from, control } = self;
        write!(f, "{len} in {parts:?}, flags {flags:#x}, from {from:?}, control {control:?}")
    }
}

fn encode((level, kind, data): &Control) -> Vec<u8> {
    let mut bytes =
        [&(HEADER + data.0.len()).to_ne_bytes()[..], &level.to_ne_bytes(), &kind.to_ne_bytes(), &data.0].concat();
    bytes.resize(bytes.len().next_multiple_of(WORD), 0);
    bytes
}

fn decode(mut bytes: &[u8]) -> Vec<Control> {
    let mut all = Vec::new();
    while bytes.len() >= HEADER {
        let len = usize::from_ne_bytes(bytes[..WORD].try_into().unwrap());
        let int = |at: usize| c_int::from_ne_bytes(bytes[at..at + 4].try_into().unwrap());
        all.push((int(WORD), int(WORD + 4), Bytes(bytes[HEADER..len].to_vec())));
        bytes = bytes.get(len.next_multiple_of(WORD)..).unwrap_or_default();
    }
    all
}

fn header(parts: *const libc::iovec, len: usize, to: Option<&SockAddr>) -> msghdr {
    let mut header = msghdr::zeroed();
    (header.msg_iov, header.msg_iovlen) = (parts.cast_mut(), len);
    if let Some(to) = to {
        (header.msg_name, header.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.len());
    }
    header
}

impl Fd {
    pub fn sendmsg(self, parts: &[&[u8]], to: Option<Address>, control: &[Control], flags: c_int) -> Outcome<usize> {
        let parts: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut control: Vec<u8> = control.iter().flat_map(encode).collect();
        let to = to.map(|to| SockAddr::from(to.0));
        let mut header = header(parts.as_ptr().cast(), parts.len(), to.as_ref());
        if !control.is_empty() {
            (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control.len());
        }
        // SAFETY: all that the header points to is alive.
        count(unsafe { libc::sendmsg(self.0, &header, flags) })
    }

    /// Receives into buffers of the given lengths, with `room` bytes for control messages.
    pub fn recvmsg(self, lens: &[usize], room: usize, flags: c_int) -> Outcome<Message> {
        let mut parts: Vec<_> = lens.iter().map(|&len| Bytes(vec![b'.'; len])).collect();
        let mut slices: Vec<_> = parts.iter_mut().map(|part| IoSliceMut::new(&mut part.0)).collect();
        let mut control = vec![0u8; room];
        let mut header = header(slices.as_mut_ptr().cast(), lens.len(), None);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), room);
        // Left over from an earlier call, as in a program that reuses its header.
        header.msg_flags = libc::MSG_EOR;
        // SAFETY: all that the header points to is alive, and there is room for an address.
        let (len, from) = with_address(|from, from_len| unsafe {
            (header.msg_name, header.msg_namelen) = (from.cast(), *from_len);
            let result = count(libc::recvmsg(self.0, &mut header, flags));
            *from_len = header.msg_namelen;
            result
        })?;
        Ok(Message { len, parts, flags: header.msg_flags, from, control: decode(&control[..header.msg_controllen]) })
    }

    /// Returns the length of each message that was sent.
    pub fn sendmmsg(self, messages: &[(&[u8], Option<Address>)], flags: c_int) -> Outcome<Vec<u32>> {
        let held: Vec<_> = messages.iter().map(|(bytes, to)| (IoSlice::new(bytes), to.map(|to| to.0.into()))).collect();
        let headers = held.iter().map(|(part, to)| header(ptr::from_ref(part).cast(), 1, to.as_ref()));
        let mut batch: Vec<_> = headers.map(|msg_hdr| mmsghdr { msg_hdr, msg_len: 0 }).collect();
        // SAFETY: all that the headers point to is alive.
        let sent = count(unsafe { libc::sendmmsg(self.0, batch.as_mut_ptr(), batch.len() as u32, flags) })?;
        Ok(batch[..sent].iter().map(|message| message.msg_len).collect())
    }

    /// Receives one message into each buffer of the given lengths. Returns the bytes and the flags of each.
    /// Gives each message's bytes, its flags, and the length of its control messages.
    pub fn recvmmsg(self, lens: &[usize], flags: c_int) -> Outcome<Vec<(Bytes, c_int, usize)>> {
        let mut controls = vec![[0u64; 16]; lens.len()];
        let mut buffers: Vec<_> = lens.iter().map(|&len| vec![0; len]).collect();
        let mut parts: Vec<_> = buffers.iter_mut().map(|buffer| IoSliceMut::new(buffer)).collect();
        let headers = parts.iter_mut().map(|part| header(ptr::from_mut(part).cast(), 1, None));
        let mut batch: Vec<_> = headers.map(|msg_hdr| mmsghdr { msg_hdr, msg_len: 0 }).collect();
        for (mmsghdr { msg_hdr, .. }, control) in batch.iter_mut().zip(&mut controls) {
            (msg_hdr.msg_control, msg_hdr.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(control));
        }
        // SAFETY: all that the headers point to is alive.
        let got =
            count(unsafe { libc::recvmmsg(self.0, batch.as_mut_ptr(), lens.len() as u32, flags, ptr::null_mut()) })?;
        let messages = buffers.into_iter().zip(batch).take(got);
        let describe = |(buffer, got): (_, mmsghdr)| {
            (Bytes::first(buffer, got.msg_len as usize), got.msg_hdr.msg_flags, got.msg_hdr.msg_controllen)
        };
        Ok(messages.map(describe).collect())
    }

    /// Sends `passed` over this Unix socket.
    pub fn send_fd(self, passed: Fd) -> Outcome<usize> {
        let rights = (libc::SOL_SOCKET, libc::SCM_RIGHTS, Bytes(passed.0.to_ne_bytes().into()));
        self.sendmsg(&[b"!"], None, &[rights], 0)
    }

    pub fn recv_fd(self) -> Fd {
        let (_, _, data) = self.recvmsg(&[1], 64, 0).unwrap().control.remove(0);
        Fd(c_int::from_ne_bytes(data.0.try_into().unwrap()))
    }
}
