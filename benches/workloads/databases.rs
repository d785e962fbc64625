//! The rows that run databases, with a process or a thread for each connection.

use std::fs;
use std::path::PathBuf;

use sidelane_testbed::{PATIENCE, eventually};

use crate::rig::{PORT, Rig};
use crate::row::{Player, Row, Turn, contenders, number_after, p99};

pub const ROWS: &[Row] = &[
    Row { name: "postgres-8", about: "pgbench -S on 8 connections", contenders: contenders!(|rig| postgres(rig, 8)) },
    Row { name: "postgres-20", about: "the same on 20", contenders: contenders!(|rig| postgres(rig, 20)) },
    Row { name: "postgres-64", about: "the same on 64", contenders: contenders!(|rig| postgres(rig, 64)) },
    Row { name: "pgbouncer", about: "the same on 50, through pgbouncer", contenders: contenders!(pgbouncer) },
    Row {
        name: "mariadb-8",
        about: "sysbench's point selects on 8 threads, without native AIO",
        contenders: contenders!(|rig| mariadb(rig, "--innodb-use-native-aio=0", 8)),
    },
    Row {
        name: "mariadb-64",
        about: "the same on 64",
        contenders: contenders!(|rig| mariadb(rig, "--innodb-use-native-aio=0", 64)),
    },
    Row {
        name: "mariadb-uring",
        about: "the same on 2, with its io_uring",
        contenders: contenders!(|rig| mariadb(rig, "", 2)),
    },
];

/// The seconds of each pgbench run that do not count. Its backends start in them, and open their lanes.
const WARM_UP: u128 = 1;

/// Debian keeps the server's programs off the path.
fn postgres_programs() -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    versions.map(|version| version.path().join("bin")).max().unwrap_or_default()
}

/// Makes a cluster, and returns the command line of its server.
fn cluster(rig: &Rig, port: u16) -> String {
    let [initdb, postgres] = ["initdb", "postgres"].map(|name| postgres_programs().join(name).display().to_string());
    rig.prepare(&format!("{initdb} --no-sync --locale C -U postgres -D data"));
    rig.write("data/pg_hba.conf", "host all all all trust\n");
    format!("{postgres} -D data -p {port} -h * -k {} -F", rig.folder.path().display())
}

fn postgres(mut rig: Rig, connections: u32) -> Player {
    let server = cluster(&rig, PORT);
    rig.serve_as_nobody(&server);
    pgbench(rig, PORT, connections)
}

fn pgbouncer(mut rig: Rig) -> Player {
    let behind = PORT + 1;
    let server = cluster(&rig, behind);
    rig.serve_behind(&server, behind);
    let settings = [
        format!("[databases]\npostgres = host=127.0.0.1 port={behind} user=postgres"),
        format!("[pgbouncer]\nlisten_addr = *\nlisten_port = {PORT}\nunix_socket_dir ="),
        "auth_type = any\npool_mode = transaction\n".into(),
    ];
    rig.write("pgbouncer.ini", settings.join("\n"));
    rig.serve_as_nobody("pgbouncer -q pgbouncer.ini");
    pgbench(rig, behind, 50)
}

/// The tables are filled through the server's own `port`.
fn pgbench(rig: Rig, port: u16, connections: u32) -> Player {
    let at = |port| format!("-h {} -p {port} -U postgres", rig.network.server.ipv4());
    let is_ready = || rig.network.client.command("pg_isready").args(at(port).split(' ')).output();
    assert!(eventually(PATIENCE, || is_ready().is_ok_and(|answer| answer.status.success())), "PostgreSQL is not ready");
    rig.ask(&format!("pgbench {} -i -I dtGp postgres", at(port)));
    let line = format!(
        "pgbench {} -n -S -c {connections} -T {} -l --log-prefix log postgres",
        at(PORT),
        WARM_UP + rig.seconds()
    );
    let turn = move || {
        let (_, bypassed) = rig.ask(&line);
        let files = fs::read_dir(&rig.folder).expect("listing the folder").flatten();
        let log = files.map(|file| file.path()).find(|path| path.file_stem().is_some_and(|stem| stem == "log"));
        let log = log.expect("pgbench writes a log");
        let lines = fs::read_to_string(&log).and_then(|lines| fs::remove_file(log).map(|()| lines)).expect("its log");
        // A line has the client, a number, the microseconds taken, the script, and the time of day in two parts.
        let columns = |line: &str| Vec::from_iter(line.split(' ').flat_map(str::parse::<f64>));
        let all = Vec::from_iter(lines.lines().map(columns).map(|it| (it[4] + it[5] / 1e6, it[2])));
        let (start, end) = (all[0].0 + WARM_UP as f64, all[all.len() - 1].0);
        let micros = all.iter().filter(|(at, _)| *at >= start).map(|(_, micros)| *micros);
        Turn::of_requests(micros.clone().count() as f64 / (end - start), p99(micros), bypassed)
    };
    Box::new(turn)
}

fn mariadb(mut rig: Rig, options: &str, threads: u32) -> Player {
    let common = format!("--no-defaults --datadir={}/data --innodb-log-file-size=8M", rig.folder.path().display());
    rig.prepare(&format!("mariadb-install-db {common} --force"));
    let open = "--skip-grant-tables --skip-name-resolve --socket=socket";
    rig.serve_as_nobody(&format!("mariadbd {common} {open} --port={PORT} {options}"));
    let server = format!("--mysql-host={} --mysql-port={PORT} --mysql-db=test", rig.network.server.ipv4());
    rig.ask(&format!("sysbench oltp_point_select {server} prepare"));
    let line =
        format!("sysbench oltp_point_select {server} --threads={threads} --time={} --percentile=99 run", rig.seconds());
    let turn = move || {
        let (output, bypassed) = rig.ask(&line);
        let rate = number_after(&output, "total number of events:") / number_after(&output, "total time:");
        Turn::of_requests(rate, 1000.0 * number_after(&output, "99th percentile:"), bypassed)
    };
    turn();
    Box::new(turn)
}
