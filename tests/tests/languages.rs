//! An echo server on each common runtime.

use sidelane_testbed::eventually;
use sidelane_tests::{EAGER, EchoClient, LATENCY, PATIENCE, PORT, Rig, Share};

/// Several connections take turns and then end, one by one, while the rest go on.
fn assert_echoes(rig: &Rig, line: &str) {
    let server = rig.serve(LATENCY, &format!("{line} {PORT}"));
    let share = Share::during(&rig.server, &rig.client, || {
        let mut clients: Vec<_> = (0..4).map(|_| EchoClient::new(&rig.client, rig.server.address(PORT))).collect();
        while !clients.is_empty() {
            for _ in 0..100 {
                clients.iter_mut().for_each(|client| client.exchange(5));
            }
            clients.remove(0).finish();
        }
    });
    assert_eq!(server.stderr(), "");
    share.assert_bypassed();
}

#[test]
fn python_asyncio() {
    let rig = Rig::new();
    rig.write("echo.py", include_str!("../programs/echo.py"));
    assert_echoes(&rig, "python3 echo.py");
}

#[test]
fn node() {
    let rig = Rig::new();
    rig.write("echo.js", include_str!("../programs/echo.js"));
    assert_echoes(&rig, "node echo.js");
}

#[test]
fn the_workers_of_a_node_cluster() {
    let rig = Rig::new();
    rig.write("echo.js", include_str!("../programs/echo.js"));
    rig.write("workers.js", "const c = require('cluster'); c.isMaster ? [c.fork(), c.fork()] : require('./echo.js');");
    let _server = rig.serve(EAGER, &format!("node workers.js {PORT}"));
    for _ in 0..4 {
        let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
        assert!(eventually(PATIENCE, || rig.exchange(&mut client).is_bypassed()), "{}", rig.status(""));
        client.finish();
    }
}

#[test]
fn java_nio() {
    let rig = Rig::new();
    rig.write("Echo.java", include_str!("../programs/Echo.java"));
    assert_echoes(&rig, "java Echo.java");
}

#[test]
fn tokio() {
    assert_echoes(&Rig::new().with_program("tokio-echo"), "./tokio-echo");
}
