//! Contenders taking turns at one kind of work, and the table of their ratios.

use crate::rig::Setup;

/// A name, and how to take one turn.
pub type Contender = (&'static str, fn(&Setup) -> Turn);

pub struct Row {
    pub name: &'static str,
    pub about: &'static str,
    /// The others are compared with the first.
    pub contenders: &'static [Contender],
}

/// What one turn measured.
pub struct Turn {
    /// Each with a heading that gives its unit.
    pub figures: Vec<(&'static str, f64)>,
    /// The share bypassed, at whichever accelerated end had less.
    pub bypassed: f64,
}

impl Turn {
    fn figure(&self, heading: &str) -> Option<f64> {
        self.figures.iter().find(|(name, _)| *name == heading).map(|(_, value)| *value)
    }
}

impl Row {
    pub fn run(&self, setup: &Setup, rounds: u32) {
        println!("\n{}: {}", self.name, self.about);
        let round = |_| self.contenders.iter().map(|(_, turn)| turn(setup)).collect();
        let rounds: Vec<Vec<Turn>> = (0..rounds).map(round).collect();

        let mut headings = Vec::new();
        for (heading, _) in rounds[0].iter().flat_map(|turn| &turn.figures) {
            if !headings.contains(heading) {
                headings.push(*heading);
            }
        }
        let titles: String = headings.iter().map(|heading| format!("{heading:>20}")).collect();
        println!("  {:20}{titles}{:>10}", "", "bypassed");
        for (index, (name, _)) in self.contenders.iter().enumerate() {
            let cells: String =
                headings.iter().map(|heading| format!("{:>20}", cell(&rounds, index, heading))).collect();
            let bypassed = median(rounds.iter().map(|round| round[index].bypassed)).unwrap_or_default();
            println!("  {name:20}{cells}{:>9.1}%", bypassed * 100.0);
        }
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

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}
