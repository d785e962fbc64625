//! What cannot be accelerated still runs, on the kernel, after one line that says why.

use std::net::Ipv4Addr;

use sidelane_flow::Reason;
use sidelane_tests::{AS_NOBODY, EchoClient, LATENCY, PORT, Rig, assert_explained};

/// Runs the echo server that `line` starts, and asserts that it is on the kernel for the reason that `parts` give.
#[track_caller]
fn assert_falls_back(rig: &Rig, line: &str, parts: &[&str]) {
    let server = rig.start(&rig.server, &format!("{line} {PORT}"));
    rig.echo_session(PORT).assert_in_kernel();
    assert!(!rig.server.is_attached());
    assert_explained(&server.stderr(), parts);
}

fn cause_and_remedy(reason: Reason) -> [&'static str; 2] {
    [reason.cause(), reason.remedy().unwrap()]
}

#[test]
fn without_privilege() {
    let line = format!("{AS_NOBODY} ./sidelane run {LATENCY} -- ./echo-server");
    assert_falls_back(&Rig::new().with_program("echo-server"), &line, &cause_and_remedy(Reason::NoPrivilege));
}

#[test]
fn with_an_unknown_interface() {
    let line = format!("./sidelane run {LATENCY} --interface absent0 -- ./echo-server");
    let [cause, remedy] = cause_and_remedy(Reason::UnknownInterface);
    assert_falls_back(&Rig::new().with_program("echo-server"), &line, &[cause, "absent0", remedy]);
}

#[test]
fn without_an_interface() {
    const MESSAGES: usize = 1000;
    let rig = Rig::new().with_program("echo-server");
    rig.server.ip(&format!("link delete {}", rig.server.interface()));
    let server = rig.serve(&format!("{LATENCY} --exclude-interface lo"), &format!("./echo-server {PORT}"));
    let mut client = EchoClient::new(&rig.server, (Ipv4Addr::LOCALHOST, PORT).into());
    client.exchange(MESSAGES);
    client.finish();

    let counters = rig.server.run(|| sidelane_testbed::Counters::read("lo")).unwrap();
    assert!(counters.kernel_packets() >= 2 * MESSAGES as u64);
    assert_explained(&server.stderr(), &cause_and_remedy(Reason::NoInterface));
}

#[test]
fn a_static_program() {
    let rig = Rig::new();
    rig.write("echo.c", include_str!("../programs/echo.c"));
    rig.start(&rig.server, "gcc -static -o echo echo.c").wait().success();
    assert_falls_back(&rig, &format!("./sidelane run {LATENCY} -- ./echo"), &["./echo is statically linked"]);
}

#[test]
fn a_go_program_whether_static_or_dynamic() {
    for cgo in [false, true] {
        let rig = Rig::new();
        rig.write("echo.go", include_str!("../programs/echo.go"));
        rig.start(&rig.server, &format!("CGO_ENABLED={} go build -o echo echo.go", u8::from(cgo))).wait().success();
        assert_eq!(rig.start(&rig.server, "ldd ./echo").wait().stdout.contains("libc.so"), cgo);
        assert_falls_back(&rig, &format!("./sidelane run {LATENCY} -- ./echo"), &["./echo is a Go program"]);
    }
}
