//! `sidelane doctor` and `--cpu`, on a veth pair: with this machine's sysfs, and with one shaped like a large EPYC's.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use serde_json::Value;
use sidelane_testbed::{Finished, Host, Link, Network, Process, eventually};
use tempfile::TempDir;

const SIDELANE: &str = env!("CARGO_BIN_EXE_sidelane");
const LIMIT: Duration = Duration::from_secs(30);
const CPUS: &str = "sys/devices/system/cpu";
const PCI: &str = "sys/devices/pci0000:40/0000:41:00.0";

fn run(host: &Host, line: &str) -> Finished {
    Process::spawn(host.command("sh").args(["-c", &format!("exec {line}")]).env("S", SIDELANE), LIMIT).wait()
}

struct Report {
    status: Option<i32>,
    findings: Vec<Value>,
}

impl Report {
    fn of(host: &Host, line: &str) -> Self {
        let run = run(host, &format!("{line} --json"));
        let json: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|error| panic!("{error}: {run}"));
        assert_eq!(json["ready"], run.status.success(), "{run}");
        let sections = json["sections"].as_array().unwrap().iter();
        let findings: Vec<_> = sections.flat_map(|section| section["findings"].as_array().unwrap().clone()).collect();
        for finding in &findings {
            let needs_action = finding["level"] == "advice" || finding["level"] == "problem";
            assert!(finding["why"].is_string() && finding["fix"].is_string() == needs_action, "{finding}");
        }
        Self { status: run.status.code(), findings }
    }

    /// Asserts a check's level, and that `text` is in what it found or in its fix.
    #[track_caller]
    fn expect(&self, check: &str, level: &str, text: &str) {
        let finding = self.findings.iter().find(|finding| finding["check"] == check).expect(check);
        let says = |field: &str| finding[field].as_str().is_some_and(|said| said.contains(text));
        assert!(finding["level"] == level && (says("found") || says("fix")), "{finding:#}");
    }
}

/// One socket of 96 cores in 12 CCDs, where CPU `n + 96` is the sibling of CPU `n`. Its NIC stands for `client0`.
struct Epyc(TempDir);

impl Epyc {
    /// As it comes from the factory, but for the number of its nodes.
    fn new(nodes: usize) -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        let both =
            |first: usize, count: usize| format!("{first}-{},{}-{}", first + count - 1, first + 96, first + 95 + count);
        this.put("proc/cpuinfo", "model name\t: AMD EPYC 9655 96-Core Processor\nflags\t\t: fpu sse");
        this.put("proc/sys/kernel/osrelease", "6.14.0");
        this.put("sys/kernel/btf/vmlinux", "");
        this.put("sys/kernel/mm/transparent_hugepage/enabled", "always madvise [never]");
        for (file, text) in [("online", "0-191"), ("isolated", ""), ("nohz_full", "(null)"), ("cpufreq/boost", "0")] {
            this.put(&format!("{CPUS}/{file}"), text);
        }
        for node in 0..nodes {
            this.put(&format!("sys/devices/system/node/node{node}/cpulist"), &both(node * 96 / nodes, 96 / nodes));
        }
        for cpu in 0..192 {
            let put = |file: &str, text: &str| this.put(&format!("{CPUS}/cpu{cpu}/{file}"), text);
            put("topology/thread_siblings_list", &both(cpu % 96, 1));
            put("cache/index3/level", "3");
            put("cache/index3/shared_cpu_list", &both(cpu % 96 / 8 * 8, 8));
        }
        for (file, text) in [("name", "C2"), ("latency", "100"), ("disable", "0")] {
            this.put_for_each_cpu(&format!("cpuidle/state2/{file}"), text);
        }
        this.put_for_each_cpu("cpufreq/scaling_governor", "schedutil");
        this.put("sys/class/net/client0/ifindex", "11");
        this.put(&format!("{PCI}/numa_node"), &(nodes / 2).to_string());
        symlink(this.0.path().join(PCI), this.0.path().join("sys/class/net/client0/device")).unwrap();
        let names = [(200, "mlx5_async0"), (201, "mlx5_comp0"), (202, "mlx5_comp1")];
        let rows = names.map(|(irq, name)| format!(" {irq}:  0  IR-PCI-MSIX  0-edge  {name}@pci:0000:41:00.0\n"));
        this.put("proc/interrupts", &rows.concat());
        for (irq, cpu) in [(200, "0"), (201, "1"), (202, "9")] {
            this.put(&format!("{PCI}/msi_irqs/{irq}"), "msix");
            this.put(&format!("proc/irq/{irq}/effective_affinity_list"), cpu);
        }
        this.set_tph(false);
        this
    }

    fn put(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    fn put_for_each_cpu(&self, file: &str, text: &str) {
        (0..192).for_each(|cpu| self.put(&format!("{CPUS}/cpu{cpu}/{file}"), text));
    }

    /// Writes a configuration space in which error reporting comes first and TPH second.
    fn set_tph(&self, enabled: bool) {
        let mut config = [0_u32; 1024];
        (config[0x100 / 4], config[0x1a0 / 4]) = (0x1a01_0001, 0x0001_0017);
        config[0x1a8 / 4] = if enabled { 0x101 } else { 0 };
        fs::write(self.0.path().join(PCI).join("config"), config.map(u32::to_le_bytes).as_flattened()).unwrap();
    }

    fn report(&self) -> Report {
        Report::of(&Network::new().client, &format!("\"$S\" doctor client0 --root '{}'", self.0.path().display()))
    }
}

