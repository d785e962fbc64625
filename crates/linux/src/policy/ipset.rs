//! ipsets. Like the sets of nftables, they are asked for one key at a time.

use linux_raw_sys::netlink::{NLA_F_NET_BYTEORDER, NLM_F_ACK};
use rustix::io::Errno;
use sidelane_policy::{Element, End, Field, Set, Test, Value, Verdict};

use super::nfnetlink::Nfnetlink;
use crate::netlink::{Request, text};

// From `linux/netfilter/ipset/ip_set.h`.
const TEST: u16 = 0x60b;
const HEADER: u16 = 0x60c;
const BY_INDEX: u16 = 0x60f;
const SETNAME: u16 = 2;
const TYPENAME: u16 = 3;
const FAMILY: u16 = 5;
const DATA: u16 = 7;
const INDEX: u16 = 11;
const ADDRESSES: [u16; 2] = [1, 20];
const PORT: u16 = 4;
const PROTO: u16 = 7;
const BIG_ENDIAN: u16 = NLA_F_NET_BYTEORDER as u16;

/// `--match-set` with the set at `index`, which takes the parts of its key from these `ends` of a packet.
pub fn membership(socket: &mut Nfnetlink, index: u16, ends: &[End], address_len: usize) -> Option<Test> {
    let by_index = request(BY_INDEX, 0).with(INDEX | BIG_ENDIAN, &index.to_be_bytes());
    let name = socket.ask(by_index, |answer| answer.name(SETNAME).map(<[u8]>::to_vec)).ok()?;
    let header = request(HEADER, 0).with_name(SETNAME, &name);
    let (kind, [family]) =
        socket.ask(header, |answer| Some((text(answer.get(TYPENAME)?), answer.array(FAMILY)?))).ok()?;
    let of_packet = if address_len == 4 { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 };
    if ![libc::NFPROTO_UNSPEC, of_packet].contains(&family.into()) || ends.len() < parts(&kind).count() {
        return Some(Test::NEVER);
    }
    let mut key = Vec::new();
    for (part, end) in parts(&kind).zip(ends) {
        match part {
            "ip" | "net" => key.push(Field::address(*end, address_len)),
            "port" => key.extend([Field::Protocol, Field::port(*end)]),
            _ => return None,
        }
    }
    let len = parts(&kind).map(|part| if part == "port" { 8 } else { address_len }).sum();
    let key = Value::Joined(key.into_iter().map(Value::Field).collect(), len);
    Some(Test::Member(Set::Ipset { name, kind, address_len }.into(), key, false))
}

/// Tests a key that [`membership`] has laid out.
pub fn element(socket: &mut Nfnetlink, name: &[u8], kind: &str, address_len: usize, mut key: &[u8]) -> Element {
    let (mut addresses, version) = (ADDRESSES.into_iter(), if address_len == 4 { 1 } else { 2 });
    let add = |data: Request, part| match (part, key.split_off(..if part == "port" { 8 } else { address_len })) {
        ("port", Some(&[protocol, _, _, _, high, low, ..])) => {
            let data = data.with(PORT | BIG_ENDIAN, &[high, low]);
            if kind.starts_with("hash") { data.with(PROTO, &[protocol]) } else { data }
        }
        (_, address) => {
            data.nest(addresses.next().unwrap_or(0), |ip| ip.with(version | BIG_ENDIAN, address.unwrap_or_default()))
        }
    };
    let test = request(TEST, NLM_F_ACK).with_name(SETNAME, name).nest(DATA, |data| parts(kind).fold(data, add));
    match socket.ask_all(test, |_, _| Some(())) {
        Ok(_) => Element::Present(Verdict::Continue),
        Err(Errno::NODATA) => Element::Absent,
        Err(_) => Element::Unknown,
    }
}

fn parts(kind: &str) -> impl Iterator<Item = &str> {
    kind.split([':', ',']).skip(1)
}

fn request(kind: u16, flags: u32) -> Request {
    const VERSION: u8 = 7;
    Request::new(kind, flags, &[libc::AF_INET as u8, 0, 0, 0]).with(1, &[VERSION])
}
