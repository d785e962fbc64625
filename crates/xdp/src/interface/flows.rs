//! Which packets an interface gives to which lanes.

use std::sync::atomic::Ordering::Release;

use sidelane_flow::{Flow, Protocol, group_address};
use sidelane_ring::Class;

use super::{Interface, Slot};
use crate::error::Error;
use crate::steering::{CONTESTED, Diverter, MUTED, RAW, Route, STAMPED};

impl Interface {
    /// A latch that nothing else uses, holding 1 if `closed` and else 0.
    pub fn new_latch(&mut self, closed: bool) -> Result<u32, Error> {
        let latch = self.latches.take().ok_or(Error::NoLatch)?;
        self.programs.board.latches[latch as usize].store(closed.into(), Release);
        Ok(latch)
    }

    /// Gives up a latch that no steered flow uses any more.
    pub fn free_latch(&mut self, latch: u32) {
        self.latches.free(latch);
    }

    /// Sends a flow's arriving packets to a lane. A TCP flow is muted too: what the kernel sends on it is dropped.
    pub fn steer(&mut self, flow: &Flow, lane: u32, latch: u32) -> Result<(), Error> {
        self.steer_stamping(flow, lane, latch, false)
    }

    /// As [`Interface::steer`]. If `stamped`, each frame has its time of arrival in place of its destination address.
    pub fn steer_stamping(&mut self, flow: &Flow, lane: u32, latch: u32, stamped: bool) -> Result<(), Error> {
        let muted = flow.protocol() == Protocol::Tcp;
        self.enter(flow, lane, latch, (u16::from(muted) * MUTED) | (u16::from(stamped) * STAMPED))
    }

    /// Notes the socket that gets a UDP flow's datagrams now as the owner of `latch`.
    pub fn note_owner(&self, flow: &Flow, latch: u32) -> Result<(), Error> {
        self.programs.note_owner(flow, latch)
    }

    /// As [`Interface::steer_stamping`], for only those datagrams that the kernel would give to the latch's owner.
    pub fn steer_contested(&mut self, flow: &Flow, lane: u32, latch: u32, stamped: bool) -> Result<(), Error> {
        self.enter(flow, lane, latch, CONTESTED | (u16::from(stamped) * STAMPED))
    }

    /// The means to send its steered flows to the kernel.
    pub fn diverter(&self) -> Diverter {
        Diverter(self.programs.steering.clone())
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
        let mac = group_address(flow.local().ip()).map_or_else(|| self.device.mac(), Ok)?;
        let route = Route { latch: latch as u16, lane: lane as u16, flags, mac };
        self.programs.steering.edit(flow, |_| Some(route))
    }

    /// Lets the kernel send on a flow that stays steered.
    pub fn unmute(&mut self, flow: &Flow) {
        // Only a lack of memory fails this, and then the mute ends with the steering.
        let _ = self.programs.steering.edit(flow, |route| route.map(|route| Route { flags: 0, ..route }));
    }

    /// Leaves a flow to the kernel, and unmutes it if that is still to do.
    pub fn unsteer(&mut self, flow: &Flow) {
        // Removing an entry that is there cannot fail.
        let _ = self.programs.steering.edit(flow, |_| None);
    }
}
