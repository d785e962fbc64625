//! What the guest's console says of its tests. `init.sh` and the tests write the lines that start with `guest: `.

use std::collections::BTreeSet;
use std::fmt;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Eq, Ord)]
pub enum Verdict {
    #[default]
    Passed,
    /// The guest stopped before the test's turn.
    NotRun,
    /// The guest hung or crashed in the test.
    Unfinished,
    Failed,
}

/// How some tests went.
#[derive(Default)]
pub struct Outcome {
    pub verdict: Verdict,
    /// The modes that their interfaces got.
    modes: BTreeSet<String>,
    time: Duration,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Passed => "passed",
            Verdict::NotRun => "NOT RUN",
            Verdict::Unfinished => "UNFINISHED",
            Verdict::Failed => "FAILED",
        };
        let modes = Vec::from_iter(self.modes.iter().map(String::as_str)).join(", ");
        write!(f, "{modes:16} {:3} s  {verdict}", self.time.as_secs())
    }
}

struct Run {
    test: String,
    started: Instant,
    outcome: Outcome,
}

#[derive(Default)]
pub struct Console(Vec<Run>);

impl Console {
    pub fn read(&mut self, line: &str) {
        // The kernel's messages and the harness's dots may come first on a line.
        let Some((word, rest)) = line.split_once("guest: ").and_then(|(_, news)| news.split_once(' ')) else { return };
        if word == "start" {
            let outcome = Outcome { verdict: Verdict::Unfinished, ..Outcome::default() };
            self.0.push(Run { test: rest.into(), started: Instant::now(), outcome });
        }
        let Some(Run { started, outcome, .. }) = self.0.last_mut() else { return };
        outcome.time = started.elapsed();
        match word {
            "mode" => _ = outcome.modes.insert(rest.into()),
            "status" => outcome.verdict = if rest == "0" { Verdict::Passed } else { Verdict::Failed },
            _ => {}
        }
    }

    /// Of every run of these tests together, with the worst of their verdicts.
    pub fn outcome(&self, tests: &[&str]) -> Outcome {
        let mut all = Outcome::default();
        if !tests.iter().all(|test| self.0.iter().any(|run| run.test == *test)) {
            all.verdict = Verdict::NotRun;
        }
        for Run { outcome, .. } in self.0.iter().filter(|run| tests.contains(&run.test.as_str())) {
            all.verdict = all.verdict.max(outcome.verdict);
            all.modes.extend(outcome.modes.iter().cloned());
            all.time += outcome.time;
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_test_that_ends_with_status_0_has_passed() {
        let mut console = Console::default();
        let lines = ["start good", "mode tc", "status 0", "start bad", "status 101", "start hung"];
        lines.iter().for_each(|line| console.read(&format!("guest: {line}")));
        let verdicts = ["good", "bad", "hung", "late"].map(|test| console.outcome(&[test]).verdict);
        assert_eq!(verdicts, [Verdict::Passed, Verdict::Failed, Verdict::Unfinished, Verdict::NotRun]);
        assert_eq!(console.outcome(&["late", "good"]).verdict, Verdict::NotRun);
        assert!(console.outcome(&["good"]).to_string().starts_with("tc "));
    }
}
