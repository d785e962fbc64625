//! Whether a packaged file loads on the oldest system that we support, wherever it was built.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// RHEL 9's glibc.
pub const OLDEST: &str = "2.34";
/// What `packaging/control` depends on: glibc's own libraries, and the unwinder.
const LIBRARIES: [&str; 4] = ["libc.so.", "libm.so.", "ld-linux", "libgcc_s.so."];

/// Fails if `file` needs a newer glibc than [`OLDEST`], or a library that the packages do not depend on.
pub fn check(shell: &Shell, file: &Path) -> Result<()> {
    let listing = cmd!(shell, "objdump --private-headers --dynamic-syms {file}").env("LC_ALL", "C").read()?;
    let rows: Vec<Vec<_>> = listing.lines().map(|line| line.split_whitespace().collect()).collect();
    let symbols_of = |version| {
        let has_it = |row: &&Vec<&str>| row.iter().rev().nth(1).map(|it| it.trim_matches(['(', ')'])) == Some(version);
        Vec::from_iter(rows.iter().filter(has_it).map(|row| row[row.len() - 1]))
    };
    let mut faults = String::new();
    for row in &rows {
        match row[..] {
            ["NEEDED", library] if !LIBRARIES.iter().any(|known| library.starts_with(known)) => {
                faults += &format!("\n  the library {library}");
            }
            // The loader checks these rows, even for a version whose symbols are all weak, or that has none.
            [hash, _, _, version] if hash.starts_with("0x") && is_too_new(version) => {
                faults += &format!("\n  {version}, for {:?}", symbols_of(version));
            }
            _ => {}
        }
    }
    ensure!(
        faults.is_empty(),
        "{} would not load on a system with only glibc {OLDEST}. It needs:{faults}\n\
         Build on an older system, or add the functions that are only optional to packaging/link.rs.",
        file.file_name().unwrap_or_default().display()
    );
    Ok(())
}

/// Those without a number, such as `GLIBC_ABI_DT_RELR`, all came later or are private.
fn is_too_new(version: &str) -> bool {
    let numbers = |text: &str| text.split('.').map(|part| part.parse::<u32>().ok()).collect::<Option<Vec<_>>>();
    version.strip_prefix("GLIBC_").is_some_and(|rest| numbers(rest).is_none_or(|it| Some(it) > numbers(OLDEST)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks a library that refers weakly to `pidfd_spawnp`, which it finds in `library` under `version`.
    fn check_linked(library: &str, version: &str, flags: &[&str]) -> Result<(), String> {
        let shell = Shell::new().unwrap();
        let folder = shell.create_temp_dir().unwrap();
        shell.change_dir(folder.path());
        shell.write_file("versions", format!("{version} {{ pidfd_spawnp; }};")).unwrap();
        let link = |source| cmd!(shell, "gcc -shared -fPIC -nostdlib -Wl,--no-as-needed -xc - -xnone").stdin(source);
        link("void pidfd_spawnp(void) {}").args(["-Wl,--version-script=versions", "-o", library]).run().unwrap();
        let user = "void pidfd_spawnp(void) __attribute__((weak)); void *optional = pidfd_spawnp;";
        link(user).args([library, "-o", "user.so"]).args(flags).run().unwrap();
        check(&shell, Path::new("user.so")).map_err(|error| error.to_string())
    }

    #[test]
    fn a_newer_version_is_refused_with_its_symbols() {
        for version in ["GLIBC_2.35", "GLIBC_2.39", "GLIBC_2.100", "GLIBC_ABI_DT_RELR"] {
            let error = check_linked("libc.so.6", version, &[]).unwrap_err();
            assert!(error.contains(&format!("{version}, for [\"pidfd_spawnp\"]")), "{error}");
        }
    }

    #[test]
    fn versions_up_to_the_oldest_pass() {
        for version in ["GLIBC_2.2.5", "GLIBC_2.9", "GLIBC_2.34"] {
            assert_eq!(check_linked("libc.so.6", version, &[]), Ok(()));
        }
    }

    #[test]
    fn a_wrapped_function_needs_no_version() {
        assert_eq!(check_linked("libc.so.6", "GLIBC_2.39", &["-Wl,--wrap=pidfd_spawnp"]), Ok(()));
    }

    #[test]
    fn another_library_is_refused() {
        let error = check_linked("libelf.so.1", "ELFUTILS_1.0", &[]).unwrap_err();
        assert!(error.contains("the library libelf.so.1"), "{error}");
    }
}
