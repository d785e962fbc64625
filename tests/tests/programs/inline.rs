//! Programs that make system calls without the C library. The differential suite has what each call does.

use sidelane_flow::Reason;
use sidelane_tests::{Rig, start_agent};

use crate::rig::{assert_accelerated, assert_falls_back, compile, launched};

#[test]
fn they_are_accelerated_however_they_are_built() {
    let rig = Rig::new();
    for flags in ["-O0", "-O2 -march=native", "-Os -fno-pic -no-pie"] {
        compile(&rig, &format!("{flags} echo.c inline.c"));
        assert_accelerated(&rig, &launched("./a.out"));
    }
}

#[test]
fn a_call_that_cannot_be_caught_keeps_the_sockets_in_the_kernel() {
    let rig = Rig::new();
    let _agent = start_agent(&rig, &rig.server, "");
    compile(&rig, "-o confine confine.c");
    compile(&rig, "-O2 echo.c inline.c");
    let cause = Reason::InlineCalls.cause();
    assert_falls_back(&rig, &format!("./confine wx=0 -- {}", launched("./a.out")), &[cause, "may not change"]);
    compile(&rig, "-O2 -fno-asynchronous-unwind-tables -fno-unwind-tables echo.c inline.c");
    assert_falls_back(&rig, &launched("./a.out"), &[cause, "in the executable", "no unwind tables"]);
}
