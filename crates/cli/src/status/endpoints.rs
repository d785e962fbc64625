//! The addresses of this namespace's sockets. A promoted socket stays in the kernel's tables, frozen.

use std::collections::HashMap;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::path::Path;

/// A socket's own address, and its peer's if it is connected.
pub type Ends = (SocketAddr, Option<SocketAddr>);

/// The bound sockets, by inode, and whether each listens.
pub struct Endpoints(HashMap<u64, (Ends, bool)>);

impl Endpoints {
    pub fn read() -> Self {
        // A kernel without IPv6 lacks two of these.
        let table = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
        Self(["tcp", "tcp6", "udp", "udp6"].map(table).iter().flat_map(|table| table.lines()).filter_map(row).collect())
    }

    pub fn get(&self, inode: u64) -> Option<Ends> {
        self.0.get(&inode).map(|(ends, _)| *ends)
    }

    pub fn listens(&self, inode: u64) -> bool {
        self.0.get(&inode).is_some_and(|(_, listens)| *listens)
    }
}

/// The inode of the socket that is `fd` in the process with this folder in `/proc`.
pub fn inode(folder: &Path, fd: RawFd) -> Option<u64> {
    let target = fs::read_link(folder.join(format!("fd/{fd}"))).ok()?;
    target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
}

fn row(line: &str) -> Option<(u64, (Ends, bool))> {
    let mut columns = line.split_whitespace().skip(1);
    let (local, peer) = (address(columns.next()?)?, address(columns.next()?)?);
    let listens = columns.next()? == "0A";
    Some((columns.nth(5)?.parse().ok()?, ((local, Some(peer).filter(|peer| peer.port() != 0)), listens)))
}

/// The kernel prints an address as 32-bit words in the host's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(words.get(at * 8..at * 8 + 8)?, 16).ok()?.to_ne_bytes());
    let ip = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(<[u8; 16]>::try_from([word(0)?, word(1)?, word(2)?, word(3)?].as_flattened()).ok()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn addresses_of_both_families_are_read() {
        for (text, expected) in [
            ("020012C6:1B58", "198.18.0.2:7000"),
            ("180000FD000000000000000002000000:0050", "[fd00:18::2]:80"),
            ("0000000000000000FFFF0000020012C6:0050", "198.18.0.2:80"),
        ] {
            assert_eq!(address(text), Some(expected.parse().unwrap()));
        }
        assert_eq!(address("local_address"), None);
    }
}
