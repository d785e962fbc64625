//! The programs that users build against what is installed: in C with pkg-config, and in Rust from a git URL.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::thread;

use sidelane_testbed::{PATIENCE, Process, eventually, market, patient};
use sidelane_tests::{AS_NOBODY, LIMIT, NOBODY, PORT, Rig, Share, start_agent};

use crate::installed;

const FEED: u16 = 9000;

/// Builds `./NAME` by a shell's `line`, which runs in the checkout and finds the package under `prefix`.
fn compile(rig: &Rig, prefix: &str, name: &str, line: &str) {
    let script = format!("{line} -Wall -Wextra -Werror -o {}", rig.path(name).display());
    let mut shell = Command::new("sh");
    shell.args(["-ec", &script]).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    Process::spawn(shell.env("PKG_CONFIG_PATH", installed(prefix).join("lib/pkgconfig")), LIMIT).wait().success();
}

/// Plays the market for the gateway that `line` starts, with its addresses and its limit added. Returns the share of
/// the market's frames that bypassed the trader's kernel.
fn trade(rig: &Rig, line: &str) -> f64 {
    let start = |words: &str| rig.start(&rig.server, &format!("{line} {words}"));
    market::trade((&rig.client, &rig.server), rig.server.address(FEED), 4000, start).share()
}

/// The path of a program of the crate that was made outside the checkout.
fn built(name: &str) -> String {
    installed("outside").join(name).display().to_string()
}

#[test]
fn the_c_gateway_trades_on_the_debs_shared_library() {
    let rig = Rig::new();
    compile(&rig, "deb/usr", "gateway", "cc examples/c/order-gateway.c $(pkg-config --cflags --libs sidelane-direct)");
    let line = format!("LD_LIBRARY_PATH={} ./gateway server0", installed("deb/usr/lib").display());
    assert_eq!(trade(&rig, &line), 1.0);
}

#[test]
fn a_cpp_program_makes_every_call_on_the_tarballs_static_library() {
    let rig = Rig::new();
    let libraries = "-Wl,-Bstatic $(pkg-config --libs sidelane-direct) -Wl,-Bdynamic -lpthread -ldl -lm";
    let line = format!("c++ -xc++ tests/programs/direct.c $(pkg-config --cflags sidelane-direct) {libraries}");
    compile(&rig, "tarball", "direct", &line);
    let (peer, host) = (&rig.client, &rig.server);
    let (listener, udp) = peer.run(|| (TcpListener::bind("0.0.0.0:7").unwrap(), UdpSocket::bind("0.0.0.0:7").unwrap()));
    thread::spawn(move || listener.incoming().take(2).flatten().for_each(|it| _ = io::copy(&mut &it, &mut &it)));
    thread::spawn(move || {
        let mut room = [0; 16];
        udp.recv_from(&mut room).and_then(|(len, sender)| udp.send_to(&room[..len], sender))
    });
    let mut program = rig.start(host, &format!("./direct server0 {} {}", host.ipv4(), peer.ipv4()));
    program.await_output("listening");
    let (mut stream, mut word) = (patient(peer.run(|| TcpStream::connect(host.address(9)).unwrap())), [0; 4]);
    stream.write_all(b"word").and_then(|()| stream.read_exact(&mut word)).unwrap();
    assert_eq!(&word, b"word");
    let ending = stream.write_all(b"stop").and_then(|()| stream.read(&mut word));
    assert_eq!(ending.unwrap_err().kind(), ErrorKind::ConnectionReset);
    program.wait().success();
}

#[test]
fn the_guides_gateway_trades() {
    let share = trade(&Rig::new(), &built("gateway"));
    assert!(share > 0.9, "{share}");
}

#[test]
fn the_readmes_program_is_accelerated_in_a_new_crate() {
    let rig = Rig::new().with_program("echo-server");
    let _server = rig.start(&rig.server, &format!("./echo-server {PORT}"));
    rig.server.await_port(PORT);
    let line = format!("{} {}", built("snippet"), rig.server.address(PORT));
    Share::during(&rig.client, &rig.server, || _ = rig.start(&rig.client, &line).wait().success()).assert_bypassed();
}

#[test]
fn without_the_agents_code_it_needs_one_that_runs() {
    let rig = Rig::new().with_program("echo-server");
    let _server = rig.start(&rig.server, &format!("./echo-server {PORT}"));
    rig.server.await_port(PORT);
    let alone =
        rig.start(&rig.client, &format!("PATH= {} {}", built("lean"), rig.server.address(PORT))).wait().success();
    assert!(alone.stdout.contains("start `sidelane agent`"), "{alone}");

    let _agent = start_agent(&rig, &rig.client, &format!("--allow-user {NOBODY} --interface client0"));
    rig.write("lean", std::fs::read(built("lean")).unwrap());
    rig.start(&rig.client, "chmod 755 lean").wait().success();
    let line = format!("{AS_NOBODY} ./lean {}", rig.server.address(PORT));
    Share::during(&rig.client, &rig.server, || _ = rig.start(&rig.client, &line).wait().success()).assert_bypassed();
}

/// Runs a client against a server, each with the server's address as its last argument but for `rest`.
fn assert_both_bypass(server: &str, client: &str, rest: &str) {
    let rig = Rig::new();
    let mut serving = rig.start(&rig.server, &format!("{} {}", built(server), rig.server.address(PORT)));
    serving.await_output("listening");
    let line = format!("{} {} {rest}", built(client), rig.server.address(PORT));
    let exchange = || assert!(rig.start(&rig.client, &line).wait().success().stdout.contains("round trips"));
    // The kernel carries a flow while its interface is being attached.
    assert!(eventually(PATIENCE, || Share::both_ways(&rig.client, &rig.server, exchange)
        .iter()
        .all(Share::is_bypassed)));
}

#[test]
fn a_tokio_server_and_client_are_bypassed_by_their_import() {
    assert_both_bypass("tokio-ping-pong serve", "tokio-ping-pong ping", "");
}

#[test]
fn the_first_releases_examples_still_work() {
    assert_both_bypass("tcp-echo-server", "tcp-echo-client", "2000");
    let rig = Rig::new();
    assert_eq!(trade(&rig, &format!("{} server0", built("order-gateway"))), 1.0);

    let mut handler = rig.start(&rig.server, &format!("{} 0.0.0.0:{FEED}", built("feed-handler")));
    handler.await_output("listening");
    let feed = rig.client.run(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    for datagram in [&0_u64.to_be_bytes()[..], &2_u64.to_be_bytes(), b""] {
        feed.send_to(datagram, rig.server.address(FEED)).unwrap();
    }
    assert!(handler.wait().success().stdout.contains("gap: 1 to 1\n2 received, 1 missing"));
    drop(rig);

    let rig = Rig::new();
    rig.start(&rig.server, &format!("{} server0", built("frame-bouncer"))).await_output("bouncing");
}