#[test]
fn an_epyc_from_the_factory_gets_a_fix_for_each_setting() {
    let epyc = Epyc::new(1);
    epyc.put("proc/812/comm", "irqbalance");
    epyc.put("proc/sys/net/ipv4/tcp_ecn", "1");
    let report = epyc.report();
    assert_eq!(report.status, Some(0));
    report.expect("ecn", "advice", "sysctl net.ipv4.tcp_ecn=0");
    report.expect("governor", "advice", "schedutil on CPU 0-191");
    report.expect("boost", "advice", "echo 1 | tee /sys/devices/system/cpu/cpufreq/boost");
    report.expect("c-states", "advice", "C2 takes 100 µs");
    report.expect("smt", "advice", "smt/control");
    report.expect("isolation", "advice", "isolcpus=");
    report.expect("huge-pages", "advice", "echo madvise");
    report.expect("numa", "advice", "NPS4");
    report.expect("l3", "note", "12 domains, the first of CPU 0-7,96-103");
    report.expect("interrupts", "advice", "2 receive interrupts on CPU 1,9, spread over several L3 domains");
    report.expect("irqbalance", "advice", "systemctl disable");
    report.expect("tph", "advice", "CONFIG_PCIE_TPH");
}

#[test]
fn interrupts_on_another_node_are_sent_beside_the_isolated_cores() {
    let epyc = Epyc::new(4);
    epyc.put(&format!("{CPUS}/isolated"), "57-63");
    epyc.put("proc/cmdline", "quiet pci=notph");
    let report = epyc.report();
    report.expect("interrupts", "advice", "but the NIC is on node 2");
    report.expect("interrupts", "advice", "for i in 201 202; do echo 56 >/proc/irq/$i/smp_affinity_list; done");
    report.expect("isolation", "advice", "nohz_full=57-63");
    report.expect("smt", "advice", "both threads");
    report.expect("tph", "advice", "notph");
}

