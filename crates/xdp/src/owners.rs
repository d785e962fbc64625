//! Tells the ingress program which kernel socket a latch stands for.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use sidelane_flow::{Flow, mapped};

use crate::bpf::{INERT_HEADER, test_run};
use crate::error::{Doing, Error};

/// With `struct claim`.
const FRAME_LEN: usize = INERT_HEADER.len() + 40;

/// Has `program`, which is `sidelane_own`, note the socket that gets the flow's datagrams now.
pub(crate) fn note(program: BorrowedFd<'_>, flow: &Flow, interface: u32, latch: u32) -> Result<(), Error> {
    let (remote, local) = (flow.remote(), flow.local());
    let addresses = match (remote.ip(), local.ip()) {
        (IpAddr::V4(remote), IpAddr::V4(local)) => [remote.octets(), local.octets()].concat(),
        (remote, local) => [mapped(remote).octets(), mapped(local).octets()].concat(),
    };
    let words = [u16::from(local.is_ipv4()), latch as u16].map(u16::to_ne_bytes);
    let ports = [remote.port(), local.port()].map(u16::to_be_bytes);
    let mut frame = [&INERT_HEADER[..], words.as_flattened(), &addresses, ports.as_flattened()].concat();
    frame.resize(FRAME_LEN, 0);
    test_run(program, &frame, interface).doing("look a flow's socket up")
}
