//! A NIC in each mode: it gets the right one, flows bypass the kernel, and the host keeps its traffic.

use crate::machine;
use crate::run::{Attach, Run};

#[track_caller]
fn assert_runs(attach: Attach, mode: &str, is_fallback: bool) {
    let rig = machine::rig();
    let mut run = Run::start(&rig, attach, mode);
    if is_fallback {
        run.assert_explained();
    }
    run.check();
    run.finish();
}

/// A mode that the NIC does not have gives `tc`.
#[track_caller]
fn ask_for(mode: &str) {
    let is_offered = machine::modes().contains(&mode);
    assert_runs(Attach::Named(&format!("--mode {mode}")), if is_offered { mode } else { "tc" }, !is_offered);
}

#[test]
fn unnamed() {
    assert_runs(Attach::OnDemand, "tc", false);
}

#[test]
fn named() {
    let fastest = machine::modes()[0];
    assert_runs(Attach::Named(""), fastest, fastest != "zero-copy");
}

#[test]
fn zero_copy() {
    ask_for("zero-copy");
}

#[test]
fn copy() {
    ask_for("copy");
}

#[test]
fn tc() {
    ask_for("tc");
}
