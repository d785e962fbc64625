//! What users install, outside the checkout. `cargo xtask installs` fills the folder that `INSTALLED` names.

mod programs;

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use sidelane_testbed::sockperf::PingPong;
use sidelane_testbed::{Finished, Process, Signal, eventually};
use sidelane_tests::{AS_NOBODY, EchoClient, LATENCY, LIMIT, NOBODY, Rig};

const UNIT: &str = "lib/systemd/system/sidelane-agent.service";

fn installed(path: &str) -> PathBuf {
    PathBuf::from(env::var_os("INSTALLED").expect("`cargo xtask installs` runs this test")).join(path)
}

/// The words that run `script`, and then the rest of the line with an empty `/var/cache` of its own.
fn with_own_cache(script: &str) -> Vec<OsString> {
    let script = format!("mount -t tmpfs -o mode=755 cache /var/cache && {script} && exec \"$@\"");
    ["unshare", "--mount", "sh", "-c", &script, "sh"].map(Into::into).into()
}

fn launcher(prefix: &str, script: &str) -> Vec<OsString> {
    let command = installed(prefix).join("bin/sidelane").into();
    [with_own_cache(script), vec![command], ["run", "--strict", "-p", "latency", "--"].map(Into::into).into()].concat()
}

fn start(rig: &Rig, launcher: &[OsString], line: &str) -> Process {
    Process::spawn(rig.command(&rig.server, "").args(launcher).args(line.split_whitespace()), LIMIT)
}

fn shell(folder: &str, script: &str) -> Finished {
    Process::spawn(Command::new("sh").args(["-ec", script]).current_dir(installed(folder)), LIMIT).wait().success()
}

#[track_caller]
fn assert_accelerates_sockperf(prefix: &str) {
    let (rig, launcher) = (Rig::new(), &launcher(prefix, "true")[..]);
    for tcp in [true, false] {
        // On a crowded machine, one second leaves sockperf nothing after its warm-up.
        let report =
            PingPong { tcp, client_launcher: launcher, options: &["--time", "3"], ..PingPong::default() }.run(&rig);
        assert!(report.client_bypass > 0.99 && report.client_stderr().is_empty(), "{report:?}");
    }
}

#[test]
fn the_deb_accelerates_sockperf() {
    assert_accelerates_sockperf("deb/usr");
}

#[test]
fn the_tarball_accelerates_sockperf() {
    assert_accelerates_sockperf("tarball");
}

#[test]
fn cargo_install_accelerates_sockperf() {
    assert_accelerates_sockperf("path");
}

#[test]
fn the_unpacked_library_loads_after_setuid_whatever_the_umask() {
    let rig = Rig::new();
    let line = format!("env SIDELANE_STRICT=0 {AS_NOBODY} cat /proc/self/maps");
    let run = start(&rig, &launcher("path", "umask 077"), &line).wait().success();
    assert!(run.stdout.contains(" /var/cache/sidelane/") && !run.stderr.contains("ld.so"), "{run}");
}

#[test]
fn the_library_is_not_unpacked_where_another_user_could_change_it() {
    let rig = Rig::new();
    for plant in ["install -d -o 65534 /var/cache/sidelane", "install -d -m 777 /var/cache/sidelane"] {
        let script = format!("{plant} && mount -t tmpfs run /run");
        let run = start(&rig, &launcher("path", &script), "printenv LD_PRELOAD").wait().success();
        assert!(run.stdout.starts_with("/run/sidelane/"), "{run}");
    }
}

#[test]
fn an_unprivileged_user_unpacks_the_library_at_home() {
    let rig = Rig::new();
    fs::copy(installed("path/bin/sidelane"), rig.path("alone")).unwrap();
    fs::set_permissions(rig.path("alone"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::remove_file(rig.path("libsidelane_preload.so")).unwrap();
    fs::create_dir(rig.path("home")).unwrap();
    std::os::unix::fs::chown(rig.path("home"), Some(NOBODY), None).unwrap();
    let home = rig.path("home").display().to_string();
    let line = format!("-u XDG_CACHE_HOME HOME={home} {AS_NOBODY} ./alone run cat /proc/self/maps");
    let run = rig.start(&rig.server, &line).wait().success();
    assert!(run.stdout.contains(&format!("{home}/.cache/sidelane/")), "{run}");
}

#[test]
fn both_packages_have_the_manual_the_header_and_the_licences() {
    for prefix in ["deb/usr", "tarball"] {
        let script =
            "MANWIDTH=200 man --warnings -M \"$PWD/share/man\" sidelane sidelane-run sidelane-agent sidelane-dump
            bash -c '. share/bash-completion/completions/sidelane; complete -p sidelane'
            echo '#include <sidelane.h>' | cc -Iinclude -fsyntax-only -xc -
            ls share/zsh/*/_sidelane share/fish/*/sidelane.fish share/doc/sidelane/LICENSE-MIT share/doc/sidelane/docs";
        let run = shell(prefix, script);
        assert!(run.stdout.contains("SIDELANE_PROFILE") && run.stderr.is_empty(), "{run}");
    }
}

#[test]
fn systemd_accepts_the_unit_and_finds_it_hardened() {
    let rig = Rig::new();
    let unit = fs::read_to_string(installed("deb/usr").join(UNIT)).unwrap();
    rig.write("sidelane-agent.service", unit.replace("=/usr/", &format!("={}/", installed("deb/usr").display())));
    for check in ["verify --man=no --recursive-errors=no", "security --offline=yes --threshold=45"] {
        rig.start(&rig.server, &format!("systemd-analyze {check} ./sidelane-agent.service")).wait().success();
    }
}

#[test]
fn the_unit_counts_as_started_only_once_the_agent_listens() {
    let rig = Rig::new();
    let unit = fs::read_to_string(installed("deb/usr").join(UNIT)).unwrap();
    let line = unit.lines().find_map(|line| line.strip_prefix("ExecStartPost=")).unwrap();
    rig.write("started.sh", line);
    let mut started = rig.start(&rig.server, &format!("MAINPID={} sh started.sh", std::process::id()));
    assert!(!eventually(Duration::from_millis(300), || !started.is_running()));
    let _agent = rig.start(&rig.server, "./sidelane agent");
    started.wait().success();
}

/// The server is another user's, on a low port, and is promoted after a fork: that takes every capability.
#[test]
fn the_agent_works_with_exactly_the_units_capabilities() {
    let rig = Rig::new();
    let unit = fs::read_to_string(installed("deb/usr").join(UNIT)).unwrap();
    let set = unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).unwrap();
    let set = set.to_lowercase().replace("cap_", ",+").replace(' ', "");
    let command = installed("deb/usr/bin/sidelane").display().to_string();
    let confined = format!("setpriv --no-new-privs --inh-caps -all --bounding-set -all{set} {command}");
    let mut agent = rig.start(&rig.server, &format!("{confined} agent --allow-user {NOBODY} --interface server0"));
    agent.await_output("attached server0");

    rig.server.sysctl("net.ipv4.ip_unprivileged_port_start", "0");
    let socat = "socat TCP-LISTEN:7,fork PIPE";
    let _server = rig.start(&rig.server, &format!("{AS_NOBODY} ./sidelane run --strict {LATENCY} {socat}"));
    rig.server.await_port(7);
    let mut client = EchoClient::new(&rig.client, rig.server.address(7));
    assert!((0..20).any(|_| rig.exchange(&mut client).is_bypassed()), "never bypassed: {}", agent.stderr());

    agent.signal(Signal::TERM);
    agent.wait().success();
    rig.exchange(&mut client).assert_in_kernel();
    client.finish();
}
