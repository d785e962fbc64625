//! Questions about the host's sockets, as `linux/inet_diag.h` has them.

use std::net::IpAddr;

use linux_raw_sys::netlink::NLM_F_DUMP;
use sidelane_flow::{Flow, Protocol};

use crate::netlink::{Attributes, Request, family, number};

const BY_FAMILY: u16 = 20;
const ANSWER_LEN: usize = 72;

/// Asks for the UDP sockets of an `AF_` family on a port, or for all if that is zero.
pub fn on_port(family: i32, port: u16) -> Request {
    Request::new(BY_FAMILY, NLM_F_DUMP, &question(family as u8, Protocol::Udp, port))
}

/// Asks for the socket that would get a flow's packets, by an interface unless that is zero.
pub fn of_flow(flow: &Flow, interface: u32) -> Request {
    // The kernel takes a UDP flow's ends the other way round.
    let flow = if flow.protocol() == Protocol::Udp { flow.reversed() } else { *flow };
    let mut question = question(family(flow.local().ip()), flow.protocol(), flow.local().port());
    question[10..12].copy_from_slice(&flow.remote().port().to_be_bytes());
    question[44..48].copy_from_slice(&interface.to_ne_bytes());
    for (offset, end) in [(12, flow.local()), (28, flow.remote())] {
        match end.ip() {
            IpAddr::V4(ip) => question[offset..][..4].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => question[offset..][..16].copy_from_slice(&ip.octets()),
        }
    }
    Request::new(BY_FAMILY, 0, &question)
}

fn question(family: u8, protocol: Protocol, port: u16) -> [u8; 56] {
    let mut question = [0; _];
    question[..2].copy_from_slice(&[family, protocol as u8]);
    // In every state, and with any cookie.
    question[4..8].fill(0xff);
    question[48..].fill(0xff);
    question[8..10].copy_from_slice(&port.to_be_bytes());
    question
}

/// The inode of the socket that an answer describes.
pub fn inode(answer: &[u8]) -> Option<u32> {
    number(answer, 68)
}

pub fn attributes(answer: &[u8]) -> Attributes<'_> {
    Attributes::after(ANSWER_LEN, answer)
}
