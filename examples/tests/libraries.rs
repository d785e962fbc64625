//! The examples that run other libraries on sidelane, with the bypass proved by the kernel's counters.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread;

use sidelane_testbed::{Bypass, Network, PATIENCE, Process, eventually, patient};
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, ServerConnection, StreamOwned};
use tokio_tungstenite::tungstenite::{self, Message};

const ROUNDS: usize = 3000;

#[test]
fn hyper_answers_without_its_kernel() {
    let Network { client, server } = &Network::new();
    let mut hyper = Process::spawn(server.command(env!("CARGO_BIN_EXE_hyper-server")).arg("0.0.0.0:80"), PATIENCE);
    hyper.await_output("listening");
    let fetch = |count| client.tool("curl", &format!("--silent --noproxy * http://{}/[1-{count}]", server.ipv4()));
    fetch(1);
    assert!(eventually(PATIENCE, || !fetch(20).is_empty() && server.is_attached()));
    let bypass = Bypass::start(server, client);
    assert_eq!(fetch(ROUNDS), String::from_iter((1..=ROUNDS).map(|page| format!("you asked for /{page}\n"))));
    assert!(bypass.share() > 0.9, "{}", bypass.share());
}

/// Writes `certificate.pem` for `address`, and gives a server's settings with it.
fn certify(folder: &Path, address: &str) -> ServerConfig {
    let words = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out certificate.pem -subj /CN=test \
         -addext subjectAltName=IP:{address} -addext basicConstraints=critical,CA:FALSE"
    );
    Process::spawn(Command::new("openssl").args(words.split(' ')).current_dir(folder), PATIENCE).wait().success();
    let certificate = CertificateDer::from_pem_file(folder.join("certificate.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(folder.join("key.pem")).unwrap();
    #[allow(deprecated, reason = "it is the provider that the example has")]
    let config =
        ServerConfig::builder_with_provider(ring::default_provider().into()).with_safe_default_protocol_versions();
    config.unwrap().with_no_client_auth().with_single_cert(vec![certificate], key).unwrap()
}

#[test]
fn the_websocket_client_converses_over_tls_without_its_kernel() {
    let (Network { client, server }, folder) = (&Network::new(), tempfile::tempdir().unwrap());
    let tls = Arc::new(certify(folder.path(), &server.ipv4().to_string()));
    let listener = server.run(|| TcpListener::bind(server.address(443)).unwrap());
    let requests = String::from_iter((0..ROUNDS).map(|round| format!("quote {round}\n")));
    fs::write(folder.path().join("requests"), &requests).unwrap();
    let mut command = client.command(env!("CARGO_BIN_EXE_websocket-client"));
    command.args([&format!("wss://{}/quotes", server.ipv4()), "certificate.pem"]).current_dir(&folder);
    let asking = Process::spawn(command.stdin(File::open(folder.path().join("requests")).unwrap()), PATIENCE);

    listener.set_nonblocking(true).unwrap();
    let mut accepted = None;
    assert!(eventually(PATIENCE, || listener.accept().map(|(stream, _)| accepted = Some(stream)).is_ok()));
    let stream = StreamOwned::new(ServerConnection::new(tls).unwrap(), patient(accepted.unwrap()));
    let mut socket = tungstenite::accept(stream).unwrap();
    assert!(eventually(PATIENCE, || client.is_attached()));
    let bypass = Bypass::start(client, server);
    while let Message::Text(request) = socket.read().unwrap() {
        socket.send(request.to_uppercase().into()).unwrap();
    }
    assert_eq!(asking.wait().success().stdout, requests.to_uppercase());
    assert!(bypass.share() > 0.9, "{}", bypass.share());
}

#[test]
fn smoltcp_echoes_every_byte_at_an_address_that_no_kernel_has() {
    let Network { client, server } = &Network::new();
    let mut command = server.command(env!("CARGO_BIN_EXE_smoltcp-echo-server"));
    let mut echo = Process::spawn(command.args([server.interface(), "198.18.0.9/24", "7"]), PATIENCE);
    echo.await_output("listening");
    let bypass = Bypass::start(server, client);
    let streams = [(); 2].map(|()| patient(client.run(|| TcpStream::connect("198.18.0.9:7").unwrap())));
    let sent = Vec::from_iter((0..500_000).map(|at: u32| (at % 251) as u8));
    for mut stream in &streams {
        let mut echoed = Vec::new();
        thread::scope(|scope| {
            let sent = &sent;
            scope.spawn(move || stream.write_all(sent).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap());
            stream.read_to_end(&mut echoed).unwrap();
        });
        assert!(echoed == sent, "{} of {} bytes came back", echoed.len(), sent.len());
    }
    assert!(bypass.frames() > 20 && bypass.kernel_packets() == 0);
}
