//! Settings reach the preload library, with the launcher or without it.

use sidelane_tests::{LATENCY, PORT, Rig};

fn preload(rig: &Rig) -> String {
    format!("LD_PRELOAD={}", rig.path("libsidelane_preload.so").display())
}

#[test]
fn plain_ld_preload_accelerates() {
    let rig = Rig::new().with_program("echo-server");
    let _server = rig.start(&rig.server, &format!("{} SIDELANE_PROFILE=latency ./echo-server {PORT}", preload(&rig)));
    rig.echo_session(PORT).assert_bypassed();
}

#[test]
fn a_named_interface_is_attached_before_any_flow() {
    let rig = Rig::new().with_program("echo-server");
    let flags = format!("{LATENCY} --interface {}", rig.server.interface());
    let _server = rig.serve(&flags, &format!("./echo-server {PORT}"));
    let was_attached = rig.server.is_attached();
    rig.echo_session(PORT).assert_bypassed();
    assert!(was_attached);
}

#[test]
fn a_bad_flag_stops_the_launcher() {
    let rig = Rig::new().with_program("echo-server");
    let run = rig.launch(&rig.server, "--profile fast", &format!("./echo-server {PORT}")).wait();
    assert!(run.status.code() == Some(2) && run.stderr.contains(r#"--profile (SIDELANE_PROFILE) is "fast""#), "{run}");
    assert_eq!(rig.server.pids(), []);
}

#[test]
fn a_bad_variable_is_named_by_the_library_and_the_program_runs() {
    let rig = Rig::new().with_program("echo-server");
    let server = rig.start(&rig.server, &format!("{} SIDELANE_PROFILE=fast ./echo-server {PORT}", preload(&rig)));
    let share = rig.echo_session(PORT);
    sidelane_tests::assert_explained(&server.stderr(), &[r#"--profile (SIDELANE_PROFILE) is "fast""#]);
    share.assert_in_kernel();
}
