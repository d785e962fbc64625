//! The report as text.

use std::fmt;

use super::figures::{Report, are_peers};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Half round trips in ns, {}. Jitter is p99 - min; ratios are of p50.\n", self.method())?;
        let headings = ["min", "p50", "p99", "p99.9", "max", "jitter", "/kernel", "/frames", "bypassed"];
        let headings: String = headings.iter().map(|heading| format!(" {heading:>8}")).collect();
        write!(f, "    bytes  level      {headings}")?;
        for peers in self.rows.chunk_by(are_peers) {
            writeln!(f)?;
            for row in peers {
                write!(f, "{} {:5}  {:11}", row.protocol, row.size, row.level)?;
                let times = row.nanoseconds;
                for nanos in [times.min, times.p50, times.p99, times.p99_9, times.max, times.jitter] {
                    write!(f, " {nanos:8}")?;
                }
                for ratio in [row.to_kernel, row.to_frames] {
                    write!(f, " {:>8}", ratio.map_or("-".into(), |ratio| format!("{ratio:.2}")))?;
                }
                write!(f, " {:7.1}%", row.bypassed * 100.0)?;
                for (count, fate) in [(row.lost, "lost"), (row.unsent, "unsent")] {
                    if count > 0 {
                        write!(f, "  {count} {fate}")?;
                    }
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}
