//! Building the C programs, and running the echo servers among them.

use sidelane_testbed::{Finished, Process};
use sidelane_tests::{LATENCY, LIMIT, PORT, Rig, Share, assert_explained};

/// Runs `cc` in the rig's folder. A word that ends in `.c` names a file of `tests/programs`.
#[track_caller]
pub fn compile(rig: &Rig, words: &str) {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/");
    let words =
        words.split_whitespace().map(|word| if word.ends_with(".c") { [folder, word].concat() } else { word.into() });
    Process::spawn(rig.command(&rig.server, "cc").args(words), LIMIT).wait().success();
}

/// The line that starts `command` under the launcher.
pub fn launched(command: &str) -> String {
    format!("./sidelane run {LATENCY} -- {command}")
}

/// Has the server that `line` starts echo one connection, and end well.
#[track_caller]
pub fn session(rig: &Rig, line: &str) -> (Share, Finished) {
    let server = rig.start(&rig.server, &format!("{line} {PORT}"));
    (rig.echo_session(PORT), server.wait().success())
}

#[track_caller]
pub fn assert_accelerated(rig: &Rig, line: &str) -> Finished {
    let (share, run) = session(rig, line);
    assert_eq!(run.stderr, "", "{run}");
    share.assert_bypassed();
    run
}

#[track_caller]
pub fn assert_falls_back(rig: &Rig, line: &str, parts: &[&str]) {
    let (share, run) = session(rig, line);
    assert_explained(&run.stderr, parts);
    share.assert_in_kernel();
}

/// Runs a shell script on the server.
#[track_caller]
pub fn shell(rig: &Rig, script: &str) -> Finished {
    Process::spawn(rig.command(&rig.server, "bash -c").arg(script), LIMIT).wait()
}
