//! The AF_XDP driver of sidelane: UMEMs, sockets and BPF programs.
#![allow(missing_docs, unused_variables)]

use std::os::fd::OwnedFd;

use sidelane_flow::{Flow, Reason};
use sidelane_ring::{Grant, Mode};

/// What sort of link an interface is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// One end of a veth pair.
    Veth,
    /// Any other Ethernet device.
    Nic,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the interface has no lane left")]
    NoLane,
}

impl Error {
    pub fn reason(&self) -> Reason {
        Reason::TooManyLanes
    }
}

/// What [`Interface::tend`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Every queue has frames to receive into.
    Sound,
    /// A queue has lost its frames for good: the interface must be attached anew.
    Starved,
}

pub struct Interface(());

impl Interface {
    pub fn attach(index: u32, name: &str, kind: Kind) -> Result<Self, Error> {
        Err(Error::NoLane)
    }
    pub fn mode(&self) -> Mode {
        unimplemented!()
    }
    pub fn queues(&self) -> u32 {
        unimplemented!()
    }
    pub fn steers_udp(&self) -> bool {
        unimplemented!()
    }
    pub fn open_lane(&mut self) -> Result<(Grant, Vec<OwnedFd>), Error> {
        unimplemented!()
    }
    /// Does not block. Unsteer the lane's flows first.
    pub fn close_lane(&mut self, number: u32) {
        unimplemented!()
    }
    pub fn new_latch(&mut self, closed: bool) -> Result<u32, Error> {
        unimplemented!()
    }
    pub fn free_latch(&mut self, latch: u32) {
        unimplemented!()
    }
    pub fn steer(&mut self, flow: &Flow, lane: u32, latch: u32) -> Result<(), Error> {
        unimplemented!()
    }
    pub fn unmute(&mut self, flow: &Flow) {
        unimplemented!()
    }
    pub fn unsteer(&mut self, flow: &Flow) {
        unimplemented!()
    }
    /// Tops up starving fill rings. Call it about every 100 ms; it makes no system call while all is well.
    pub fn tend(&mut self) -> Health {
        unimplemented!()
    }
}
