//! `cargo xtask docs`: writes the tables of the manual that come from the code.

use anyhow::{Context, Result};
use sidelane_flow::Reason;
use sidelane_flow::settings::{ONLOAD, SWITCH, Setting, TABLE};

use crate::workspace::Workspace;

const BEGIN: &str = "<!-- `cargo xtask docs` writes this table. -->\n";
const END: &str = "<!-- End of the table. -->\n";

pub fn run(workspace: &Workspace) -> Result<()> {
    for (path, text) in pages(workspace)? {
        workspace.shell.write_file(path, text)?;
    }
    Ok(())
}

/// Each page that has such a table, as it should be.
fn pages(workspace: &Workspace) -> Result<Vec<(&'static str, String)>> {
    let page = |(path, table): (&'static str, String)| {
        let text = workspace.shell.read_file(path)?;
        let parts = text.split_once(BEGIN).zip(text.split_once(END));
        let ((before, _), (_, after)) = parts.with_context(|| format!("{path} has lost the marks around its table"))?;
        Ok((path, format!("{before}{BEGIN}\n{table}\n{END}{after}")))
    };
    let tables =
        [("docs/settings.md", settings()), ("docs/onload.md", onload()), ("docs/troubleshooting.md", reasons())];
    tables.into_iter().map(page).collect()
}

fn settings() -> String {
    let row = |Setting { flag, variable, value, help, .. }: &Setting| match *value {
        SWITCH => [format!("`--{flag}`"), format!("`{variable}=1`"), help.to_string()],
        _ => [format!("`--{flag} {value}`"), format!("`{variable}`"), help.to_string()],
    };
    table(["flag", "variable", "meaning"], TABLE.iter().map(row))
}

fn onload() -> String {
    table(["variable", "here"], ONLOAD.iter().map(|row| [format!("`{}`", row.variable), row.help.into()]))
}

fn reasons() -> String {
    let row = |reason: &Reason| {
        let retried = if reason.is_lasting() { "no" } else { "yes" };
        [format!("`{reason:?}`"), reason.cause().into(), retried.into(), reason.remedy().unwrap_or_default().into()]
    };
    table(["reason", "cause", "tried again", "remedy"], Reason::ALL.iter().map(row))
}

fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut text = format!("| {} |\n|{}\n", heading.join(" | "), "---|".repeat(N));
    text.extend(rows.map(|row| format!("| {} |\n", row.map(|cell| cell.replace('|', "\\|")).join(" | "))));
    text
}

#[test]
fn the_generated_tables_are_current() {
    let workspace = Workspace::open().unwrap();
    for (path, text) in pages(&workspace).unwrap() {
        assert!(workspace.shell.read_file(path).unwrap() == text, "{path} is out of date; run `cargo xtask docs`");
    }
}
