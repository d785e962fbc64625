//! What to measure.

use std::fmt;
use std::time::Duration;

use clap::{ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

/// The longest payload, which fits one frame at an MTU of 1,500 over IPv4 and IPv6.
pub(crate) const MAX_SIZE: usize = 1400;

/// A way to send and receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    /// Blocking kernel sockets
    Kernel,
    /// Non-blocking kernel sockets in a busy loop
    KernelSpin,
    /// The blocking program, unchanged, under `sidelane run --profile latency`
    Shim,
    /// The sockets of `sidelane::net`
    Sockets,
    /// The polled stack of `sidelane::direct`
    Direct,
    /// Raw frames of the same length, through `sidelane::frames`
    Frames,
}

impl Level {
    pub(crate) fn is_kernel(self) -> bool {
        matches!(self, Self::Kernel | Self::KernelSpin)
    }
}

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "`--help` would repeat them")]
pub enum Protocol {
    Tcp,
    Udp,
}

/// What the ends do with the bytes that they receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Payload {
    /// The server echoes them, and the client checks them
    Read,
    /// Neither end looks at more than their length
    Unread,
}

macro_rules! display_as_flag_value {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.to_possible_value().ok_or(fmt::Error)?.get_name())
            }
        }
    )*};
}

display_as_flag_value!(Level, Protocol, Payload);

/// The measurements to make.
#[derive(Clone, Debug, Serialize, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Plan {
    /// The levels to compare, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "kernel,kernel-spin,shim,sockets,direct,frames")]
    pub levels: Vec<Level>,

    /// The protocols, separated by commas
    #[arg(long, value_delimiter = ',', default_value = "tcp,udp")]
    pub protocols: Vec<Protocol>,

    /// Payload sizes from 0 to 1400, separated by commas; TCP sends 1 byte for 0
    #[arg(long, value_name = "BYTES", value_delimiter = ',', default_value = "0,32,256,648,1024,1400")]
    #[arg(value_parser = value_parser!(u16).range(..=MAX_SIZE as i64))]
    pub sizes: Vec<u16>,

    /// What the ends do with the bytes that they receive
    #[arg(long, default_value = "read")]
    pub payload: Payload,

    /// Send at this fixed rate, and count the time by which a message is late; by default, send on each reply
    #[arg(long, value_name = "PER_SECOND", value_parser = value_parser!(u32).range(1..=10_000_000))]
    pub rate: Option<u32>,

    /// How many turns each level gets
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=10_000))]
    pub rounds: u32,

    /// How long each size is measured in each turn
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=600_000))]
    pub millis: u32,
}

impl Plan {
    /// Every turn in order. A round gives each level one, so that a change in the machine's load touches them alike.
    pub(crate) fn turns(&self) -> Vec<Turn> {
        let (levels, protocols) = (ordered(self.levels.iter().copied()), ordered(self.protocols.iter().copied()));
        let levels = |protocol| levels.iter().map(move |&level| Turn { level, protocol, payload: self.payload });
        (0..self.rounds).flat_map(|_| protocols.iter().copied().flat_map(levels)).collect()
    }

    pub(crate) fn bursts(&self, protocol: Protocol) -> Vec<Burst> {
        let least = u16::from(protocol == Protocol::Tcp);
        let sizes = ordered(self.sizes.iter().map(|&size| size.max(least)));
        let duration = Duration::from_millis(self.millis.into());
        sizes.into_iter().map(|size| Burst { size, duration, rate: self.rate }).collect()
    }
}

fn ordered<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// What both ends must agree on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Turn {
    pub level: Level,
    pub protocol: Protocol,
    pub payload: Payload,
}

/// The messages of one size within a turn.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Burst {
    pub size: u16,
    pub duration: Duration,
    pub rate: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan() -> Plan {
        Plan {
            levels: vec![Level::Shim, Level::Kernel, Level::Shim],
            protocols: vec![Protocol::Udp],
            sizes: vec![64, 1, 0],
            payload: Payload::Read,
            rate: None,
            rounds: 2,
            millis: 1,
        }
    }

    #[test]
    fn levels_alternate_and_repeats_count_once() {
        let levels: Vec<Level> = plan().turns().iter().map(|turn| turn.level).collect();
        assert_eq!(levels, [Level::Kernel, Level::Shim, Level::Kernel, Level::Shim]);
    }

    #[test]
    fn only_udp_has_empty_messages() {
        let sizes = |protocol| plan().bursts(protocol).iter().map(|burst| burst.size).collect::<Vec<_>>();
        assert_eq!((sizes(Protocol::Udp), sizes(Protocol::Tcp)), (vec![0, 1, 64], vec![1, 64]));
    }
}
