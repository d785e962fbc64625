//! Why a process that was given the preload library has no stats file. It is all read from `/proc`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use sidelane_flow::Settings;
use sidelane_flow::settings::{DISABLED, EXPLAINED, Environment};

use super::why::Why;
use crate::preload::LIBRARY;
use crate::program;
use crate::writers::{Resident, printable};

/// `None` for a process that has nothing to do with sidelane.
pub fn explain(process: &Resident) -> Option<Why> {
    let why =
        |name: &str, cause: &str, remedy| Why { name: name.into(), cause: printable(cause), remedy, detail: None };
    let block = fs::read(process.folder.join("environ")).ok()?;
    let variables: Vec<_> = block.split(|byte| *byte == 0).filter_map(assignment).collect();
    let settings = Environment::new(variables.clone()).apply(Settings::default());
    let is_launched_disabled =
        settings.as_ref().is_ok_and(|it| it.disabled) && variables.iter().any(|it| it.0 == EXPLAINED);
    if !is_launched_disabled && !mentions_library(&fs::read(process.folder.join("maps")).ok()?) {
        variables.iter().find(|(name, value)| *name == "LD_PRELOAD" && mentions_library(value.as_bytes()))?;
        let obstacle = program::linkage(&process.folder.join("exe"))?;
        return Some(why("UnsupportedProgram", &format!("the program {obstacle}"), None));
    }
    Some(match settings {
        Err(mistake) => why("BadSetting", &mistake.to_string(), Some("mend it, and restart the program")),
        Ok(settings) if settings.disabled => why("Disabled", DISABLED, Some("restart the program without it")),
        // Servers that set their title, as redis and nginx do, write over their environment.
        Ok(_) => why(
            "NotStarted",
            "the preload library has not started: it is disabled, has a bad setting, is short of files, \
             or lacks a system call that a seccomp filter forbids",
            Some("see the program's standard error"),
        ),
    })
}

fn assignment(text: &[u8]) -> Option<(&OsStr, &OsStr)> {
    let (name, value) = text.split_at(text.iter().position(|byte| *byte == b'=')?);
    Some((OsStr::from_bytes(name), OsStr::from_bytes(&value[1..])))
}

fn mentions_library(text: &[u8]) -> bool {
    String::from_utf8_lossy(text).contains(LIBRARY)
}
