//! What the command does before any flow exists. An empty library stands where the preload library would.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use sidelane_testbed::{Finished, Network, Process};
use tempfile::TempDir;

const NOBODY: u32 = 65534;
const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
const LIBRARY: &str = "libsidelane_preload.so";

/// A folder with the command in `bin`, and a host to run it in.
struct Installation {
    folder: TempDir,
    network: Network,
}

impl Installation {
    fn new() -> Self {
        Self::named("sidelane")
    }

    fn named(prefix: &str) -> Self {
        // Not in /tmp, which is often mounted without set-uid bits.
        let folder = tempfile::Builder::new().prefix(prefix).tempdir_in("/var/tmp").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        let this = Self { folder, network: Network::new() };
        let command = env!("CARGO_BIN_EXE_sidelane");
        this.shell(&format!(
            "umask 022 && mkdir bin lib && cp '{command}' bin && cc -shared -xc /dev/null -o bin/{LIBRARY} &&
             echo 'int main(void) {{ return 7; }}' >seven.c"
        ))
        .success();
        this
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn shell(&self, script: &str) -> Finished {
        let mut command: Command = self.network.client.command("sh");
        command.current_dir(&self.folder).args(["-c", &format!("PATH=\"$PWD/bin:$PATH\"; {script}")]);
        Process::spawn(&mut command, Duration::from_secs(60)).wait()
    }

    /// Asserts that `script` exits with 7 after one line from the launcher, which holds `cause`.
    #[track_caller]
    fn assert_explains(&self, script: &str, cause: &str) {
        let run = self.shell(script);
        assert_eq!((run.status.code(), run.stderr.lines().count()), (Some(7), 1), "{run}");
        assert!(run.stderr.starts_with("sidelane: running on the kernel: ") && run.stderr.contains(cause), "{run}");
    }

    #[track_caller]
    fn assert_silent(&self, script: &str) {
        let run = self.shell(script);
        assert_eq!((run.status.code(), run.stderr.as_str()), (Some(7), ""), "{run}");
    }

    #[track_caller]
    fn assert_preloads(&self, library: &Path) {
        let run = self.shell("cd /; sidelane run -- cat /proc/self/maps").success();
        assert!(run.stdout.contains(library.to_str().unwrap()) && run.stderr.is_empty(), "{run}");
    }
}

#[test]
fn the_launcher_becomes_the_command() {
    let run = Installation::new().shell("echo $$; exec sidelane run sh -c 'echo $$; echo $0; exit 7' --profile");
    let lines: Vec<&str> = run.stdout.lines().collect();
    assert_eq!((lines[1], lines[2], run.status.code()), (lines[0], "--profile", Some(7)));
}

#[test]
fn flags_override_variables_and_interfaces_add_up() {
    let run = Installation::new().shell(
        "SIDELANE_PROFILE=wrong SIDELANE_SPIN=5 sidelane run --profile auto --profile latency --interface a \
         --interface b,c -- printenv SIDELANE_PROFILE SIDELANE_SPIN SIDELANE_INTERFACE",
    );
    assert_eq!(run.success().stdout, "latency\n5\na,b,c\n");
}

#[test]
fn bad_arguments_are_named_and_nothing_runs() {
    let installation = Installation::new();
    for (script, message) in [
        ("sidelane run --profile fast echo ran", r#"--profile (SIDELANE_PROFILE) is "fast""#),
        ("sidelane run --spin -1 echo ran", "a whole number of microseconds"),
        ("SIDELANE_SPIN=soon sidelane run echo ran", r#"--spin (SIDELANE_SPIN) is "soon""#),
        ("sidelane run --interface a/b echo ran", "interface names"),
        ("sidelane run --profil latency echo ran", "'--profile'"),
        ("sidelane run", "<COMMAND>"),
        ("sidelane agent --allow-user no-such-name", "no such user"),
        ("sidelane agent --allow-group no-such-name", "no such group"),
    ] {
        let run = installation.shell(script);
        assert!(run.status.code() == Some(2) && run.stderr.contains(message) && run.stdout.is_empty(), "{run}");
    }
}

#[test]
fn every_help_has_an_example() {
    let installation = Installation::new();
    for subcommand in ["", "run", "agent"] {
        let help = installation.shell(&format!("sidelane {subcommand} --help")).success().stdout;
        assert!(help.contains("\nExample") && !help.contains("--on-demand"), "{help}");
    }
}

#[test]
fn a_command_that_cannot_run_gives_the_status_that_a_shell_would() {
    let installation = Installation::new();
    for (command, status) in [("no-such-command", 127), ("./seven.c", 126), ("./bin", 126)] {
        let run = installation.shell(&format!("sidelane run -- {command}"));
        assert!(run.status.code() == Some(status) && run.stderr.contains(command), "{run}");
    }
}

#[test]
fn the_command_inherits_the_signal_state() {
    let installation = Installation::new();
    for setup in ["--default-signal", "--ignore-signal=PIPE --block-signal=USR1"] {
        let state = |launcher| installation.shell(&format!("env {setup} {launcher} grep ^Sig[BI] /proc/self/status"));
        assert_eq!(state("sidelane run --").success().stdout, state("").success().stdout);
    }
}

#[test]
fn the_library_is_found_beside_the_command_or_in_lib() {
    let installation = Installation::new();
    let (beside, in_lib) = (installation.path("bin").join(LIBRARY), installation.path("lib").join(LIBRARY));
    installation.assert_preloads(&beside);
    let list = installation.shell("LD_PRELOAD=libm.so.6 sidelane run printenv LD_PRELOAD").stdout;
    assert_eq!(list, format!("{}:libm.so.6\n", beside.display()));
    fs::rename(&beside, &in_lib).unwrap();
    installation.assert_preloads(&in_lib);
    fs::remove_file(&in_lib).unwrap();
    installation.assert_explains("sidelane run sh -c 'exit 7'", LIBRARY);
}

#[test]
fn the_library_may_lie_in_a_folder_with_a_space() {
    let installation = Installation::named("side lane");
    installation.assert_preloads(&installation.path("bin").join(LIBRARY));
}

#[test]
fn a_static_program_is_explained_through_path_and_scripts() {
    let installation = Installation::new();
    let build = r#"cc -static seven.c -o bin/fixed && cc -static-pie seven.c -o bin/movable &&
        echo "$(printf '#!') $PWD/bin/fixed -x" >direct && echo '#!/usr/bin/env -S A=b fixed' >indirect && chmod +x *direct"#;
    installation.shell(build).success();
    for command in ["fixed", "movable", "./direct", "./indirect"] {
        installation.assert_explains(&format!("sidelane run {command}"), "is statically linked");
    }
}

#[test]
fn dynamic_programs_scripts_and_the_loader_pass_without_a_word() {
    let installation = Installation::new();
    installation.shell("cc seven.c -o plain && echo 'exit 7' >bare && chmod +x bare").success();
    installation.assert_silent("sidelane run ./plain");
    installation.assert_silent("sidelane run ./bare");
    installation.assert_silent(r"sidelane run $(ldd plain | grep -o '/[^ ]*/ld-[^ ]*') ./plain");
}

#[test]
fn set_uid_and_capabilities_are_explained_only_where_they_take_effect() {
    let installation = Installation::new();
    installation
        .shell("umask 022; cc seven.c -o set-uid && cp set-uid capable && setcap cap_net_raw+ep capable")
        .success();
    chown(installation.path("set-uid"), Some(NOBODY), None).unwrap();
    fs::set_permissions(installation.path("set-uid"), Permissions::from_mode(0o4755)).unwrap();
    installation.assert_explains("sidelane run ./set-uid", "is set-uid");
    installation.assert_silent(&format!("{AS_NOBODY} sidelane run ./set-uid"));
    installation.assert_explains(&format!("{AS_NOBODY} sidelane run ./capable"), "has file capabilities");
    installation.assert_silent("sidelane run ./capable");
}

#[test]
fn programs_for_another_machine_or_c_library_are_explained() {
    const MACHINE_FIELD: usize = 18;
    const VAX: u8 = 75;
    let installation = Installation::new();
    installation
        .shell("cc seven.c -o foreign && cc seven.c -o musl -Wl,--dynamic-linker=/absent/ld-musl.so.1")
        .success();
    installation.shell(&format!("printf '\\{VAX:o}' | dd of=foreign bs=1 seek={MACHINE_FIELD} conv=notrunc")).success();
    for (command, cause) in [("./foreign", "another architecture"), ("./musl", "linked with musl")] {
        let run = installation.shell(&format!("sidelane run {command}"));
        assert!(run.stderr.lines().next().unwrap().contains(cause), "{run}");
    }
}
