//! The C header and Onload's extension calls, in programs that link nothing of ours.

use sidelane_testbed::Process;
use sidelane_tests::{LATENCY, LIMIT, PORT, Rig, Share};

fn check(compiler: &str) {
    let rig = Rig::new().with_program("echo-server");
    let mut compile = rig.command(&rig.client, &format!("{compiler} -Wall -Wextra -pedantic -Werror"));
    Process::spawn(compile.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/programs/extensions.c")), LIMIT).wait().success();
    let _server = rig.start(&rig.server, &format!("./echo-server {PORT}"));
    rig.server.await_port(PORT);

    for (launcher, expected) in [
        (String::new(), "present 0, accelerated 0, warmed 0, others 0\n"),
        (format!("./sidelane run {LATENCY}"), "present 1, accelerated 1, warmed 500, others 0\n"),
        (format!("./sidelane run {LATENCY} --exclude-port {PORT}"), "present 1, accelerated 0, warmed 0, others 0\n"),
        ("./sidelane run --disable".into(), "present 0, accelerated 0, warmed 0, others 0\n"),
    ] {
        let run = rig.start(&rig.client, &format!("{launcher} ./a.out {} {PORT}", rig.server.ipv4())).wait();
        assert_eq!(run.success().stdout, expected, "under `{launcher}`");
    }
}

#[test]
fn it_works_from_c_at_a_fixed_address() {
    check("cc -std=c99 -fno-pic -no-pie");
}

#[test]
fn it_works_from_optimised_cpp() {
    check("clang -xc++ -std=c++11 -O2 -fPIE -pie");
}

#[test]
fn a_program_for_onload_gets_its_answers_and_sends_no_dummy_order() {
    let rig = Rig::new().with_program("mirror");
    rig.write("onload.c", include_str!("../programs/onload.c"));
    rig.write("stubs.c", include_str!("../programs/onload_ext.c"));
    for words in ["-shared -fPIC -o stubs.so stubs.c", "-Wall -Wextra -Werror onload.c ./stubs.so"] {
        rig.start(&rig.client, &format!("cc {words}")).wait().success();
    }
    let mut server = rig.start(&rig.server, &format!("./mirror {PORT}"));
    server.await_output("ready");
    let run = |launcher: &str, answers: &str, is_present: u8| {
        Share::during(&rig.client, &rig.server, || {
            let run = rig.start(&rig.client, &format!("{launcher} ./a.out {} {PORT}", rig.server.ipv4())).wait();
            assert_eq!(run.success().stdout, format!("{answers}{answers}present {is_present}\n"), "under `{launcher}`");
        })
    };
    run("", "accelerated 0, ", 0).assert_in_kernel();
    run(&format!("./sidelane run {LATENCY}"), "accelerated 1, sleeps 10, ", 1).assert_bypassed();
    run(&format!("./sidelane run {LATENCY} --exclude-port {PORT}"), "accelerated 0, sleeps 11, ", 1).assert_in_kernel();
}
