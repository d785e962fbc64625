//! What a program is told at launch and at exit: `--strict`, `--summary`, misspelt settings and Onload's variables.

use sidelane_testbed::Finished;
use sidelane_tests::{AS_NOBODY, LATENCY, PORT, Rig, agent_pid, assert_explained};

const PRELOAD: &str = "LD_PRELOAD=./libsidelane_preload.so";

fn run(rig: &Rig, line: &str) -> Finished {
    rig.start(&rig.client, line).wait()
}

#[test]
fn strict_stops_what_cannot_be_accelerated() {
    let rig = Rig::new();
    rig.write("fixed.c", "int puts(const char *); int main(void) { return puts(\"ran\") < 0; }");
    run(&rig, "cc -static fixed.c -o fixed").success();
    for (line, cause) in [
        (format!("{AS_NOBODY} ./sidelane run --strict echo ran"), "no agent is running"),
        (format!("{AS_NOBODY} env EF_NO_FAIL=0 {PRELOAD} echo ran"), "no agent is running"),
        (format!("SIDELANE_STRICT=1 SIDELANE_SPINN=1 {PRELOAD} echo ran"), "SIDELANE_SPINN is not a setting"),
        ("./sidelane run --strict --interface eth9 echo ran".into(), "eth9"),
        ("EF_NO_FAIL=0 EF_INTERFACE_WHITELIST=eth9 ./sidelane run echo ran".into(), "eth9"),
        ("./sidelane run --strict ./fixed".into(), "statically linked"),
    ] {
        let run = run(&rig, &line);
        assert!(run.status.code() == Some(125) && run.stdout.is_empty() && run.stderr.contains(cause), "{run}");
    }
    let run = run(&rig, "./sidelane run --strict --interface client0 echo ran").success();
    assert_eq!((run.stdout.as_str(), run.stderr.as_str()), ("ran\n", ""));
}

#[test]
fn the_summary_says_what_was_bypassed_and_why_the_rest_was_not() {
    let rig = Rig::new().with_program("echo-server");
    let _server = rig.start(&rig.server, &format!("./echo-server {PORT}"));
    rig.server.await_port(PORT);
    // The promotion goes on beside the program.
    let client = format!("(sleep 0.3; echo hello) | socat -t 0.5 - TCP:{},shut-none", rig.server.address(PORT));
    rig.write("client.sh", format!("/bin/true; {client}; exit 0"));
    for shell in ["sh", "bash"] {
        let bypassed = run(&rig, &format!("./sidelane run --summary {LATENCY} {shell} client.sh")).success();
        let lines: Vec<_> = bypassed.stderr.lines().collect();
        assert!(
            lines.len() == 2 && lines[0].contains("1 socket accelerated") && lines[0].contains("6 bytes out"),
            "{bypassed}"
        );
        assert!(lines[1].starts_with(&format!("sidelane: {shell} (pid ")), "{bypassed}");
    }
    for flags in ["--exclude-port 6000-7999", "--port 80,443"] {
        let kept = run(&rig, &format!("./sidelane run --summary {LATENCY} {flags} sh client.sh")).success();
        assert!(kept.stdout == "hello\n" && kept.stderr.contains("1 socket in the kernel (PortExcluded)"), "{kept}");
    }
}

#[test]
fn a_misspelt_variable_stops_the_launcher_and_is_named_by_the_library() {
    let rig = Rig::new();
    let message = "SIDELANE_PROFIL is not a setting; the nearest is SIDELANE_PROFILE";
    let launched = run(&rig, "SIDELANE_PROFIL=latency ./sidelane run echo ran");
    assert!(launched.status.code() == Some(2) && launched.stderr.contains(message), "{launched}");
    assert_explained(&run(&rig, &format!("SIDELANE_PROFIL=latency {PRELOAD} true")).success().stderr, &[message]);
}

#[test]
fn onloads_command_line_accelerates_and_its_other_variables_get_one_line() {
    let rig = Rig::new().with_program("echo-server");
    let onload = "EF_POLL_USEC=100000 EF_NAME=a EF_MAX_PACKETS=9 ./sidelane run -p latency";
    rig.write("server.sh", format!("/bin/true; ./echo-server {PORT}"));
    let server = rig.start(&rig.server, &format!("{onload} bash server.sh"));
    rig.echo_session(PORT).assert_bypassed();
    assert_eq!(server.stderr(), "sidelane: ignoring these settings of Onload's: EF_MAX_PACKETS, EF_NAME\n");
}

#[test]
fn dont_accelerate_leaves_the_host_alone() {
    let rig = Rig::new().with_program("echo-server");
    let server = rig.start(&rig.server, &format!("EF_DONT_ACCELERATE=1 ./sidelane run {LATENCY} ./echo-server {PORT}"));
    rig.echo_session(PORT).assert_in_kernel();
    assert_explained(&server.stderr(), &["EF_DONT_ACCELERATE"]);
    assert_eq!(agent_pid(&rig.server), None);
}

#[test]
fn an_excluded_interface_is_never_attached_even_if_it_is_named() {
    let rig = Rig::new().with_program("echo-server");
    let both = "EF_INTERFACE_WHITELIST=server0 EF_INTERFACE_BLACKLIST=server0";
    for launcher in ["./sidelane run --exclude-interface server0".into(), format!("{both} ./sidelane run")] {
        let _server = rig.start(&rig.server, &format!("{launcher} {LATENCY} ./echo-server {PORT}"));
        rig.echo_session(PORT).assert_in_kernel();
        assert!(!rig.server.is_attached());
    }
}

#[test]
fn the_library_pins_as_the_launcher_does() {
    let rig = Rig::new();
    let cpu = rig.server.cpu();
    let run = run(&rig, &format!("SIDELANE_CPU={cpu} {PRELOAD} grep Cpus_allowed_list /proc/self/status")).success();
    assert_eq!(run.stdout, format!("Cpus_allowed_list:\t{cpu}\n"));
}
