//! Seccomp filters that a program inherits, as from a systemd unit.

use std::collections::BTreeSet;
use std::fs;

use sidelane_flow::Reason;
use sidelane_linux::seccomp::{self, Call};
use sidelane_tests::{Rig, start_agent};
use syscalls::Sysno;

use crate::rig::{assert_accelerated, assert_falls_back, compile, launched, session, shell};

fn rig() -> Rig {
    let rig = Rig::new();
    compile(&rig, "-o confine confine.c");
    compile(&rig, "-o echo echo.c");
    rig
}

/// The system calls in one of systemd's groups.
fn group(rig: &Rig, name: &str) -> BTreeSet<String> {
    let listing = rig.server.tool("systemd-analyze", &format!("syscall-filter {name}"));
    let members = listing.lines().skip(1).map(str::trim).filter(|line| !line.starts_with('#'));
    members
        .flat_map(|member| if member.starts_with('@') { group(rig, member) } else { [member.into()].into() })
        .collect()
}

/// What runs a command under `SystemCallFilter=@system-service` and `SystemCallFilter=~@privileged @resources`.
fn hardened(rig: &Rig) -> String {
    let allowed = &(&group(rig, "@system-service") - &group(rig, "@privileged")) - &group(rig, "@resources");
    let forbidden = Sysno::iter().filter(|call| !allowed.contains(call.name()));
    format!("./confine {} --", Vec::from_iter(forbidden.map(|call| format!("kill={}", call.id()))).join(" "))
}

#[test]
fn a_hardened_service_is_accelerated_by_an_agent_outside() {
    let rig = rig();
    let (hardened, families) =
        (hardened(&rig), format!("./confine family={} family={} wx=0 --", libc::AF_XDP, libc::AF_NETLINK));
    assert_falls_back(&rig, &format!("{hardened} {}", launched("./echo")), &[Reason::FilteredAgent.cause(), "bpf"]);
    assert_falls_back(
        &rig,
        &format!("{families} {}", launched("./echo")),
        &[Reason::FilteredAgent.cause(), "AF_NETLINK"],
    );
    let _agent = start_agent(&rig, &rig.server, "");
    assert_accelerated(&rig, &format!("{families} {hardened} {}", launched("./echo")));
    let pinned = shell(&rig, &format!("{hardened} ./sidelane run --cpu 0 true"));
    assert!(pinned.status.code() == Some(2) && pinned.stderr.contains("CPUAffinity="), "{pinned}");
}

#[test]
fn a_narrower_filter_keeps_the_program_alive_and_is_named() {
    let rig = rig();
    let _agent = start_agent(&rig, &rig.server, "");
    for (rule, call) in [
        (format!("family={}", libc::AF_UNIX), "socket(AF_UNIX)"),
        (format!("kill={}", libc::SYS_memfd_create), "memfd_create"),
        (format!("kill={}", libc::SYS_timerfd_create), "timerfd_create"),
        (format!("deny={}", libc::SYS_eventfd2), "eventfd2"),
    ] {
        assert_falls_back(
            &rig,
            &format!("./confine {rule} -- {}", launched("./echo")),
            &[Reason::Filtered.cause(), call],
        );
    }
}

#[test]
fn the_library_makes_only_the_calls_that_it_lists() {
    let rig = rig();
    let _agent = start_agent(&rig, &rig.server, "");
    let calls = |variables: &str| {
        let (share, _) = session(&rig, &format!("strace -f -c -U name -o calls {variables} ./echo"));
        let table = fs::read_to_string(rig.path("calls")).unwrap();
        (share, BTreeSet::from_iter(table.split_whitespace().filter_map(|name| name.parse::<Sysno>().ok())))
    };
    let (_, own) = calls("");
    let preload = format!("-E LD_PRELOAD={}", rig.path("libsidelane_preload.so").display());
    let (share, all) = calls(&format!("{preload} -E SIDELANE_PROFILE=latency -E SIDELANE_SUMMARY=1"));
    share.assert_bypassed();
    let is_tried = |call| [Call::Needed(call), Call::Optional(call)].iter().any(|it| seccomp::LIBRARY.contains(it));
    let unlisted =
        Vec::from_iter(all.difference(&own).filter(|call| !is_tried(**call) && !seccomp::ASSUMED.contains(call)));
    assert!(unlisted.is_empty(), "{unlisted:?}");
}
