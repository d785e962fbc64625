//! A program that locks its memory gets what the kernel would give it, and not all the room that is set aside for its connections.

use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT};
use sidelane_flow::Reason;
use sidelane_testbed::{Finished, Process, eventually};
use sidelane_tests::{EchoClient, Footprint, LATENCY, PATIENCE, PORT, Rig, Share, assert_explained, start_agent};

use crate::rig::{compile, launched, session};

const USUAL_LIMIT: &str = "prlimit --memlock=8388608";
const UNPRIVILEGED: &str = "setpriv --bounding-set -ipc_lock";
const CURRENT: &str = "0 code library data stack earlier";

fn serve(rig: &Rig) -> Process {
    compile(rig, "echo.c locker.c");
    rig.serve(LATENCY, &format!("env LOCK={MCL_FUTURE} ./a.out {PORT}"))
}

/// The KiB that are present of a process's mappings of the file with this `name`.
fn resident(process: &Process, name: &str) -> usize {
    Footprint::resident_in(process.id(), |mapping| mapping.contains(name))
}

#[test]
fn in_a_lane() {
    let rig = Rig::new();
    let server = serve(&rig);
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    assert!(eventually(PATIENCE, || rig.exchange(&mut client).is_bypassed()));
    let kib = resident(&server, "sidelane-checkpoints");
    assert!((1..1024).contains(&kib), "{kib} KiB");
}

#[test]
fn in_a_pipe() {
    let rig = Rig::new();
    let server = serve(&rig);
    let connect = format!("import socket; s = socket.create_connection(('127.0.0.1', {PORT}))");
    rig.write("client.py", format!("{connect}\nwhile s.send(b'x') and s.recv(1): pass"));
    let _client = rig.launch(&rig.server, LATENCY, "python3 client.py");
    assert!(eventually(PATIENCE, || resident(&server, "sidelane-pipe") > 0), "{}", rig.status(""));
    let kib = resident(&server, "sidelane-pipe");
    assert!(kib < 1024, "{kib} KiB");
}

/// Runs the program behind `prefix` on the kernel and under sidelane. Both must print what is `expected`.
#[track_caller]
fn compare(prefix: &str, flags: i32, expected: &str) -> (Share, Finished) {
    let rig = Rig::new();
    compile(&rig, "echo.c locker.c");
    let _agent = start_agent(&rig, &rig.server, "");
    let prefix = format!("{prefix} env LOCK={flags}");
    assert_eq!(session(&rig, &format!("{prefix} ./a.out")).1.stdout, expected);
    let (share, run) = session(&rig, &format!("{prefix} {}", launched("./a.out")));
    assert_eq!(run.stdout, expected, "{run}");
    (share, run)
}

#[test]
fn current_memory_is_locked_under_the_usual_limit() {
    let prefix = format!("{USUAL_LIMIT} {UNPRIVILEGED}");
    compare(&prefix, MCL_CURRENT, CURRENT).0.assert_bypassed();
    let on_fault = "0 code-on-fault library-on-fault data-on-fault stack-on-fault earlier-on-fault";
    compare(&prefix, MCL_CURRENT | MCL_ONFAULT, on_fault).0.assert_bypassed();
}

#[test]
fn future_memory_is_locked_under_the_usual_limit_and_left_to_the_program() {
    for (flags, expected) in [(MCL_FUTURE, "0"), (MCL_CURRENT | MCL_FUTURE, CURRENT)] {
        let (share, run) = compare(&format!("{USUAL_LIMIT} {UNPRIVILEGED}"), flags, &format!("{expected} later"));
        assert_explained(&run.stderr, &[Reason::LockLimit.cause()]);
        share.assert_in_kernel();
    }
}

#[test]
fn a_call_that_the_kernel_would_refuse_changes_nothing() {
    let all = MCL_CURRENT | MCL_FUTURE;
    for (limit, flags, error) in [(65536, all, libc::ENOMEM), (0, all, libc::EPERM), (65536, all | 64, libc::EINVAL)] {
        compare(&format!("prlimit --memlock={limit} {UNPRIVILEGED}"), flags, &error.to_string()).0.assert_bypassed();
    }
}

#[test]
fn a_privileged_program_locks_everything_in_a_lane() {
    compare(USUAL_LIMIT, MCL_CURRENT | MCL_FUTURE, &format!("{CURRENT} later")).0.assert_bypassed();
}

#[test]
fn a_program_that_locks_everything_and_gives_up_root_has_room_to_grow() {
    let prefix = format!("{USUAL_LIMIT} env DROP=1");
    let (share, run) = compare(&prefix, MCL_CURRENT | MCL_FUTURE, &format!("{CURRENT} later"));
    assert_explained(&run.stderr, &[Reason::LockLimit.cause()]);
    share.assert_in_kernel();
}

#[test]
fn its_forked_worker_has_no_locks_and_gives_up_root_in_a_lane() {
    compare(&format!("{USUAL_LIMIT} env FORK=1 DROP=1"), MCL_CURRENT | MCL_FUTURE, "0").0.assert_bypassed();
}
