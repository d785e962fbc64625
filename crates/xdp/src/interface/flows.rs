//! Which packets an interface gives to which lanes.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Release, SeqCst};

use sidelane_flow::{Flow, Protocol, Timestamps};
use sidelane_ring::Class;

use super::{COPYING, Interface, Slot};
use crate::error::{Doing, Error};
use crate::steering::{CONTESTED, MUTED, NOTED, RAW, Route, STAMPED};

impl Interface {
    /// A latch that nothing else uses, holding 1 if `closed` and else 0.
    pub fn new_latch(&mut self, closed: bool) -> Result<u32, Error> {
        let latch = self.latches.take().ok_or(Error::NoLatch)?;
        let copies = &self.programs.board.copies[latch as usize];
        [&copies.pending, &copies.filtered].iter().for_each(|count| count.store(0, Release));
        self.programs.board.latches[latch as usize].store(closed.into(), Release);
        Ok(latch)
    }

    /// Gives up a latch that no steered flow uses any more.
    pub fn free_latch(&mut self, latch: u32) {
        self.latches.free(latch);
    }

    /// Sends a flow's arriving packets to a lane. A TCP flow is muted too: what the kernel sends on it is dropped.
    pub fn steer(&mut self, flow: &Flow, lane: u32, latch: u32) -> Result<(), Error> {
        self.steer_stamping(flow, lane, latch, Timestamps::default())
    }

    /// As [`Interface::steer`], with the times of arrival that these `stamps` need.
    pub fn steer_stamping(&mut self, flow: &Flow, lane: u32, latch: u32, stamps: Timestamps) -> Result<(), Error> {
        let flags = (u16::from(flow.protocol() == Protocol::Tcp) * MUTED) | self.flags_for(stamps)?;
        self.enter(flow, lane, latch, flags)
    }

    fn flags_for(&mut self, stamps: Timestamps) -> Result<u16, Error> {
        let needs_skb = stamps.hardware && self.programs.bound().is_none();
        needs_skb.then(|| self.programs.filters.expect_notes()).transpose()?;
        Ok((u16::from(stamps.need_clock()) * STAMPED) | (u16::from(stamps.hardware) * NOTED))
    }

    /// Notes the socket that gets a UDP flow's datagrams now as the owner of `latch`.
    pub fn note_owner(&self, flow: &Flow, latch: u32) -> Result<(), Error> {
        self.programs.note_owner(flow, self.device.index, latch)
    }

    /// As [`Interface::steer_stamping`], for only those datagrams that the kernel would give to the latch's owner.
    pub fn steer_contested(&mut self, flow: &Flow, lane: u32, latch: u32, stamps: Timestamps) -> Result<(), Error> {
        let flags = CONTESTED | self.flags_for(stamps)?;
        self.enter(flow, lane, latch, flags)
    }

    /// Copies of the descriptors by which [`Groups`](crate::Groups) reach a lane: its ring, its bell and the board.
    pub fn inlet(&self, lane: u32) -> Result<[OwnedFd; 3], Error> {
        let Some(Slot::Open(open, _)) = self.slots.get(lane as usize) else { return Err(Error::Unknown("lane", lane)) };
        let copy = |fd: &OwnedFd| fd.try_clone().doing(COPYING);
        Ok([copy(&open.ring.maps[0])?, copy(&open.ring.maps[1])?, copy(&self.programs.board_fd)?])
    }

    /// The count that changes when the host joins a group, and when the agent says that its routes have changed.
    pub fn changes(&self) -> u32 {
        self.programs.board.changes.load(SeqCst)
    }

    /// Says so.
    pub fn count_change(&self) {
        self.programs.board.changes.fetch_add(1, SeqCst);
    }

    /// Sends a lane the packets for a local address and port, unless their flow is steered. `port` has the unspecified
    /// address and port 0 as its peer. If `raw`, the latch is not heeded and the kernel gets none of them.
    pub fn steer_port(&mut self, port: &Flow, lane: u32, latch: u32, raw: bool) -> Result<(), Error> {
        self.programs.filters.expect_ports()?;
        self.enter(port, lane, latch, if raw { RAW } else { 0 })
    }

    /// Sends a lane the frames of a class until it closes. Returns false if another lane has that class.
    pub fn capture(&mut self, class: Class, lane: u32) -> Result<bool, Error> {
        self.check_open(lane)?;
        self.programs.filters.claim(class, lane)
    }

    fn check_open(&self, lane: u32) -> Result<(), Error> {
        match self.slots.get(lane as usize) {
            Some(Slot::Open(..)) => Ok(()),
            _ => Err(Error::Unknown("lane", lane)),
        }
    }

    fn enter(&mut self, flow: &Flow, lane: u32, latch: u32, flags: u16) -> Result<(), Error> {
        self.check_open(lane)?;
        if !self.latches.is_taken(latch) {
            return Err(Error::Unknown("latch", latch));
        }
        let mac = self.device.mac()?;
        let route = Route { latch: latch as u16, lane: lane as u16, flags, mac };
        self.programs.steering.edit(flow, |_| Some(route))
    }

    /// Lets the kernel send on a flow that stays steered.
    pub fn unmute(&mut self, flow: &Flow) {
        // Only a lack of memory fails this, and then the mute ends with the steering.
        let _ = self
            .programs
            .steering
            .edit(flow, |route| route.map(|route| Route { flags: route.flags & !MUTED, ..route }));
    }

    /// Leaves a flow to the kernel, and unmutes it if that is still to do.
    pub fn unsteer(&mut self, flow: &Flow) {
        // Removing an entry that is there cannot fail.
        let _ = self.programs.steering.edit(flow, |_| None);
    }
}
