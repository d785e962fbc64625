//! The sets and maps of nftables. They are asked for one key at a time and never listed, so their size costs nothing.

use std::sync::Arc;

use rustix::io::Errno;
use sidelane_policy::{Element, Set, Table, Verdict};

use super::nfnetlink::{Nfnetlink, about, verdict};
use crate::netlink::{Attributes, Request};

// From `linux/netfilter/nf_tables.h`.
const GET_SET: u16 = 10;
const SET_FLAGS: u16 = 3;
const SET_KEY_LEN: u16 = 5;
const SET_OBJ_TYPE: u16 = 15;
const GET_ELEMENTS: u16 = 13;
const ELEMENTS: u16 = 3;
const ELEM_KEY: u16 = 1;
const ELEM_DATA: u16 = 2;
const ELEM_FLAGS: u16 = 3;
const ELEM_EXPR: u16 = 7;
const ELEM_EXPRESSIONS: u16 = 11;
const CATCHALL: u32 = 2;

/// What a rule needs to know of a set.
pub struct Outline {
    pub set: Arc<Set>,
    pub key_len: usize,
    /// The type of the objects that it maps to, if it does.
    pub objects: Option<u32>,
}

pub fn outline(socket: &mut Nfnetlink, table: &Table, name: &[u8]) -> Option<Outline> {
    let parse = |set: Attributes<'_>| {
        let traits = (libc::NFT_SET_CONSTANT | libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL).cast_unsigned();
        let is_constant = set.big_endian(SET_FLAGS).unwrap_or(0) & traits == libc::NFT_SET_CONSTANT.cast_unsigned();
        Some(Outline {
            set: Set::Nftables { table: table.clone(), name: name.into(), is_constant }.into(),
            key_len: set.big_endian(SET_KEY_LEN)? as usize,
            objects: set.big_endian(SET_OBJ_TYPE),
        })
    };
    socket.ask(about(GET_SET, 0, table, name), parse).ok()
}

pub fn element(socket: &mut Nfnetlink, table: &Table, name: &[u8], key: &[u8]) -> Element {
    let mut ask = |which: &dyn Fn(Request) -> Request| {
        let request = about(GET_ELEMENTS, 0, table, name).nest(ELEMENTS, |list| list.nest(1, which));
        socket.ask(request, |answer| parse(answer.nest(ELEMENTS)?.nest(1)?, table))
    };
    let mut found = ask(&|element| element.nest(ELEM_KEY, |data| data.with(1, key)));
    if found == Err(Errno::NOENT) {
        found = ask(&|element| element.with(ELEM_FLAGS, &CATCHALL.to_be_bytes()));
    }
    found.unwrap_or_else(|errno| if errno == Errno::NOENT { Element::Absent } else { Element::Unknown })
}

fn parse(element: Attributes<'_>, table: &Table) -> Option<Element> {
    let several = element.nest(ELEM_EXPRESSIONS).into_iter().flat_map(Attributes::nests);
    let only_counts = |expression: Attributes<'_>| matches!(expression.name(1), Some(b"counter" | b"last"));
    if !element.nest(ELEM_EXPR).into_iter().chain(several).all(only_counts) {
        return Some(Element::Unknown);
    }
    match element.nest(ELEM_DATA).filter(|data| data.get(1).is_none()) {
        Some(data) => verdict(data, table).map(Element::Present),
        None => Some(Element::Present(Verdict::Continue)),
    }
}
