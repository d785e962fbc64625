//! What the command says on its standard error.

use std::fmt::Display;
use std::io::{self, Write};

/// Prints one line in one write. Unlike `eprintln!`, it carries on if nobody is listening.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("sidelane: {message}\n").as_bytes());
}
