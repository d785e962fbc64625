//! Looks at a program before it runs, for whatever will keep the preload library from its sockets.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use elf::endian::AnyEndian;
use elf::{ElfStream, abi};
use rustix::fs::{Access, Mode, StatVfsMountFlags};
use rustix::process::{getgid, getuid};

/// How much of a `#!` line the kernel reads.
const SCRIPT_HEAD: usize = 256;
/// More interpreters than the kernel follows.
const MAX_INTERPRETERS: usize = 8;

/// Why a program stays on the kernel. It displays as what follows the program's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("is statically linked, so no library can be preloaded into it; link it dynamically")]
    Static,
    #[error("is a Go program, and Go uses sockets without the C library; only the programs it starts are accelerated")]
    Go,
    #[error("is set-uid or set-gid, so the loader ignores LD_PRELOAD; run it as its owner, or run a plain copy")]
    SetId,
    #[error("has file capabilities, so the loader ignores LD_PRELOAD; run it as root, or run a plain copy")]
    Capabilities,
    #[error("is built for another architecture than sidelane; use a native build")]
    Foreign,
    #[error("is linked with musl, and the preload library with glibc; use a glibc build")]
    Musl,
}

impl Obstacle {
    /// Whether its loader would complain of the library. If not, the library stays on offer to the program's children.
    pub fn rejects_library(self) -> bool {
        matches!(self, Self::Foreign | Self::Musl)
    }
}

/// The file that the kernel will load for `command`, and its obstacle. What cannot be read is given the benefit of
/// the doubt, and what cannot be run is left for `exec` to report.
pub fn inspect(command: &OsStr) -> Option<(PathBuf, Obstacle)> {
    let mut path = find(command)?;
    for _ in 0..MAX_INTERPRETERS {
        let mut head = [0; SCRIPT_HEAD];
        let length = File::open(&path).and_then(|file| file.read_at(&mut head, 0)).unwrap_or(0);
        match head[..length].strip_prefix(b"#!") {
            Some(line) => path = interpreter(line)?,
            None => return linkage(&path).or_else(|| privilege(&path)).map(|obstacle| (path, obstacle)),
        }
    }
    None
}

/// Whether `command` is linked with AddressSanitizer's shared library.
pub fn uses_address_sanitizer(command: &OsStr) -> bool {
    let search = || {
        let mut program = open(&find(command)?)?;
        let (symbols, names) = program.dynamic_symbol_table().ok()??;
        symbols
            .iter()
            .find(|symbol| symbol.is_undefined() && matches!(names.get(symbol.st_name as usize), Ok("__asan_init")))
    };
    search().is_some()
}

fn open(path: &Path) -> Option<ElfStream<AnyEndian, File>> {
    ElfStream::open_stream(File::open(path).ok()?).ok()
}

/// Searches as `execvp` does.
fn find(command: &OsStr) -> Option<PathBuf> {
    if command.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(command)).filter(|path| is_runnable(path));
    }
    let folders = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    env::split_paths(&folders).map(|folder| folder.join(command)).find(|path| is_runnable(path))
}

fn is_runnable(path: &Path) -> bool {
    path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

/// The program that a `#!` line runs, looking through `env`.
fn interpreter(script: &[u8]) -> Option<PathBuf> {
    let line = script.split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
    let first = Path::new(OsStr::from_bytes(words.next()?));
    if !first.ends_with("env") {
        return is_runnable(first).then(|| first.to_owned());
    }
    find(OsStr::from_bytes(words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='))?))
}

/// What in the way that the executable at `path` is built keeps the library out.
pub fn linkage(path: &Path) -> Option<Obstacle> {
    let (mut program, ours) = (open(path)?, open(Path::new("/proc/self/exe"))?.ehdr);
    let theirs = program.ehdr;
    if (theirs.class, theirs.endianness, theirs.e_machine) != (ours.class, ours.endianness, ours.e_machine) {
        return Some(Obstacle::Foreign);
    }
    // This comes before the linkage, since cgo makes a Go program dynamic without changing how it uses sockets.
    let mut has_section = |name| matches!(program.section_header_by_name(name), Ok(Some(_)));
    if has_section(".go.buildinfo") || has_section(".note.go.buildid") {
        return Some(Obstacle::Go);
    }
    let Some(loader) = program.segments().iter().find(|segment| segment.p_type == abi::PT_INTERP) else {
        // The loader names no loader either, but it has a soname, and it preloads when it is run by hand.
        let dynamic = program.dynamic().ok().flatten();
        let is_loader = dynamic.is_some_and(|table| table.iter().any(|entry| entry.d_tag == abi::DT_SONAME));
        return (!is_loader).then_some(Obstacle::Static);
    };
    let mut name = vec![0; loader.p_filesz.min(libc::PATH_MAX as u64) as usize];
    File::open(path).ok()?.read_exact_at(&mut name, loader.p_offset).ok()?;
    String::from_utf8_lossy(&name).contains("ld-musl").then_some(Obstacle::Musl)
}

/// The loader distrusts the environment only where `exec` really changes the credentials.
fn privilege(path: &Path) -> Option<Obstacle> {
    if rustix::fs::statvfs(path).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID) {
        return None;
    }
    let file = fs::metadata(path).ok()?;
    let mode = Mode::from_raw_mode(file.mode());
    let changes_user = mode.contains(Mode::SUID) && file.uid() != getuid().as_raw();
    let changes_group = mode.contains(Mode::SGID | Mode::XGRP) && file.gid() != getgid().as_raw();
    if (changes_user || changes_group) && rustix::thread::no_new_privs() != Ok(true) {
        return Some(Obstacle::SetId);
    }
    let has_capabilities = rustix::fs::getxattr(path, "security.capability", &mut [0u8; 64]).is_ok();
    (has_capabilities && !getuid().is_root()).then_some(Obstacle::Capabilities)
}
