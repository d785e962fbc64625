//! What the requests to nftables and ipset have in common.

use rustix::io::{Errno, Result};
use sidelane_policy::{Chain, Table, Tool, Verdict};

use crate::netlink::{Attributes, Netlink, Request};

/// The high byte of nftables' message types.
pub const NFTABLES: u16 = 0xa00;

/// A socket for requests. A kernel without netfilter refuses each.
pub struct Nfnetlink(Option<Netlink>);

impl Nfnetlink {
    pub fn open() -> Result<Self> {
        Netlink::open_optional(rustix::net::netlink::NETFILTER, &[]).map(Self)
    }

    /// What `parse` makes of the answers, from the family and the attributes of each.
    pub fn ask_all<T>(&mut self, request: Request, parse: impl Fn(u8, Attributes<'_>) -> Option<T>) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        let note =
            |body: &[u8]| answers.extend(body.first().and_then(|family| parse(*family, Attributes::after(4, body))));
        self.0.as_mut().ok_or(Errno::OPNOTSUPP)?.ask_all(request, note).map(|()| answers)
    }

    pub fn ask<T>(&mut self, request: Request, parse: impl Fn(Attributes<'_>) -> Option<T>) -> Result<T> {
        self.ask_all(request, |_, attributes| parse(attributes))?.pop().ok_or(Errno::BADMSG)
    }
}

/// A request about a chain or a set of nftables. All of them have the table's name first, and this name second.
pub fn about(kind: u16, flags: u32, table: &Table, name: &[u8]) -> Request {
    let family = if let Tool::Nftables(family) = table.tool { family } else { 0 };
    Request::new(NFTABLES | kind, flags, &[family, 0, 0, 0]).with_name(1, &table.name).with_name(2, name)
}

/// The verdict in an `NFTA_DATA` nest, if it is one that is known.
pub fn verdict(data: Attributes<'_>, table: &Table) -> Option<Verdict> {
    let verdict = data.nest(2)?;
    let chain = || Some(Chain { table: table.clone(), name: verdict.name(2)?.into() }.into());
    match verdict.big_endian(1)?.cast_signed() {
        libc::NF_DROP => Some(Verdict::Drop),
        libc::NF_ACCEPT => Some(Verdict::Accept),
        libc::NFT_CONTINUE | libc::NFT_BREAK => Some(Verdict::Continue),
        libc::NFT_JUMP => chain().map(Verdict::Jump),
        libc::NFT_GOTO => chain().map(Verdict::Goto),
        libc::NFT_RETURN => Some(Verdict::Return),
        _ => None,
    }
}
