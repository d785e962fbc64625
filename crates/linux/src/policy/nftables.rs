//! The tables, chains and rules of nftables, which hold those of iptables-nft too.

use linux_raw_sys::netlink::NLM_F_DUMP;
use rustix::io::{Errno, Result};
use sidelane_policy::{Base, Chain, Hook, Rule, Table, Tool};

use super::expressions;
use super::nfnetlink::{NFTABLES, Nfnetlink, about};
use crate::netlink::{Attributes, Request, name};

// From `linux/netfilter/nf_tables.h`.
const GET_TABLES: u16 = 1;
const GET_CHAINS: u16 = 4;
const GET_RULES: u16 = 7;
pub const DORMANT: u32 = 1;
/// The table goes with its process, and that is not announced.
pub const OWNED: u32 = 2;

/// The tables that have this flag.
pub fn tables(socket: &mut Nfnetlink, flag: u32) -> Result<Vec<Table>> {
    list(socket, GET_TABLES, |family, table| {
        table_of(family, table).filter(|_| table.big_endian(2).unwrap_or(0) & flag != 0)
    })
}

/// The base chains that a socket's packets may meet.
pub fn bases(socket: &mut Nfnetlink) -> Result<Vec<Base>> {
    let dormant = tables(socket, DORMANT)?;
    list(socket, GET_CHAINS, |family, chain| base(family, chain).filter(|base| !dormant.contains(&base.chain.table)))
}

pub fn rules(socket: &mut Nfnetlink, chain: &Chain) -> Result<Vec<Rule>> {
    let parse = |_, rule: Attributes<'_>| Some((rule.array(3), rule.get(4).unwrap_or_default().to_vec()));
    let rules = socket.ask_all(about(GET_RULES, NLM_F_DUMP, &chain.table, &chain.name), parse)?;
    let decode = |(handle, program): (Option<_>, Vec<u8>)| Rule {
        handle: handle.map(u64::from_be_bytes),
        steps: expressions::decode(socket, &chain.table, Attributes::after(0, &program)),
    };
    Ok(rules.into_iter().map(decode).collect())
}

fn list<T>(socket: &mut Nfnetlink, kind: u16, parse: impl Fn(u8, Attributes<'_>) -> Option<T>) -> Result<Vec<T>> {
    match socket.ask_all(Request::new(NFTABLES | kind, NLM_F_DUMP, &[0; 4]), parse) {
        // The kernel has no nftables.
        Err(Errno::INVAL | Errno::OPNOTSUPP) => Ok(Vec::new()),
        listed => listed,
    }
}

fn table_of(family: u8, object: Attributes<'_>) -> Option<Table> {
    Some(Table { tool: Tool::Nftables(family), name: object.name(1)?.into() })
}

fn base(family: u8, chain: Attributes<'_>) -> Option<Base> {
    const DEVICE_NAME: u16 = 1;
    let place = chain.nest(4)?;
    let hook = match (family.into(), place.big_endian(1)?) {
        (libc::NFPROTO_NETDEV, 0) | (libc::NFPROTO_INET, 5) => Hook::Ingress,
        (libc::NFPROTO_NETDEV, 1) => Hook::Egress,
        (libc::NFPROTO_BRIDGE, 3 | 4) => Hook::Bridge,
        (libc::NFPROTO_INET | libc::NFPROTO_IPV4 | libc::NFPROTO_IPV6, number) => Hook::of_ip(number)?,
        _ => return None,
    };
    let one = place.get(3).map(|device| (DEVICE_NAME, device));
    let devices = place.nest(4).into_iter().flat_map(Attributes::all).chain(one);
    // The other kind is a prefix.
    let start = |(kind, device)| [name(device), if kind == DEVICE_NAME { &[0] } else { &[] }].concat();
    Some(Base {
        chain: Chain { table: table_of(family, chain)?, name: chain.name(3)?.into() }.into(),
        hook,
        priority: place.big_endian(2)?.cast_signed(),
        devices: devices.map(start).collect(),
        is_nat: chain.name(7) == Some(b"nat"),
        drops: chain.big_endian(5) != Some(libc::NF_ACCEPT.cast_unsigned()),
    })
}
