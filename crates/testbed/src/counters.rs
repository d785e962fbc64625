//! The kernel's own account of what it carried, which is the only proof of a bypass.

use std::collections::HashMap;
use std::{fs, io};

/// One host's counters at one moment.
#[derive(Clone, Debug)]
pub struct Counters(HashMap<String, u64>);

impl Counters {
    /// Reads those of the calling thread's namespace, and of `interface` in it.
    pub fn read(interface: &str) -> io::Result<Self> {
        let read = |name| fs::read_to_string(format!("/proc/thread-self/net/{name}"));
        let mut all = HashMap::new();
        // A line of names, then a line of values, each led by the protocol.
        let tables = read("snmp")? + &read("netstat")?;
        let mut lines = tables.lines().filter_map(|line| line.split_once(':'));
        while let (Some((protocol, names)), Some((_, values))) = (lines.next(), lines.next()) {
            let pairs = names.split_whitespace().zip(values.split_whitespace());
            all.extend(pairs.filter_map(|(name, value)| Some((format!("{protocol}{name}"), value.parse().ok()?))));
        }
        all.extend(read("snmp6")?.lines().filter_map(|line| {
            let (name, value) = line.split_once(char::is_whitespace)?;
            Some((name.to_owned(), value.trim().parse().ok()?))
        }));
        let devices = read("dev")?;
        let row = devices.lines().find_map(|line| line.trim_start().strip_prefix(interface)?.strip_prefix(':'));
        let row = row.ok_or_else(|| io::Error::other(format!("there is no interface {interface}")))?;
        let row: Vec<u64> =
            row.split_whitespace().map(str::parse).collect::<Result<_, _>>().map_err(io::Error::other)?;
        let columns = [("LinkInBytes", 0), ("LinkInFrames", 1), ("LinkOutBytes", 8), ("LinkOutFrames", 9)];
        all.extend(columns.map(|(name, column)| (name.to_owned(), row[column])));
        Ok(Self(all))
    }

    /// A counter by the name that `nstat` gives it, such as `TcpRetransSegs`, or one of the interface's: `LinkInBytes`,
    /// `LinkInFrames`, `LinkOutBytes` and `LinkOutFrames`.
    #[track_caller]
    pub fn get(&self, name: &str) -> u64 {
        *self.0.get(name).unwrap_or_else(|| panic!("the kernel has no counter {name}"))
    }

    /// The TCP segments and UDP datagrams that the kernel's stack has received.
    pub fn kernel_packets(&self) -> u64 {
        self.get("TcpInSegs") + self.get("UdpInDatagrams") + self.get("Udp6InDatagrams")
    }

    /// The frames put on the link, by whatever path.
    pub fn frames_sent(&self) -> u64 {
        self.get("LinkOutFrames")
    }
}
