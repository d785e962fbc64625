//! The examples of `sidelane::net`, with the bypass proved by the kernel's counters.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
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
    let _plain = host.run(|| TcpListener::bind(("127.0.0.1", PORT))).unwrap();
    let run = Process::spawn(host.command(CLIENT).arg(format!("127.0.0.1:{PORT}")), LIMIT).wait();
    let reason = "not accelerated: the peer is on this host, and has not asked for a pipe; \
        run it under sidelane too, or look at its reason\n";
    assert!(run.status.code() == Some(1) && run.stderr == reason, "{run}");
}

#[test]
fn the_echo_client_and_server_share_a_pipe_on_one_host() {
    let Network { client, server } = &Network::local();
    let _serving = listen(server, SERVER);
    let run = Process::spawn(client.pinned_command(CLIENT).args([&server.address(PORT).to_string(), "20000"]), LIMIT);
    assert!(run.wait().success().stdout.starts_with("20000 round trips in Pipe mode"));
    assert!(server.counters().kernel_packets() < 4000, "{}", server.counters().kernel_packets());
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

#[test]
fn the_feed_handler_fills_each_lines_gaps_from_the_other() {
    let network = &Network::new();
    let Network { client, server } = network;
    network.add_second_link();
    let words = [format!("0.0.0.0:{PORT}"), "239.18.0.1@198.18.0.2".into(), "239.18.1.1@198.18.1.2".into()];
    let mut handler = Process::spawn(server.pinned_command(FEED_HANDLER).args(words), LIMIT);
    handler.await_output("listening");
    let lines = [0, 1].map(|line| (client.run(|| UdpSocket::bind(format!("198.18.{line}.1:0")).unwrap()), line));
    let send = |line: usize, bytes: &[u8]| {
        lines[line].0.send_to(bytes, format!("239.18.{}.1:{PORT}", lines[line].1)).unwrap();
        thread::sleep(Duration::from_micros(100));
    };
    let (read_from_kernel, mut runts) = (|| server.counters().get("UdpInDatagrams"), 0);
    assert!(sidelane_testbed::eventually(LIMIT, || {
        let before = read_from_kernel();
        (0..20).for_each(|runt| send(runt % 2, b"runt"));
        thread::sleep(Duration::from_millis(50));
        runts += 20;
        read_from_kernel() == before
    }));
    // B is three behind. Both lack 500, and B goes down before A drops 900.
    let before = read_from_kernel();
    let on_a =
        |number: &u64| number % 7 != 3 && ![500, 900].contains(number) || (801..900).contains(number) || *number > 900;
    let on_b = |number: &u64| number % 7 != 5 && *number != 500 && *number <= 800;
    for number in 0..1000_u64 {
        Some(number).filter(on_a).inspect(|number| send(0, &number.to_be_bytes()));
        number.checked_sub(3).filter(on_b).inspect(|number| send(1, &number.to_be_bytes()));
    }
    send(0, b"");
    let report = handler.wait().success().stdout;
    let received = (0..1000).filter(on_a).count() + (0..1000).filter(on_b).count();
    let counts = format!("{received} received, 2 missing, {} stale, {runts} malformed", received - 998);
    assert!(report.contains(&format!("\ngap: 500 to 500\ngap: 900 to 900\n{counts}\naccelerated")), "{report}");
    assert_eq!(read_from_kernel(), before);
}
