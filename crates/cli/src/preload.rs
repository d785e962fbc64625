//! Finds the preload library, and names it to the dynamic loader.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::unpack;

pub const LIBRARY: &str = "libsidelane_preload.so";

/// Why the library cannot be preloaded.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the path of this command is unknown ({0}); mount /proc")]
    Lost(#[from] io::Error),
    #[error("{LIBRARY} is neither in {0} nor in ../lib from there; build it with `cargo build --release`")]
    Missing(PathBuf),
    #[error(transparent)]
    Unpacking(#[from] unpack::Error),
    #[error("the dynamic loader cannot be given the path {0}; move it where no folder has `:`, `;` or `$` in its name")]
    Unspeakable(PathBuf),
}

/// The variables that make the loader take the library ahead of any that is preloaded already.
pub fn variables() -> Result<Vec<(&'static str, OsString)>, Error> {
    let executable = env::current_exe()?;
    let home = executable.parent().unwrap_or(Path::new("/"));
    let installed = [home.to_owned(), home.with_file_name("lib")]
        .into_iter()
        .map(|folder| folder.join(LIBRARY))
        .find(|library| library.is_file());
    let library = match (installed, sidelane_bundle::LIBRARY) {
        (Some(library), _) => library,
        (None, []) => return Err(Error::Missing(home.to_owned())),
        (None, carried) => unpack::unpack(carried, LIBRARY, &executable)?,
    };

    let has = |any: &[u8]| library.as_os_str().as_bytes().iter().any(|byte| any.contains(byte));
    match library.parent() {
        _ if has(b":;$") => Err(Error::Unspeakable(library)),
        // LD_PRELOAD is split at spaces and has no escapes, but the search path may hold them.
        Some(folder) if has(b" ") => Ok(vec![prepend("LD_LIBRARY_PATH", folder), prepend("LD_PRELOAD", LIBRARY)]),
        _ => Ok(vec![prepend("LD_PRELOAD", library)]),
    }
}

/// What is preloaded already, apart from the library.
pub fn others() -> Option<OsString> {
    let list = env::var_os("LD_PRELOAD")?;
    let is_other = |name: &&[u8]| !name.is_empty() && !Path::new(OsStr::from_bytes(name)).ends_with(LIBRARY);
    let others: Vec<_> = list.as_bytes().split(|byte| b": ".contains(byte)).filter(is_other).collect();
    (!others.is_empty()).then(|| OsStr::from_bytes(&others.join(&b':')).to_owned())
}

/// A variable that holds a list, with `first` added.
pub fn prepend(variable: &'static str, first: impl AsRef<OsStr>) -> (&'static str, OsString) {
    let mut list = first.as_ref().to_owned();
    if let Some(rest) = env::var_os(variable).filter(|rest| !rest.is_empty()) {
        list.push(":");
        list.push(rest);
    }
    (variable, list)
}
