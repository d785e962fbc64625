//! Large transfers by socat, curl and iperf3.

use std::fs;
use std::io::Write;

use sidelane_testbed::eventually;
use sidelane_tests::{AUTO, EchoClient, KEEP_BULK, LATENCY, PATIENCE, PORT, Rig, Share, agent_pid, http, random_bytes};

#[track_caller]
fn assert_received(rig: &Rig, sent: &[u8]) {
    let received = fs::read(rig.path("received")).unwrap();
    let first_change = || sent.iter().zip(&received).position(|(sent, received)| sent != received);
    assert!(received == sent, "{} of {} bytes arrived; changed at {:?}", received.len(), sent.len(), first_change());
    fs::remove_file(rig.path("received")).unwrap();
}

/// Moves a file to an accelerated server and then from it. Returns the shares of the client and the server, each time.
fn socat_each_way(flags: &str, accelerate_client: bool) -> [[Share; 2]; 2] {
    let rig = Rig::new();
    // Under `latency` its start is in a lane, whose frames may be a fortieth of the size of the kernel's.
    let sent = random_bytes(if flags == LATENCY { 400_000_000 } else { 100_000_000 });
    rig.start(&rig.server, "mkfifo sent").wait().success();
    let (listen, connect) = (format!("TCP-LISTEN:{PORT},reuseaddr"), format!("TCP:{}", rig.server.address(PORT)));
    let upload = (format!("socat -u {listen} CREATE:received"), format!("socat -u OPEN:sent {connect}"));
    let download = (format!("socat -u OPEN:sent {listen}"), format!("socat -u {connect} CREATE:received"));

    let mut had_agent = true;
    let shares = [upload, download].map(|(server, client)| {
        let mut pipe = fs::OpenOptions::new().read(true).write(true).open(rig.path("sent")).unwrap();
        let server = rig.serve(flags, &server);
        // The kernel counts each freeze.
        let freezes = || [&rig.client, &rig.server].map(|host| host.counters().get("TcpEstabResets"));
        let before = freezes();
        had_agent &= agent_pid(&rig.server).is_some();
        let shares = Share::both_ways(&rig.client, &rig.server, || {
            let client = if accelerate_client {
                rig.launch(&rig.client, flags, &client)
            } else {
                rig.start(&rig.client, &client)
            };
            // A receiver that has fallen behind may have no moment at which it can be promoted, so the file begins slowly.
            let mut rest = &sent[..];
            let is_promoted = || {
                pipe.write_all(rest.split_off(..1).unwrap()).unwrap();
                let now = freezes();
                let has_begun = fs::metadata(rig.path("received")).is_ok_and(|file| file.len() > 0);
                has_begun && (flags != KEEP_BULK || (now[1] > before[1] && (now[0] > before[0] || !accelerate_client)))
            };
            assert!(eventually(PATIENCE, is_promoted), "the connection stays in the kernel");
            // Without a reader of our own, a write fails once socat has gone.
            let mut writer = fs::OpenOptions::new().write(true).open(rig.path("sent")).unwrap();
            drop(pipe);
            writer.write_all(rest).unwrap();
            drop(writer);
            assert_eq!([client, server].map(|end| end.wait().success().stderr), ["", ""]);
        });
        assert_received(&rig, &sent);
        shares
    });
    assert!(had_agent, "not bypassed: no agent was running");
    shares
}

#[test]
fn socat_moves_a_file_each_way_in_lanes() {
    Share::assert_all_bypassed(socat_each_way(KEEP_BULK, true).as_flattened());
}

#[test]
fn socat_moves_a_file_each_way_with_a_plain_peer_in_lanes() {
    Share::assert_all_bypassed(&socat_each_way(KEEP_BULK, false).map(|[_, server]| server));
}

#[test]
fn socat_moves_a_file_each_way_in_the_kernel_under_either_profile() {
    socat_each_way(LATENCY, true).as_flattened().iter().for_each(Share::assert_in_kernel);
    socat_each_way(AUTO, false).iter().for_each(|[_, server]| server.assert_in_kernel());
}

#[test]
fn a_connection_leaves_for_bulk_and_returns_for_messages() {
    let rig = Rig::new();
    let _server = rig.serve(LATENCY, &format!("socat -b 65536 TCP-LISTEN:{PORT},nodelay PIPE"));
    let mut client = EchoClient::new(&rig.client, rig.server.address(PORT));
    let mut share = |length| Share::during(&rig.server, &rig.client, || client.exchange_sized(length, 300));
    for _ in 0..2 {
        assert!(eventually(PATIENCE, || share(100).is_bypassed()), "{}", rig.status(""));
        let _leaving = share(30_000);
        share(30_000).assert_in_kernel();
        assert!(rig.status("").contains("--keep-bulk"), "{}", rig.status(""));
    }
}

#[test]
fn curl_downloads_a_file() {
    let rig = Rig::new();
    let sent = random_bytes(50_000_000);
    rig.write("sent", &sent);
    let _nginx = rig.start(&rig.server, &http::nginx(&rig));
    rig.server.await_port(PORT);

    let curl = format!("curl -q -fsS --noproxy * -o received http://{}/sent", rig.server.address(PORT));
    let share =
        Share::during(&rig.client, &rig.server, || _ = rig.launch(&rig.client, KEEP_BULK, &curl).wait().success());
    assert_received(&rig, &sent);
    share.assert_bypassed();
}

#[test]
fn iperf3_runs_in_each_direction() {
    let rig = Rig::new();
    let shares = ["", "--reverse"].map(|direction| {
        let server = rig.serve(KEEP_BULK, &format!("iperf3 --server --one-off --port {PORT}"));
        let client = format!("iperf3 --client {} --port {PORT} --bytes 200M --format m {direction}", rig.server.ipv4());
        Share::both_ways(&rig.client, &rig.server, || {
            let report = rig.launch(&rig.client, KEEP_BULK, &client).wait().success();
            // The test ends when one side has counted its bytes, with some still on their way.
            let summary = report.stdout.lines().find(|line| line.trim_end().ends_with("receiver"));
            let megabytes = summary.and_then(|line| line.split(" MBytes").next()?.rsplit(' ').next()?.parse().ok());
            assert!(megabytes.is_some_and(|received: f64| (180.0..220.0).contains(&received)), "{report}");
            server.wait().success();
        })
    });
    // A receiver that the bulk reaches before its promotion may stay in the kernel, so only the senders count.
    let [[uploader, _], [_, source]] = shares;
    Share::assert_all_bypassed(&[uploader, source]);
}
