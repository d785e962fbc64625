//! The operator's tools, run on the server.

use sidelane_testbed::{Process, Signal};

use crate::Rig;

impl Rig {
    /// What `sidelane status FLAGS` prints.
    #[track_caller]
    pub fn status(&self, flags: &str) -> String {
        self.start(&self.server, &format!("./sidelane status {flags}")).wait().success().stdout
    }

    /// Starts `sidelane dump WORDS`, and waits until it captures.
    #[track_caller]
    pub fn dump(&self, words: &str) -> Process {
        let mut dump = self.start(&self.server, &format!("./sidelane dump {words}"));
        dump.await_output("capturing;");
        dump
    }

    /// The `fields` of each frame of `file` that `filter` selects. tshark must have no complaint.
    #[track_caller]
    pub fn tshark(&self, file: &str, filter: &str, fields: &str) -> Vec<Vec<String>> {
        let line = format!("tshark -n -r {file} -Y {filter} -T fields -e {}", fields.replace(' ', " -e "));
        let run = self.start(&self.server, &line).wait().success();
        assert!(run.stderr.lines().all(|line| line.starts_with("Running as user")), "{run}");
        run.stdout.lines().map(|line| line.split('\t').map(Into::into).collect()).collect()
    }
}

/// Interrupts a dump, and returns its last line.
#[track_caller]
pub fn stop_dump(dump: Process) -> String {
    dump.signal(Signal::INT);
    dump.wait().success().stderr.lines().last().unwrap().into()
}
