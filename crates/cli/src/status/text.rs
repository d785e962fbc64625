//! The census, for a person.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use sidelane_stats::Counters;

use super::census::{Census, Interface, Process, Socket};

const NAMES: [&str; 5] = ["FD", "PROTO", "LOCAL", "PEER", "PATH"];
const TOTALS: [&str; 7] = ["PKTS IN", "PKTS OUT", "BYTES IN", "BYTES OUT", "RETRANS", "DROPS", "PROMOTED"];
const RATES: [&str; 7] = ["PKTS IN/s", "PKTS OUT/s", "BYTES IN/s", "BYTES OUT/s", "RETRANS/s", "DROPS/s", "PROMOTED/s"];

pub fn render(census: &Census) -> String {
    let mut paragraphs = vec![interfaces(&census.interfaces)];
    paragraphs.extend(census.processes.iter().map(process));
    if census.processes.is_empty() {
        paragraphs.push("No process is seen under sidelane in this network namespace.\n".into());
    }
    paragraphs.extend(census.unseen.notes().map(|note| note + ".\n"));
    paragraphs.join("\n")
}

fn interfaces(interfaces: &[Interface]) -> String {
    if interfaces.is_empty() {
        return "No interface is seen attached.\n".into();
    }
    let row = |Interface { name, xdp, mode, lanes, .. }: &Interface| {
        vec![name.clone(), xdp.unwrap_or("attached").into(), mode.unwrap_or("-").into(), lanes.to_string()]
    };
    let why = |it: &Interface| Some(format!("  {} is in {} mode: {}\n", it.name, it.mode?, it.why.as_ref()?));
    table("", &["INTERFACE", "XDP", "MODE", "LANES"], 3, interfaces.iter().map(row))
        + &interfaces.iter().filter_map(why).collect::<String>()
}

fn process(process: &Process) -> String {
    let Process { pid, command, profile, sockets, .. } = process;
    let accelerated = sockets.iter().filter(|socket| socket.accelerated).count();
    let mut text =
        format!("{command} (pid {pid}, profile {profile}): {accelerated} of {} sockets accelerated\n", sockets.len());
    text.extend(process.obstacle.iter().map(|why| format!("  accelerates nothing ({}): {why}\n", why.name)));

    let has_sum = process.counters.promotions > 0;
    if has_sum || !sockets.is_empty() {
        let heading = [&NAMES[..], if process.rates.is_some() { &RATES } else { &TOTALS }].concat();
        let sum = ["", "", "", "", "all, with closed"].map(String::from).into_iter();
        let sum = has_sum.then(|| sum.chain(figures(process.rates.unwrap_or(process.counters))).collect());
        text += &table("  ", &heading, NAMES.len(), sockets.iter().map(socket).chain(sum));
    }
    let reasons: BTreeMap<_, _> =
        sockets.iter().flat_map(|socket| &socket.reason).map(|why| ((&why.name, &why.detail), why)).collect();
    text.extend(reasons.iter().map(|((name, _), why)| format!("  {name}: {why}\n")));
    text
}

fn socket(socket: &Socket) -> Vec<String> {
    let address = |address: Option<SocketAddr>| address.map_or("*".into(), |address| address.to_string());
    let detail = socket.reason.as_ref().map(|why| &why.name).or(socket.interface.as_ref());
    let path = format!("{}: {}", socket.path(), detail.map_or("-", String::as_str));
    let mut row =
        vec![socket.fd.to_string(), socket.protocol.into(), address(socket.local), address(socket.peer), path];
    if socket.counters.promotions > 0 {
        row.extend(figures(socket.rates.unwrap_or(socket.counters)));
    }
    row
}

fn figures(counters: Counters) -> [String; 7] {
    counters.words().map(|count| count.to_string())
}

/// The first `names` columns keep to the left, and the figures after them to the right. A row may end early.
fn table(indent: &str, heading: &[&str], names: usize, rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> =
        [heading.iter().map(|&title| title.into()).collect()].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0);
    let widths: Vec<usize> = (0..heading.len()).map(width).collect();
    let cell = |(column, text): (usize, &String)| {
        if column < names { format!("{text:<0$}  ", widths[column]) } else { format!("{text:>0$}  ", widths[column]) }
    };
    rows.iter()
        .map(|row| format!("{indent}{}\n", row.iter().enumerate().map(cell).collect::<String>().trim_end()))
        .collect()
}