#[test]
fn a_tuned_epyc_gets_no_advice_and_a_core_beside_its_interrupts() {
    let epyc = Epyc::new(4);
    epyc.put_for_each_cpu("cpufreq/scaling_governor", "performance");
    epyc.put_for_each_cpu("cpuidle/state2/disable", "1");
    for (file, text) in [("cpufreq/boost", "1"), ("isolated", "60-63,156-159"), ("nohz_full", "60-63,156-159")] {
        epyc.put(&format!("{CPUS}/{file}"), text);
    }
    epyc.put("proc/sys/vm/nr_hugepages", "512");
    epyc.put("proc/irq/201/effective_affinity_list", "56");
    epyc.put("proc/irq/202/effective_affinity_list", "57");
    epyc.set_tph(true);
    let report = epyc.report();
    assert_eq!(report.findings.iter().find(|finding| finding["fix"].is_string()), None);
    report.expect("numa", "ok", "4 nodes on 1 socket");
    report.expect("tph", "ok", "enabled");
    report.expect("cpu", "note", "CPU 60");
}

#[test]
fn a_kernel_is_judged_by_what_it_has_and_not_by_its_name() {
    let epyc = Epyc::new(1);
    epyc.put("proc/sys/kernel/osrelease", "5.14.0-427.13.1.el9_4.x86_64");
    let report = epyc.report();
    assert_eq!(report.status, Some(0));
    report.expect("kernel", "ok", "el9_4.x86_64, with AF_XDP and tcx");
}

#[test]
fn this_machine_is_ready_and_is_left_as_it_was() {
    let network = Network::with(Link { queues: 2, mtu: 9000 });
    let host = &network.client;
    let before = host.ip("-details link show");
    let report = Report::of(host, "\"$S\" doctor");
    assert_eq!(report.status, Some(0));
    report.expect("link", "ok", "veth");
    report.expect("mode", "ok", "tc, named or not");
    report.expect("xdp", "ok", "no program");
    let text = run(host, "\"$S\" doctor client0").success().stdout;
    assert!(text.contains("interface client0\n") && text.contains("Flows can be accelerated: 0 problems"), "{text}");
    assert_eq!((host.ip("-details link show"), host.pids()), (before, Vec::new()));
}

#[test]
fn the_driver_is_asked_for_its_xdp_features() {
    let features = Network::new().client.run(|| {
        let links = sidelane_linux::routing::Routing::open().unwrap().links().unwrap();
        Vec::from_iter(links.iter().map(|link| sidelane_linux::netdev::Device::read(link).xdp.unwrap()))
    });
    let (loopback, veth) = (features[0], features[features.len() - 1]);
    assert!(!loopback.redirect && veth.redirect && !veth.zero_copy, "{features:?}");
}

#[test]
fn what_prevents_acceleration_fails() {
    let network = Network::new();
    let host = &network.client;
    let unknown = run(host, "\"$S\" doctor eth9");
    assert!(unknown.status.code() == Some(2) && unknown.stderr.contains("client0"), "{unknown}");
    Report::of(host, "\"$S\" doctor lo").expect("link", "problem", "not an Ethernet");
    host.ip("link add br0 type bridge");
    host.ip("link set client0 master br0");
    Report::of(host, "\"$S\" doctor client0").expect("link", "problem", "a port of br0");
    host.ip("link delete br0");
    host.ip("link set client0 down");
    host.ip("link set lo down");
    Report::of(host, "\"$S\" doctor client0").expect("link", "problem", "ip link set client0 up");
    let report = Report::of(host, "\"$S\" doctor");
    report.expect("interfaces", "problem", "no Ethernet interface");
    report.expect("loopback", "problem", "ip link set lo up");
    assert_eq!(report.status, Some(1));
}

