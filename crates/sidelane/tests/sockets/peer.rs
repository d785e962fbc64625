//! The other end, on the kernel's sockets, and how the cases talk to it.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

const IPV4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0x18, 0, 0, 0, 0, 0, 2);

/// Echoes, over TCP and UDP.
pub const ECHO: SocketAddr = at(7);
pub const ECHO_V6: SocketAddr = SocketAddr::new(std::net::IpAddr::V6(IPV6), 7);
/// Connects to the port that it is sent, and echoes there.
pub const CALL_BACK: SocketAddr = at(8);
/// Echoes one [`chat`], pauses, and reports on the rest.
pub const SINK: SocketAddr = at(9);
/// Echoes one [`chat`], and resets the connection at the next byte.
pub const RESET: SocketAddr = at(10);
pub const CLOSED: SocketAddr = at(11);

/// Each datagram for this port is echoed to [`GROUP`], at the port that it came from.
pub const RELAY: SocketAddr = at(12);
pub const GROUP: Ipv4Addr = Ipv4Addr::new(239, 18, 0, 1);

/// What a case prints to have the sink's report added to its transcript.
pub const SENT_TO_SINK: &str = "sent to the sink";
pub const ROUNDS: u64 = 500;

const fn at(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(IPV4), port)
}

/// Exchanges enough small messages with an echo for the counters to tell who carried them.
pub fn chat(mut stream: impl Read + Write) {
    for round in rounds() {
        let mut answer = [0; 8];
        stream.write_all(&round.to_be_bytes()).unwrap();
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(u64::from_be_bytes(answer), round);
    }
}

/// The first few are slow, since promotions go on in the background and all rounds could be over before them.
pub fn rounds() -> impl Iterator<Item = u64> {
    (0..ROUNDS).inspect(|round| thread::sleep(Duration::from_millis(if *round < 10 { 10 } else { 0 })))
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

/// Serves in the calling thread's namespace from now on. Returns the sink's reports.
pub fn start() -> Receiver<String> {
    let (report, reports) = mpsc::channel();
    serve(ECHO, echo);
    serve(CALL_BACK, |mut stream| {
        let mut port = [0; 2];
        stream.read_exact(&mut port)?;
        echo(TcpStream::connect((stream.peer_addr()?.ip().to_canonical(), u16::from_be_bytes(port)))?)
    });
    serve(SINK, move |mut stream| {
        echo_chat(&stream)?;
        thread::sleep(Duration::from_millis(300));
        let mut rest = Vec::new();
        let ending = stream.read_to_end(&mut rest).map_err(|error| error.kind());
        report.send(format!("{ending:?}, intact: {}\n", rest == pattern(rest.len()))).map_err(io::Error::other)
    });
    serve(RESET, |mut stream| {
        echo_chat(&stream)?;
        stream.read_exact(&mut [0])?;
        Ok(rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?)
    });
    let relay = UdpSocket::bind(RELAY).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 64];
        while let Ok((len, from)) = relay.recv_from(&mut buffer) {
            relay.send_to(&buffer[..len], (GROUP, from.port())).unwrap();
        }
    });
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, ECHO.port())).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 1 << 16];
        while let Ok((len, from)) = socket.recv_from(&mut buffer) {
            socket.send_to(&buffer[..len], from).unwrap();
        }
    });
    reports
}

fn serve(address: SocketAddr, handle: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) {
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, address.port())).unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(stream));
        }
    });
}

fn echo(stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    io::copy(&mut &stream, &mut &stream).map(drop)
}

fn echo_chat(mut stream: &TcpStream) -> io::Result<()> {
    io::copy(&mut stream.take(8 * ROUNDS), &mut stream).map(drop)
}
