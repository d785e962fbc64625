//! Puts the library that an installed command carries where the dynamic loader can take it.
//!
//! Whoever can write there runs code in every program that is launched, so no folder that others share will do.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, process};

use rustix::fs::StatVfsMountFlags;
use rustix::process::geteuid;

/// No folder would take the library.
#[derive(Debug, thiserror::Error)]
#[error("the preload library cannot be unpacked ({0}); install the package or the tarball instead")]
pub struct Error(String);

/// The path of a file called `name` that holds `library`, beside a link to `command`, which starts the agent.
pub fn unpack(library: &[u8], name: &str, command: &Path) -> Result<PathBuf, Error> {
    // Running programs keep the path for their children, so an upgrade must not replace what is there.
    let mut hasher = DefaultHasher::new();
    (library, command).hash(&mut hasher);
    let release = format!("{}-{:016x}", env!("CARGO_PKG_VERSION"), hasher.finish());

    let mut failures = Vec::new();
    for cache in caches() {
        let folder = cache.join("sidelane").join(&release);
        match fill(&folder, library, name, command) {
            Ok(()) => return Ok(folder.join(name)),
            Err(error) => failures.push(format!("{}: {error}", folder.display())),
        }
    }
    Err(Error(if failures.is_empty() { "HOME is not set".into() } else { failures.join("; ") }))
}

/// Root's home is closed to the users that a server becomes. No other user can become another.
fn caches() -> Vec<PathBuf> {
    if geteuid().is_root() {
        return vec!["/var/cache".into(), "/run".into()];
    }
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let in_home = env::home_dir().map(|home| home.join(".cache"));
    [variable("XDG_CACHE_HOME"), in_home, variable("XDG_RUNTIME_DIR")].into_iter().flatten().collect()
}

fn fill(folder: &Path, library: &[u8], name: &str, command: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    folder.ancestors().take(2).try_for_each(claim)?;
    if rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    match symlink(command, folder.join("sidelane")) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    if fs::read(folder.join(name)).is_ok_and(|found| found == library) {
        return Ok(());
    }
    // Another launcher may be at the same work, and no loader may see half of the file.
    let draft = folder.join(format!("draft-{}", process::id()));
    let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let written = fs::write(&draft, library).and_then(|()| fs::rename(&draft, folder.join(name)));
    rustix::process::umask(mask);
    written.inspect_err(|_| _ = fs::remove_file(&draft))
}

/// Checks that a folder is this user's alone to write, and lets everyone read it, whatever the umask was.
fn claim(folder: &Path) -> io::Result<()> {
    let status = fs::symlink_metadata(folder)?;
    if !status.is_dir() || status.uid() != geteuid().as_raw() || status.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user could write there"));
    }
    if status.mode() & 0o755 == 0o755 { Ok(()) } else { fs::set_permissions(folder, Permissions::from_mode(0o755)) }
}
