//! The examples of `sidelane::net`, with the bypass proved by the kernel's counters.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use sidelane_testbed::{Bypass, Host, Network, Process};

const SERVER: &str = env!("CARGO_BIN_EXE_tcp-echo-server");
const CLIENT: &str = env!("CARGO_BIN_EXE_tcp-echo-client");
const FEED_HANDLER: &str = env!("CARGO_BIN_EXE_feed-handler");
const LIMIT: Duration = Duration::from_secs(60);
const PORT: u16 = 7000;

fn listen(host: &Host, program: &str) -> Process {
    let mut process = Process::spawn(host.pinned_command(program).arg(format!("0.0.0.0:{PORT}")), LIMIT);
    process.await_output("listening");
    process
}

#[test]
fn the_echo_client_and_server_bypass_both_kernels() {
    let Network { client, server } = &Network::new();
    let serving = listen(server, SERVER);
    let bypasses = [Bypass::start(client, server), Bypass::start(server, client)];
    let run = Process::spawn(client.pinned_command(CLIENT).args([&server.address(PORT).to_string(), "1000"]), LIMIT);
    assert!(run.wait().success().stdout.starts_with("1000 round trips in Tc mode"));
    assert!(serving.stdout().contains(": accelerated"), "{}", serving.stdout());
    let shares = bypasses.map(|bypass| bypass.share());
    assert!(shares.iter().all(|share| *share > 0.95), "{shares:?}");
}

#[test]
fn the_echo_client_says_why_it_is_not_accelerated() {
    let host = &Network::new().client;
    let _serving = listen(host, SERVER);
    let run = Process::spawn(host.command(CLIENT).arg(format!("127.0.0.1:{PORT}")), LIMIT).wait();
    assert!(run.status.code() == Some(1) && run.stderr == "not accelerated: the peer is on this host\n", "{run}");
}

#[test]
fn the_echo_server_keeps_every_byte_for_a_slow_reader() {
    let Network { client, server } = &Network::new();
    let _serving = listen(server, SERVER);
    let stream = client.run(|| TcpStream::connect(server.address(PORT)).unwrap());
    stream.set_read_timeout(Some(LIMIT)).unwrap();
    let (sent, mut echoed) = (Vec::from_iter((0..8_000_000).map(|at: u32| (at % 251) as u8)), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&sent).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap());
        thread::sleep(Duration::from_millis(500));
        (&stream).read_to_end(&mut echoed).unwrap();
    });
    assert!(echoed == sent, "{} of {} bytes came back", echoed.len(), sent.len());
}

#[test]
fn the_feed_handler_reports_the_gaps_and_no_others() {
    let Network { client, server } = &Network::new();
    let handler = listen(server, FEED_HANDLER);
    let socket = client.run(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    let send = |bytes: &[u8]| _ = socket.send_to(bytes, server.address(PORT)).unwrap();
    // The first datagram has the interface attached. The pauses keep a handler that shares its core from overflowing.
    send(&0_u64.to_be_bytes());
    assert!(sidelane_testbed::eventually(LIMIT, || server.is_attached()));
    thread::sleep(Duration::from_millis(500));
    let bypass = Bypass::start(server, client);
    for number in (1..100).chain(103..700).chain([650]).chain(701..1000_u64) {
        send(&number.to_be_bytes());
        thread::sleep(Duration::from_micros(500));
    }
    send(b"runt");
    send(b"");
    let report = handler.wait().success().stdout;
    let expected = "gap: 100 to 102\ngap: 700 to 700\n997 received, 4 missing, 1 stale, 1 malformed\naccelerated";
    assert!(report.split_once('\n').unwrap().1.starts_with(expected), "{report}");
    assert!(bypass.share() > 0.9, "{}", bypass.share());
}