#[test]
fn a_user_is_told_whether_an_agent_admits_them() {
    let (network, folder) = (Network::new(), tempfile::tempdir().unwrap());
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let (host, copy) = (&network.client, folder.path().join("sidelane"));
    run(host, &format!("install \"$S\" '{}'", copy.display())).success();
    let as_user = |uid: u32| {
        Report::of(host, &format!("setpriv --reuid {uid} --regid {uid} --clear-groups '{}' doctor", copy.display()))
    };
    as_user(65534).expect("privilege", "problem", "lacks CAP_NET_ADMIN");
    let _agent = Process::spawn(host.command(SIDELANE).args(["agent", "--allow-user", "65534"]), LIMIT);
    assert!(eventually(LIMIT, || as_user(65534).status == Some(0)));
    as_user(65533).expect("privilege", "problem", "does not admit");
    assert!(!host.is_attached());
}

#[test]
fn the_agents_program_is_told_from_another() {
    let (network, folder) = (Network::new(), tempfile::tempdir().unwrap());
    let words = ["agent", "--interface", "client0", "--mode", "copy"];
    let mut agent = Process::spawn(network.client.command(SIDELANE).args(words), LIMIT);
    agent.await_output("attached");
    let report = Report::of(&network.client, "\"$S\" doctor");
    report.expect("xdp", "ok", "the agent's program");
    report.expect("mode", "ok", "attached in copy mode");

    let (host, source) = (&network.server, folder.path().join("pass.c"));
    fs::write(&source, r#"__attribute__((section("xdp"))) int pass_all(void *frame) { return 2; }"#).unwrap();
    host.tool("clang", &format!("-target bpf -O2 -c {0} -o {0}.o", source.display()));
    host.ip(&format!("link set server0 xdpgeneric obj {}.o sec xdp", source.display()));
    let report = Report::of(host, "\"$S\" doctor");
    report.expect("xdp", "note", "pass_all is attached");
    assert_eq!(report.status, Some(0));
}

#[test]
fn the_launcher_pins_the_command() {
    let network = Network::new();
    let (host, cpu) = (&network.client, network.server.cpu());
    let pinned = |launcher: &str| {
        let script = "echo $SIDELANE_CPU$(grep Cpus_allowed_list /proc/self/status | cut -f2)";
        run(host, &format!("{launcher} -- sh -c '{script}'")).success().stdout.trim().parse::<usize>()
    };
    assert_eq!(pinned(&format!("\"$S\" run --cpu {cpu}")), Ok(cpu));
    assert_eq!(pinned(&format!("env SIDELANE_CPU={cpu} \"$S\" run")), Ok(cpu));
    assert_eq!(pinned(&format!("taskset -c {cpu} \"$S\" run --cpu auto")), Ok(cpu));
    assert!(pinned("\"$S\" run --cpu auto").is_ok());
    let absent = run(host, &format!("\"$S\" run --cpu {cpu},8000 -- echo ran"));
    assert!(
        absent.status.code() == Some(2) && absent.stderr.contains("CPU 8000") && absent.stdout.is_empty(),
        "{absent}"
    );
}

#[test]
fn it_asks_for_the_capabilities_that_the_agent_does() {
    let host = &Network::new().client;
    let needed = ["net_admin", "net_raw", "net_bind_service", "perfmon", "bpf"];
    let only = |held: &[&str]| format!("setpriv --inh-caps -all --bounding-set -all,+{} $S", held.join(",+"));
    for lacking in needed {
        let command = only(&Vec::from_iter(needed.into_iter().filter(|name| *name != lacking)));
        let name = format!("CAP_{}", lacking.to_uppercase());
        Report::of(host, &format!("{command} doctor")).expect("privilege", "problem", &name);
        let agent = run(host, &format!("{command} agent"));
        assert!(agent.status.code() == Some(77) && agent.stderr.contains(&name), "{agent}");
    }
    Report::of(host, &format!("{} doctor", only(&needed))).expect("privilege", "ok", "may start");
    let mut shell = host.command("sh");
    shell.args(["-c", &format!("exec {} agent", only(&needed))]).env("S", SIDELANE);
    let _agent = Process::spawn(&mut shell, LIMIT);
    assert!(eventually(LIMIT, || run(host, "$S doctor").stdout.contains("an agent is running")));
}
