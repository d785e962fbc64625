//! Under the preload library, a message costs one system call: the kick.

use std::fs;

use sidelane_tests::{EchoClient, LATENCY, PORT, Rig};

#[test]
fn an_exchange_makes_no_system_call_but_the_kick() {
    let rig = Rig::new();
    rig.write("echo.c", include_str!("../programs/echo.c"));
    rig.start(&rig.server, "gcc -o echo echo.c").wait().success();
    let server = rig.start(&rig.server, &format!("strace -o trace ./sidelane run {LATENCY} -- ./echo {PORT}"));
    rig.server.await_port(PORT);
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    rig.exchange(&mut client).assert_bypassed();
    client.finish();
    server.wait().success();

    let trace = fs::read_to_string(rig.path("trace")).unwrap();
    let is_kick = |call: &&str| call.starts_with("sendto(") && call.contains(r#""", 0,"#);
    let steady: Vec<_> = trace.lines().skip_while(|call| !is_kick(call)).skip(200).take(2500).collect();
    // A tracer that stalls the program lets the background thread take over, and it is then woken to let go.
    let is_handover = |call: &&str| call.starts_with("futex(") || call.contains(r#""\1\0\0\0\0\0\0\0", 8)"#);
    // A client that loses its core makes the lane probe, and then ask whether the answers went to the kernel.
    let is_after_a_stall = |call: &&str| call.contains("SO_MEMINFO");
    let others: Vec<_> =
        steady.iter().filter(|call| !is_kick(call) && !is_handover(call) && !is_after_a_stall(call)).collect();
    assert!(others.is_empty(), "{others:#?}");
    assert!(steady.iter().copied().filter(is_kick).count() > 2000, "{steady:#?}");
}
