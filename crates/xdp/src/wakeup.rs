//! Wakes the reader of a mapped ring without an interrupt.
//!
//! A BPF ring buffer wakes its sleepers from an interrupt that the CPU sends to itself, which costs a virtual machine
//! microseconds. A socket wakes them at once. So the ingress program rings the bell silently, and passes the packet that
//! it has copied to a packet socket, under an EtherType that no protocol takes. The sleeper's `poll` then looks at all of
//! its descriptors again, and finds the bell.
//!
//! A packet socket can send on any interface, so the client gets only an epoll set that has it. The set asks for
//! `EPOLLPRI`, which every wake-up names and the socket never has. So there is nothing to read or to reset. The kernel wakes
//! nobody for a full socket, so the agent empties it, and the program sends no more than there is room for.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::thread::{self, JoinHandle};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, SKF_AD_IFINDEX, SKF_AD_MARK, SKF_AD_OFF};
use rustix::event::epoll::{self, EventData, EventFlags};
use sidelane_ring::Control;
use sidelane_ring::shared::{Atomics, Shared};
use socket2::{Domain, SockFilter, Socket, Type};

use crate::error::{Doing, Error};
use crate::sockopt;

/// The packets that a socket holds from one [`Wakeup::tend`] to the next.
const ROOM: u32 = 8192;
/// How many CPUs may have seen room at once.
const SLACK: u32 = 64;
const OPENING: &str = "open a wake-up socket";

/// A frame of a packet socket's ring, with no room for data.
#[repr(C, align(64))]
struct Frame {
    /// Zero while it is free.
    status: AtomicUsize,
}

struct Frames([Frame; ROOM as usize]);

// SAFETY: it has only atomics.
unsafe impl Atomics for Frames {}

/// The packet socket and its ring.
type Open = (Socket, Shared<Frames>);

/// A lane's means to be woken quickly. Dropping it blocks for some milliseconds.
pub(crate) struct Wakeup {
    /// For the client.
    pub set: OwnedFd,
    ring: Shared<Control>,
    /// Opening the socket waits for a grace period.
    opener: Option<JoinHandle<Result<Open, Error>>>,
    open: Option<Open>,
    /// How many packets it has had.
    taken: u32,
    /// How many had been sent at the last look, unless it has been suspended since.
    due: Option<u32>,
    /// How many had been sent when the reader was last woken from here.
    made_up: u32,
}

impl Wakeup {
    /// A lane has a socket if its `number` is that of a bit in a mark. Where none can be had, the bell does all.
    pub fn new(ring: BorrowedFd<'_>, interface: u32, number: u32) -> Result<Self, Error> {
        let (set, ring) = (sidelane_ring::new_epoll().doing(OPENING)?, Shared::<Control>::map(ring, 0, "the ring")?);
        let opener = 1u32.checked_shl(number).and_then(|mark| {
            ring.wakeups.interface.store(interface, Release);
            ring.wakeups.mark.store(mark, Release);
            let set = set.try_clone().ok()?;
            thread::Builder::new().name("sidelane-wakeup".into()).spawn(move || open(set, interface, mark)).ok()
        });
        Ok(Self { set, ring, opener, open: None, taken: 0, due: None, made_up: 0 })
    }

    /// Makes room for more packets. Returns false if some that were sent before the last call have not come.
    pub fn tend(&mut self) -> bool {
        if let Some(opener) = self.opener.take_if(|opener| opener.is_finished()) {
            self.open = opener.join().ok().and_then(Result::ok);
        }
        let (Some((_, frames)), words) = (&self.open, &self.ring.wakeups) else { return true };
        let next = (0..ROOM).map(|step| &frames.0[(self.taken.wrapping_add(step) % ROOM) as usize]);
        let count = next.take_while(|frame| frame.status.swap(0, AcqRel) != 0).count();
        self.taken = self.taken.wrapping_add(count as u32);
        match self.due {
            None => {
                words.sent.store(self.taken, Release);
                self.made_up = self.taken;
            }
            Some(due) if (self.taken.wrapping_sub(due) as i32) < 0 => return false,
            Some(_) => {}
        }
        self.due = Some(words.sent.load(Acquire));
        words.limit.store(self.taken.wrapping_add(ROOM - SLACK), Release);
        true
    }

    /// Leaves the waking to the bell until the next [`Wakeup::tend`], and makes up for a packet that may have been lost.
    /// Call it again for one that a program was about to send.
    pub fn suspend(&mut self) {
        let (Some((socket, _)), words) = (&self.open, &self.ring.wakeups) else { return };
        words.limit.store(self.taken.wrapping_sub(ROOM), Release);
        self.due = None;
        if std::mem::replace(&mut self.made_up, words.sent.load(Acquire)) == self.made_up {
            return;
        }
        // The socket is always writable. Changing an entry that is there cannot fail.
        for events in [EventFlags::OUT, EventFlags::PRI] {
            let _ = epoll::modify(&self.set, socket, EventData::new_u64(0), events);
        }
    }
}

fn open(set: OwnedFd, interface: u32, mark: u32) -> Result<Open, Error> {
    // It is bound to no interface, which would give it an error by going down.
    let protocol = i32::from((libc::ETH_P_8021AD as u16).to_be());
    let socket = Socket::new(Domain::PACKET, Type::RAW, Some(protocol.into())).doing(OPENING)?;
    let load = |what: i32| SockFilter::new((BPF_LD | BPF_ABS) as u16, 0, 0, (SKF_AD_OFF + what) as u32);
    let skip_unless = |test: u32, value, skip| SockFilter::new((BPF_JMP | test) as u16, 0, skip, value);
    let keep = |bytes| SockFilter::new(BPF_RET as u16, 0, 0, bytes);
    let (is_marked, is_here) = (skip_unless(BPF_JSET, mark, 3), skip_unless(BPF_JEQ, interface, 1));
    let filter = [load(SKF_AD_MARK), is_marked, load(SKF_AD_IFINDEX), is_here, keep(1), keep(0)];
    socket.attach_filter(&filter).doing(OPENING)?;
    let page = rustix::param::page_size() as u32;
    let request = libc::tpacket_req {
        tp_block_size: page,
        tp_block_nr: size_of::<Frames>() as u32 / page,
        tp_frame_size: size_of::<Frame>() as u32,
        tp_frame_nr: ROOM,
    };
    sockopt::set(socket.as_fd(), libc::SOL_PACKET, libc::PACKET_RX_RING, &request).doing(OPENING)?;
    let frames = Shared::map(socket.as_fd(), 0, "a wake-up socket")?;
    epoll::add(set, &socket, EventData::new_u64(0), EventFlags::PRI).doing(OPENING)?;
    Ok((socket, frames))
}
