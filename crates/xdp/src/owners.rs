//! Tells the ingress program which kernel socket a latch stands for.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use sidelane_flow::{Flow, mapped};

use crate::bpf::test_run;
use crate::error::{Doing, Error};

/// An Ethernet header whose EtherType the kernel makes nothing of, and `struct claim`.
const HEADER: [u8; 14] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x88, 0xb5];
const FRAME_LEN: usize = HEADER.len() + 40;

/// Has `program`, which is `sidelane_own`, note the socket that gets the flow's datagrams now.
pub(crate) fn note(program: BorrowedFd<'_>, flow: &Flow, latch: u32) -> Result<(), Error> {
    let (remote, local) = (flow.remote(), flow.local());
    let addresses = match (remote.ip(), local.ip()) {
        (IpAddr::V4(remote), IpAddr::V4(local)) => [remote.octets(), local.octets()].concat(),
        (remote, local) => [mapped(remote).octets(), mapped(local).octets()].concat(),
    };
    let words = [u16::from(local.is_ipv4()), latch as u16].map(u16::to_ne_bytes);
    let ports = [remote.port(), local.port()].map(u16::to_be_bytes);
    let mut frame = [&HEADER[..], words.as_flattened(), &addresses, ports.as_flattened()].concat();
    frame.resize(FRAME_LEN, 0);
    test_run(program, &frame).doing("look a flow's socket up")
}
