//! The sums of a stats file, as `--summary` prints them.

use std::fmt;

use sidelane_flow::Reason;

use crate::Counters;

/// What a process has bypassed, and why the rest was not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Totals {
    /// The sums.
    pub counters: Counters,
    /// How many sockets were ever promoted.
    pub promoted: u64,
    /// How many never were, or left their lane for good, by reason, the commonest first.
    pub in_kernel: Vec<(Reason, u64)>,
    /// What is known beside each of those reasons.
    pub details: Vec<String>,
}

impl fmt::Display for Totals {
    /// One line for what was bypassed, and one for each reason.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count: u64, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let traffic = |packets, bytes| format!("{} and {}", counted(packets, "packet"), counted(bytes, "byte"));
        let Counters { packets_in, packets_out, bytes_in, bytes_out, retransmits, drops, promotions } = self.counters;
        write!(f, "{} accelerated", counted(self.promoted, "socket"))?;
        if self.promoted > 0 {
            write!(f, ": {} in, {} out", traffic(packets_in, bytes_in), traffic(packets_out, bytes_out))?;
            write!(f, "; retransmits {retransmits}, drops {drops}, promotions {promotions}")?;
        }
        for ((reason, count), detail) in self.in_kernel.iter().zip(&self.details) {
            write!(f, "\n{} in the kernel ({reason:?}): {}", counted(*count, "socket"), reason.explain(detail))?;
        }
        Ok(())
    }
}
