//! Progress on standard error: a bar on a terminal, and a line for each turn in a log.

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

const WIDTH: usize = 24;
const CLEAR: &str = "\r\x1b[K";

pub(crate) struct Progress {
    done: usize,
    total: usize,
    started: Instant,
    is_terminal: bool,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        Self { done: 0, total, started: Instant::now(), is_terminal: io::stderr().is_terminal() }
    }

    pub fn begin(&mut self, turn: &str) {
        let Self { done, total, .. } = *self;
        if total == 1 {
            return;
        }
        let count = format!("{}/{total} {turn}", done + 1);
        let text = if self.is_terminal {
            let left = (self.started.elapsed() * (total - done) as u32).checked_div(done as u32);
            let left = left.map(|left| format!(", {} s left", left.as_secs() + 1)).unwrap_or_default();
            format!("{CLEAR}[{:WIDTH$}] {count}{left}", "#".repeat(WIDTH * done / total))
        } else {
            format!("{count}\n")
        };
        let _ = io::stderr().write_all(text.as_bytes());
        self.done += 1;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal {
            let _ = io::stderr().write_all(CLEAR.as_bytes());
        }
    }
}
