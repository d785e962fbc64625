//! What a program does with a connection only after thousands of exchanges.

use std::fs;
use std::io::{Read, Write};

use sidelane_tests::{EchoClient, LATENCY, PORT, Rig, Share};

use crate::rig::compile;

/// Has a promoted server take `step` twice. Returns its share of the exchanges after that.
#[track_caller]
fn take(rig: &Rig, step: &str) -> Share {
    let server = rig.serve(LATENCY, &format!("./a.out {PORT} {step}"));
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    let exchange =
        |client: &mut EchoClient| Share::during(&rig.server, &rig.client, || client.exchange_sized(64, 3000));
    exchange(&mut client).assert_bypassed();
    for _ in 0..2 {
        let mut answer = [0; 4];
        client.stream.write_all(b"!").and_then(|()| client.stream.read_exact(&mut answer)).unwrap();
        assert_eq!(&answer, b"done");
    }
    let share = exchange(&mut client);
    client.finish();
    server.wait().success();
    share
}

#[test]
fn a_liburing_ring_gets_the_connection_from_the_kernel() {
    let rig = Rig::new();
    for libraries in ["", "-Wl,--no-as-needed -luring"] {
        compile(&rig, &format!("late.c {libraries}"));
        take(&rig, "ring").assert_in_kernel();
    }
}

#[test]
fn a_plugin_is_found_by_the_run_path_and_its_inline_calls_are_caught_at_each_load() {
    let rig = Rig::new();
    fs::create_dir(rig.path("plugins")).unwrap();
    compile(&rig, "-O2 -shared -fPIC -o plugins/plugin.so inline.c");
    compile(&rig, "late.c -Wl,--enable-new-dtags,-rpath,$ORIGIN/plugins");
    take(&rig, "plugin").assert_bypassed();
}

#[test]
fn a_library_in_another_namespace_gets_the_connection_from_the_kernel() {
    let rig = Rig::new();
    compile(&rig, "late.c");
    take(&rig, "namespace").assert_in_kernel();
}

#[test]
fn a_reopened_stream_is_a_file() {
    let rig = Rig::new();
    compile(&rig, "late.c");
    take(&rig, "freopen").assert_bypassed();
}

#[test]
fn a_child_that_is_spawned_with_a_pidfd_gets_the_connection() {
    let rig = Rig::new();
    compile(&rig, "-shared -fPIC -o spawn.so pidfd_spawn.c");
    compile(&rig, "late.c -Wl,--no-as-needed ./spawn.so");
    for function in ["pidfd_spawn", "pidfd_spawnp"] {
        // The connection returns to its lane when the agent next looks, which may be after the exchanges.
        let _ = take(&rig, function);
    }
}
