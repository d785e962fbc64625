//! Findings, and how they are shown.

use std::fmt::{self, Display};

use serde::Serialize;

/// The text is folded to this width, except for a fix, which is to be copied whole.
const WIDTH: usize = 100;
const INDENT: usize = 24;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// A fact that is neither good nor bad, or could not be read.
    Note,
    /// It costs latency.
    Advice,
    /// It prevents acceleration.
    Problem,
}

/// One thing that is looked at.
#[derive(Clone, Copy)]
pub struct Check {
    pub name: &'static str,
    pub why: &'static str,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub found: String,
    pub why: &'static str,
    pub fix: Option<String>,
}

impl Check {
    pub fn ok(self, found: impl Display) -> Finding {
        self.finding(Level::Ok, found, None)
    }

    pub fn note(self, found: impl Display) -> Finding {
        self.finding(Level::Note, found, None)
    }

    pub fn advice(self, found: impl Display, fix: impl Display) -> Finding {
        self.finding(Level::Advice, found, Some(fix.to_string()))
    }

    pub fn problem(self, found: impl Display, fix: impl Display) -> Finding {
        self.finding(Level::Problem, found, Some(fix.to_string()))
    }

    fn finding(self, level: Level, found: impl Display, fix: Option<String>) -> Finding {
        Finding { check: self.name, level, found: found.to_string(), why: self.why, fix }
    }
}

#[derive(Serialize)]
pub struct Section {
    pub subject: &'static str,
    pub interface: Option<String>,
    pub findings: Vec<Finding>,
}

impl Section {
    fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }
}

#[derive(Serialize)]
pub struct Report {
    /// Whether the host and at least one interface are free of problems.
    pub ready: bool,
    sections: Vec<Section>,
}

impl Report {
    pub fn new(host: Vec<Finding>, interfaces: Vec<Section>, tuning: Vec<Finding>) -> Self {
        let section = |subject, findings| Section { subject, interface: None, findings };
        let (host, is_sound) = (section("host", host), |section: &Section| section.count(Level::Problem) == 0);
        let ready = is_sound(&host) && interfaces.iter().any(is_sound);
        Self { ready, sections: [host].into_iter().chain(interfaces).chain([section("tuning", tuning)]).collect() }
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Section { subject, interface, findings } in &self.sections {
            match interface {
                Some(name) => writeln!(f, "{subject} {name}")?,
                None => writeln!(f, "{subject}")?,
            }
            findings.iter().try_for_each(|finding| finding.fmt(f))?;
            writeln!(f)?;
        }
        let count = |level| self.sections.iter().map(|section| section.count(level)).sum();
        let verdict = if self.ready { "Flows can be accelerated" } else { "Flows cannot be accelerated" };
        let (problems, advice) = (counted(count(Level::Problem), "problem"), counted(count(Level::Advice), "piece"));
        writeln!(f, "{verdict}: {problems}, {advice} of advice.")
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Advice => "advice",
            Level::Problem => "PROBLEM",
        };
        writeln!(f, "  {level:<9}{:<13}{}", self.check, folded(&self.found, INDENT))?;
        let Some(fix) = &self.fix else { return Ok(()) };
        writeln!(f, "{:INDENT$}why: {}", "", folded(self.why, INDENT + 5))?;
        writeln!(f, "{:INDENT$}fix: {fix}", "")
    }
}

/// Folds text that starts at column `indent`.
fn folded(text: &str, indent: usize) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if indent + line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(word.into()),
        }
    }
    lines.join(&format!("\n{:indent$}", ""))
}

/// A number with its noun, such as `1 queue` or `8 queues`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
