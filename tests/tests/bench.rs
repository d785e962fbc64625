//! `sidelane bench` measures every level, on a veth pair and between two hosts. No test here judges a time.

use std::fs;

use serde_json::Value;
use sidelane_testbed::Process;
use sidelane_tests::{AS_NOBODY, Rig};

const LEVELS: [&str; 6] = ["kernel", "kernel-spin", "shim", "sockets", "direct", "frames"];

fn bench(rig: &Rig, options: &str) -> Process {
    rig.start(&rig.client, &format!("./sidelane bench {options}"))
}

/// Asserts that there are these rows, each with answers, figures in order, and the bypass that its level promises.
#[track_caller]
fn assert_rows(json: &str, protocols_and_sizes: &[&str], levels: &[&str]) -> Vec<Value> {
    let report: Value = serde_json::from_str(json).unwrap();
    let rows = report["rows"].as_array().unwrap();
    let name = |row: &Value| format!("{} {} {}", row["protocol"], row["size"], row["level"]).replace('"', "");
    let expected = protocols_and_sizes.iter().flat_map(|it| levels.iter().map(move |level| format!("{it} {level}")));
    assert_eq!(rows.iter().map(name).collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    for row in rows {
        let figures = ["min", "p50", "p99", "p99_9", "max"].map(|name| row["nanoseconds"][name].as_u64().unwrap());
        assert!(figures.is_sorted() && row["answered"].as_u64() > Some(0), "{row}");
        let (bypassed, in_kernel) = (row["bypassed"].as_f64().unwrap(), name(row).contains("kernel"));
        assert!(if in_kernel { bypassed < 0.1 } else { bypassed > 0.5 }, "{row}");
    }
    rows.clone()
}

#[test]
fn every_level_is_measured_on_a_veth_pair() {
    let rig = Rig::new();
    let table = bench(&rig, "--sizes 0,1400 --rounds 1 --millis 50 --out results").wait().success().stdout;
    assert_eq!(table.lines().filter(|line| line.ends_with('%')).count(), 4 * LEVELS.len(), "{table}");

    let read = |name: &str| fs::read_to_string(rig.path("results").join(name)).unwrap();
    assert_rows(&read("results.json"), &["tcp 1", "tcp 1400", "udp 0", "udp 1400"], &LEVELS);
    assert_eq!(read("latency.hlog").matches("Tag=").count(), 4 * LEVELS.len());
    for chart in ["tcp-by-size.svg", "udp-1400-by-percentile.svg"] {
        assert!(LEVELS.iter().all(|level| read(chart).contains(level)), "{chart}");
    }
    assert!(!rig.client.is_attached(), "it attached outside its own namespaces");
}

#[test]
fn two_hosts_keep_a_fixed_rate_with_the_payload_unread() {
    let rig = Rig::new();
    for (address, levels) in
        [(rig.server.ipv4().to_string(), &LEVELS[..]), (rig.server.ipv6().to_string(), &LEVELS[2..])]
    {
        let mut server =
            rig.start(&rig.server, &format!("./sidelane bench serve {address} --cpu {}", rig.server.cpu()));
        server.await_output("serving on");
        let plan =
            format!("--levels {} --sizes 64 --rounds 1 --millis 50 --rate 2000 --payload unread", levels.join(","));
        let client = bench(&rig, &format!("ping {address} --cpu {} --json {plan}", rig.client.cpu())).wait().success();
        assert!(!client.stderr.contains("stays attached"), "{client}");
        for row in assert_rows(&client.stdout, &["tcp 64", "udp 64"], levels) {
            assert_eq!(["answered", "lost", "unsent"].map(|fate| row[fate].as_u64().unwrap()).iter().sum::<u64>(), 100);
        }
    }
}

#[test]
fn a_level_that_cannot_run_is_named_and_the_rest_are_measured() {
    let rig = Rig::new();
    let address = rig.server.ipv4();
    let mut server = rig.start(&rig.server, &format!("{AS_NOBODY} ./sidelane bench serve {address}"));
    server.await_output("serving on");
    let plan = "--levels kernel,sockets --protocols tcp --sizes 8 --rounds 2 --millis 10";
    let client = bench(&rig, &format!("ping {address} --json {plan}")).wait();
    assert!(client.status.code() == Some(1) && client.stderr.contains("run as root"), "{client}");
    assert_rows(&client.stdout, &["tcp 8"], &["kernel"]);
}

#[test]
fn mistakes_are_explained() {
    let rig = Rig::new();
    let cases = [
        (format!("{AS_NOBODY} ./sidelane bench"), 1, "use sudo"),
        (format!("./sidelane bench ping {}", rig.server.ipv4()), 1, "is `sidelane bench serve` running there?"),
        ("./sidelane bench --cpus 0,0".into(), 1, "two different CPUs"),
        ("./sidelane bench --sizes 1401".into(), 2, "--sizes"),
        ("./sidelane bench --rate 0".into(), 2, "--rate"),
    ];
    for (line, status, explanation) in cases {
        let outcome = rig.start(&rig.client, &line).wait();
        assert!(outcome.status.code() == Some(status) && outcome.stderr.contains(explanation), "{outcome}");
    }
}
