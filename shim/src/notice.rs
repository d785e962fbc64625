//! The few lines that the library prints.

use std::fmt::Display;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_linux::stderr::Stderr;

static STDERR: OnceLock<Option<Stderr>> = OnceLock::new();
static HAS_EXPLAINED: AtomicBool = AtomicBool::new(false);

/// Notes where the lines go, and whether an ancestor has already said why it runs on the kernel.
pub fn open(has_explained: bool) {
    STDERR.get_or_init(Stderr::inherited);
    HAS_EXPLAINED.store(has_explained, Relaxed);
    std::panic::set_hook(Box::new(|panic| say(panic)));
}

/// Prints, if that does the program no harm.
pub fn say(message: impl Display) {
    if let Some(Some(stderr)) = STDERR.get() {
        stderr.print(&message.to_string().lines().map(|line| format!("sidelane: {line}\n")).collect::<String>());
    }
}

/// Prints one line, once.
pub fn explain(why: &dyn Display) {
    if !HAS_EXPLAINED.swap(true, Relaxed) {
        say(format_args!("running on the kernel: {why}"));
    }
}
