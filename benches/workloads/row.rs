//! Contenders taking turns at one kind of work, and the table of their ratios.

use sidelane_benches::median;

use crate::rig::{Rig, Setup};

/// Takes one turn at each call.
pub type Player = Box<dyn FnMut() -> Turn>;

/// A name, and how to get ready.
pub type Contender = (&'static str, fn(&'static Setup) -> Player);

/// Contenders that keep their servers from turn to turn: the kernel, and then each name with its profiles.
macro_rules! contenders {
    ($work:expr) => {
        $crate::row::contenders!($work, "auto, server only" => $crate::rig::AUTO_SERVER)
    };
    ($work:expr, $($name:literal => $profiles:expr),+) => {
        &[
            ("kernel", |setup| $work($crate::rig::Rig::new(setup, $crate::rig::KERNEL))),
            $(($name, |setup| $work($crate::rig::Rig::new(setup, $profiles)))),+
        ]
    };
}

/// Contenders that begin each turn anew, since what they left running would spin.
macro_rules! afresh {
    ($setup:ident: $($name:literal => $turn:expr),+ $(,)?) => {
        &[$(($name, |$setup| Box::new(move || $turn))),+]
    };
}

pub(crate) use {afresh, contenders};

pub struct Row {
    pub name: &'static str,
    pub about: &'static str,
    /// The others are compared with the first.
    pub contenders: &'static [Contender],
}

#[derive(clap::Args)]
pub struct Schedule {
    /// How many turns each contender gets after each start
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How often the servers are started anew; one process of a server can be several percent faster than the next
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    starts: u32,
    /// Enter the first contender twice, to show what ratio chance alone gives
    #[arg(long)]
    control: bool,
}

/// What one turn measured.
pub struct Turn {
    /// Each with a heading that gives its unit.
    pub figures: Vec<(&'static str, f64)>,
    /// The share bypassed, at whichever accelerated end had less.
    pub bypassed: f64,
}

impl Turn {
    pub fn of_requests(rate: f64, p99_micros: f64, bypassed: f64) -> Self {
        Self { figures: vec![("requests/s", rate), ("p99 µs", p99_micros)], bypassed }
    }

    /// Takes a `turn`, and adds how busy the client's core was meanwhile. Near 100% a plain client is the limit.
    pub fn with_client_load(rig: &Rig, turn: impl FnOnce(&Rig) -> Self) -> Self {
        let ticks = || {
            let (all, label) = (std::fs::read_to_string("/proc/stat"), format!("cpu{} ", rig.network.client.cpu()));
            let line =
                all.expect("reading /proc/stat").lines().find_map(|line| Some(line.strip_prefix(&label)?.to_owned()));
            let ticks = Vec::from_iter(line.expect("the core is listed").split(' ').flat_map(str::parse::<f64>));
            // The fourth is idle, and the eighth was stolen from a virtual machine.
            (ticks[3], ticks[..7].iter().sum::<f64>())
        };
        let (before, mut turn, after) = (ticks(), turn(rig), ticks());
        turn.figures.push(("client busy, %", 100.0 - 100.0 * (after.0 - before.0) / (after.1 - before.1)));
        turn
    }

    fn figure(&self, heading: &str) -> Option<f64> {
        self.figures.iter().find(|(name, _)| *name == heading).map(|(_, value)| *value)
    }
}

impl Row {
    pub fn run(&self, setup: &'static Setup, schedule: &Schedule) {
        println!("\n{}: {}", self.name, self.about);
        let control = schedule.control.then_some(("the first again", self.contenders[0].1));
        let contenders = Vec::from_iter(self.contenders.iter().copied().chain(control));
        let mut rounds: Vec<Vec<Turn>> = Vec::new();
        for _ in 0..schedule.starts {
            let mut players = in_turns(rounds.len(), contenders.iter(), |(_, prepare)| prepare(setup));
            for _ in 0..schedule.rounds {
                rounds.push(in_turns(rounds.len(), players.iter_mut(), |player| player()));
            }
        }

        let mut headings = Vec::new();
        for (heading, _) in rounds[0].iter().flat_map(|turn| &turn.figures) {
            if !headings.contains(heading) {
                headings.push(*heading);
            }
        }
        let titles: String = headings.iter().map(|heading| format!("{heading:>20}")).collect();
        println!("  {:20}{titles}{:>10}", "", "bypassed");
        for (index, (name, _)) in contenders.iter().enumerate() {
            let cells: String =
                headings.iter().map(|heading| format!("{:>20}", cell(&rounds, index, heading))).collect();
            let bypassed = median(rounds.iter().map(|round| round[index].bypassed)).unwrap_or_default();
            let bypassed = if bypassed.is_nan() { "-".into() } else { format!("{:.1}%", bypassed * 100.0) };
            println!("  {name:20}{cells}{bypassed:>10}");
        }
    }
}

/// Every other `round` goes backwards, so that a drift in the machine's speed favours none.
fn in_turns<P, T>(round: usize, players: impl DoubleEndedIterator<Item = P>, turn: impl FnMut(P) -> T) -> Vec<T> {
    match round % 2 {
        0 => players.map(turn).collect(),
        _ => Vec::from_iter(players.rev().map(turn)).into_iter().rev().collect(),
    }
}

/// The median figure, and the median of its ratios within each round, which a change in the machine's load spares.
fn cell(rounds: &[Vec<Turn>], contender: usize, heading: &str) -> String {
    let Some(value) = median(rounds.iter().filter_map(|round| round[contender].figure(heading))) else {
        return "-".into();
    };
    let ratio = |round: &Vec<Turn>| Some(round[contender].figure(heading)? / round[0].figure(heading)?);
    let decimals = if value.abs() < 1000.0 { 2 } else { 0 };
    match median(rounds.iter().filter_map(ratio)) {
        Some(ratio) if contender > 0 && ratio.is_finite() => format!("{value:.decimals$} ({ratio:.2}x)"),
        _ => format!("{value:.decimals$}"),
    }
}

/// The first number after `label` in a program's output.
#[track_caller]
pub fn number_after(output: &str, label: &str) -> f64 {
    let is_part = |sign: char| sign.is_ascii_digit() || sign == '.';
    let rest = output.split_once(label).map(|(_, rest)| rest.trim_start());
    let number = rest.and_then(|rest| rest.split(|sign| !is_part(sign)).next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no number follows `{label}` in: {output}"))
}

pub fn p99(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    *values.get(values.len() * 99 / 100).expect("something was timed")
}
