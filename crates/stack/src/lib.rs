//! TCP, UDP and framing: frames and time in, frames out. Only the interface so far.
#![allow(missing_docs, unused_variables)]
use sidelane_flow::{Ending, Flow, Options, Path, Reason, Snapshot, Time};
use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;
pub trait Wire {
    fn transmit(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool;
}
pub const MAX_FRAME: usize = 2048;
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksums {
    Finished,
    MaybeUnfinished,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("truncated")]
    Truncated,
}
pub fn parse(frame: &[u8], checksums: Checksums) -> Result<Packet<'_>, Malformed> {
    todo!()
}
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub payload: &'a [u8],
}
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    pub flow: Flow,
    pub ip: &'a [u8],
    pub body: Body<'a>,
}
#[derive(Clone, Copy, Debug)]
pub enum Body<'a> {
    Tcp(Segment<'a>),
    Udp(&'a [u8]),
    IcmpError,
}
pub struct Datagrams;
impl Datagrams {
    pub fn new(flow: Flow, path: &Path, options: &Options) -> Self {
        todo!()
    }
    pub fn max_payload(&self) -> usize {
        todo!()
    }
    pub fn send(&mut self, parts: &[IoSlice<'_>], wire: &mut impl Wire) -> bool {
        todo!()
    }
}
pub fn udp_packet(flow: Flow, payload: &[u8]) -> Vec<u8> {
    todo!()
}
pub struct Connection;
impl Connection {
    pub fn adopt(flow: Flow, path: &Path, snapshot: &Snapshot, options: &Options, now: Time) -> Result<Self, Reason> {
        todo!()
    }
    pub fn export(self, now: Time, wire: &mut impl Wire) -> Snapshot {
        todo!()
    }
    pub fn input(&mut self, segment: &Segment<'_>, now: Time, wire: &mut impl Wire) {
        todo!()
    }
    pub fn input_into(&mut self, segment: &Segment<'_>, buffer: &mut [u8], now: Time, wire: &mut impl Wire) -> usize {
        todo!()
    }
    pub fn recv(&mut self, parts: &mut [IoSliceMut<'_>], peek: bool) -> usize {
        todo!()
    }
    pub fn recv_with(&mut self, take: impl FnOnce(&[u8]) -> usize) -> usize {
        todo!()
    }
    pub fn send(&mut self, parts: &[IoSlice<'_>], more: bool, now: Time, wire: &mut impl Wire) -> usize {
        todo!()
    }
    pub fn poll(&mut self, now: Time, wire: &mut impl Wire) -> Time {
        todo!()
    }
    pub fn wants_poll(&self) -> bool {
        todo!()
    }
    pub fn set_options(&mut self, options: &Options) {
        todo!()
    }
    pub fn quick_ack(&mut self) {
        todo!()
    }
    pub fn unread(&self) -> usize {
        todo!()
    }
    pub fn queued(&self) -> usize {
        todo!()
    }
    pub fn unsent(&self) -> usize {
        todo!()
    }
    pub fn writable(&self) -> bool {
        todo!()
    }
    pub fn ending(&self) -> Ending {
        todo!()
    }
    pub fn trouble(&self) -> Option<Trouble> {
        todo!()
    }
    pub fn info(&self) -> Info {
        todo!()
    }
    pub fn reset(&mut self, wire: &mut impl Wire) {
        todo!()
    }
}
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Loss,
    TimedOut,
}
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Info {
    pub round_trip: Duration,
    pub round_trip_variance: Duration,
    pub timeout: Duration,
    pub congestion_window: u32,
    pub mss: u16,
    pub snd_wnd: u32,
    pub unacknowledged: u32,
    pub retransmits: u32,
    pub segments_in: u64,
    pub segments_out: u64,
    pub bytes_acked: u64,
    pub bytes_received: u64,
}
