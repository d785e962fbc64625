//! Clients with one message in flight, and the servers that only they need.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};

use sidelane_testbed::{PATIENCE, patient};

use super::stages::Terms;

const DATAGRAM: [u8; 32] = [7; 32];

/// Asks an echo server from each of so many UDP sockets in turn.
pub fn ask_as_peers(terms: &Terms, peers: usize) -> io::Result<()> {
    let sockets = (0..peers).map(|_| datagram_client(terms)).collect::<io::Result<Vec<_>>>()?;
    let mut turns = sockets.iter().cycle();
    terms.repeat(|| {
        let (socket, mut answer) = (turns.next().expect("there are peers"), [0; DATAGRAM.len()]);
        socket.send(&DATAGRAM).and_then(|_| socket.recv(&mut answer)).map(|_| assert_eq!(answer, DATAGRAM))
    })
}

pub fn echo_datagrams(port: u16) -> io::Result<()> {
    let (socket, mut buffer) = (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?, [0; 2048]);
    loop {
        let (len, peer) = socket.recv_from(&mut buffer)?;
        socket.send_to(&buffer[..len], peer)?;
    }
}

/// Sends messages of `len` bytes, and reads each back.
pub fn ask_at_length(terms: &Terms, len: usize) -> io::Result<()> {
    let message: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
    let (mut stream, mut answer) = (patient(TcpStream::connect(terms.server)?), vec![0; len]);
    terms.repeat(|| {
        stream.write_all(&message).and_then(|()| stream.read_exact(&mut answer))?;
        assert!(answer == message, "a wrong reply");
        Ok(())
    })
}

/// Echoes each message of `len` bytes once it has all of it.
pub fn echo_at_length(port: u16, len: usize) -> io::Result<()> {
    let mut message = vec![0; len];
    for stream in TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?.incoming() {
        let mut stream = patient(stream?);
        while stream.read_exact(&mut message).and_then(|()| stream.write_all(&message)).is_ok() {}
    }
    Ok(())
}

/// Publishes to an MQTT 3.1.1 broker on one connection, and waits for each message on another.
pub fn publish(terms: &Terms) -> io::Result<()> {
    const CONNECT: &[u8] = b"\x10\x0c\x00\x04MQTT\x04\x02\x00\x00\x00\x00";
    const SUBSCRIBE: &[u8] = b"\x82\x06\x00\x01\x00\x01t\x00";
    const PUBLISH: &[u8] = b"\x30\x23\x00\x01ta message of thirty-two bytes...";
    let expect = |mut stream: &TcpStream, packet: &[u8]| {
        let answer = &mut [0; PUBLISH.len()][..packet.len()];
        stream.read_exact(answer).map(|()| assert_eq!(answer, packet))
    };
    let connect = || {
        let mut stream = patient(TcpStream::connect(terms.server)?);
        stream.write_all(CONNECT).and_then(|()| expect(&stream, b"\x20\x02\x00\x00")).map(|()| stream)
    };
    let (mut publisher, mut subscriber) = (connect()?, connect()?);
    subscriber.write_all(SUBSCRIBE).and_then(|()| expect(&subscriber, b"\x90\x03\x00\x01\x00"))?;
    terms.repeat(|| publisher.write_all(PUBLISH).and_then(|()| expect(&subscriber, PUBLISH)))
}

/// Asks a name server for `a.test`, `burst` times at once.
pub fn resolve(terms: &Terms, burst: usize) -> io::Result<()> {
    const QUERY: &[u8] = b"id\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x01a\x04test\x00\x00\x01\x00\x01";
    let (socket, mut answer) = (datagram_client(terms)?, [0; 512]);
    terms.repeat(|| {
        (0..burst).try_for_each(|_| socket.send(QUERY).map(drop))?;
        let has_address = |answer: &[u8]| answer.windows(4).any(|bytes| bytes == [192, 0, 2, 1]);
        (0..burst).try_for_each(|_| socket.recv(&mut answer).map(|len| assert!(has_address(&answer[..len]))))
    })
}

fn datagram_client(terms: &Terms) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(terms.server).and(socket.set_read_timeout(Some(PATIENCE))).map(|()| socket)
}
