//! The census, in Prometheus's text format.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use sidelane_stats::Counters;

use super::census::{Census, Process, Socket};
use super::why::Why;

/// The name and meaning of each of [`Counters::words`].
const COUNTERS: [(&str, &str); 7] = [
    ("received_packets", "Segments and datagrams received in lanes"),
    ("sent_packets", "Segments and datagrams sent in lanes"),
    ("received_bytes", "Bytes of payload received in lanes"),
    ("sent_bytes", "Bytes of payload sent in lanes"),
    ("retransmits", "Segments sent again in lanes"),
    ("drops", "Datagrams dropped because the receive buffer was full, and damaged frames"),
    ("promotions", "Moves from the kernel to a lane"),
];

pub fn render(census: &Census) -> String {
    let lanes = census.interfaces.iter().map(|interface| {
        let (xdp, mode) = (interface.xdp.unwrap_or(""), interface.mode.unwrap_or(""));
        (labels([("interface", &interface.name), ("xdp", xdp), ("mode", mode)]), interface.lanes as u64)
    });
    let info = census.processes.iter().map(|process| {
        let obstacle = name(process.obstacle.as_ref());
        (format!("{},{}", of_process(process), labels([("profile", process.profile), ("obstacle", obstacle)])), 1)
    });
    let unseen = [("denied", census.unseen.denied), ("other_release", census.unseen.other_release)];
    let unseen = unseen.map(|(cause, count)| (labels([("cause", cause)]), count as u64));

    let mut text = family("interface_lanes", "gauge", "Lanes open on an attached interface", lanes);
    text += &family("unseen_processes", "gauge", "Processes that could not be read", unseen);
    text += &family("process_info", "gauge", "A process under sidelane, and why it accelerates nothing, if so", info);
    text += &family(
        "sockets",
        "gauge",
        "Open sockets, by who carries them and why",
        census.processes.iter().flat_map(tally),
    );

    let processes: Vec<_> = census.processes.iter().map(|process| (of_process(process), process.counters)).collect();
    let promoted = census.processes.iter().flat_map(|process| {
        let sockets = process.sockets.iter().filter(|socket| socket.counters.promotions > 0);
        sockets.map(move |socket| (of_socket(process, socket), socket.counters))
    });
    text + &counters("process", &processes) + &counters("socket", &promoted.collect::<Vec<_>>())
}

fn name(why: Option<&Why>) -> &str {
    why.map_or("", |why| &why.name)
}

fn tally(process: &Process) -> BTreeMap<String, u64> {
    let mut counts = BTreeMap::new();
    for socket in &process.sockets {
        let (path, reason) = (socket.path(), name(socket.reason.as_ref()));
        let kind = labels([("protocol", socket.protocol), ("path", path), ("reason", reason)]);
        *counts.entry(format!("{},{kind}", of_process(process))).or_default() += 1;
    }
    counts
}

fn counters(scope: &str, series: &[(String, Counters)]) -> String {
    let one = |(at, (name, help)): (usize, (&str, &str))| {
        let samples = series.iter().map(|(labels, counters)| (labels.clone(), counters.words()[at]));
        family(&format!("{scope}_{name}_total"), "counter", help, samples)
    };
    COUNTERS.into_iter().enumerate().map(one).collect()
}

fn of_process(process: &Process) -> String {
    labels([("pid", &process.pid.to_string()), ("command", &process.command)])
}

fn of_socket(process: &Process, socket: &Socket) -> String {
    let address = |address: Option<SocketAddr>| address.map(|address| address.to_string()).unwrap_or_default();
    let (fd, local, peer) = (socket.fd.to_string(), address(socket.local), address(socket.peer));
    let its = labels([("fd", &fd), ("protocol", socket.protocol), ("local", &local), ("peer", &peer)]);
    format!("{},{its}", of_process(process))
}

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> String {
    pairs.map(|(name, value)| format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))).join(",")
}

fn family(name: &str, kind: &str, help: &str, samples: impl IntoIterator<Item = (String, u64)>) -> String {
    let mut text = format!("# HELP sidelane_{name} {help}.\n# TYPE sidelane_{name} {kind}\n");
    text.extend(samples.into_iter().map(|(labels, value)| format!("sidelane_{name}{{{labels}}} {value}\n")));
    text
}
