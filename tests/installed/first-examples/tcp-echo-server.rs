//! Echoes any number of TCP connections from one thread.
//!
//! `tcp-echo-server 0.0.0.0:7000`

use std::collections::HashMap;
use std::io::ErrorKind::WouldBlock;
use std::io::{self, Read, Write};
use std::process::ExitCode;

use sidelane::net::{TcpListener, TcpStream};
use sidelane::{Events, Interest, Poller};

const LISTENER: usize = 0;

struct Client {
    stream: TcpStream,
    /// What did not fit in the socket. Nothing more is read until it has gone.
    unsent: Vec<u8>,
}

impl Client {
    fn admit(stream: TcpStream, poller: &Poller, key: usize) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        poller.add(&stream, key, Interest::Read)?;
        match stream.acceleration() {
            Ok(mode) => println!("{}: accelerated, {mode:?} mode", stream.peer_addr()?),
            Err(why) => println!("{}: {why}", stream.peer_addr()?),
        }
        Ok(Self { stream, unsent: Vec::new() })
    }

    /// Returns whether the connection is still open.
    fn serve(&mut self, poller: &Poller, key: usize, buffer: &mut [u8]) -> io::Result<bool> {
        let was_stalled = !self.unsent.is_empty();
        if !was_stalled {
            match self.stream.read(buffer)? {
                0 => return Ok(false),
                len => self.unsent.extend_from_slice(&buffer[..len]),
            }
        }
        let sent = match self.stream.write(&self.unsent) {
            Err(error) if error.kind() == WouldBlock => 0,
            outcome => outcome?,
        };
        self.unsent.drain(..sent);
        let is_stalled = !self.unsent.is_empty();
        if is_stalled != was_stalled {
            poller.modify(&self.stream, key, if is_stalled { Interest::Write } else { Interest::Read })?;
        }
        Ok(true)
    }
}

fn serve(address: &str) -> io::Result<()> {
    let (listener, poller) = (TcpListener::bind(address)?, Poller::new()?);
    listener.set_nonblocking(true)?;
    poller.add(&listener, LISTENER, Interest::Read)?;
    println!("listening on {}", listener.local_addr()?);

    let (mut clients, mut last_key) = (HashMap::<usize, Client>::new(), LISTENER);
    let (mut events, mut buffer) = (Events::with_capacity(64), vec![0; 64 << 10]);
    loop {
        poller.wait(&mut events, None)?;
        for key in events.iter().map(|event| event.key()) {
            let Some(client) = clients.get_mut(&key) else {
                last_key += 1;
                match listener.accept().and_then(|(stream, _)| Client::admit(stream, &poller, last_key)) {
                    Ok(client) => _ = clients.insert(last_key, client),
                    Err(error) if error.kind() == WouldBlock => {}
                    Err(error) => eprintln!("cannot accept: {error}"),
                }
                continue;
            };
            if !client.serve(&poller, key, &mut buffer).unwrap_or_else(|error| error.kind() == WouldBlock) {
                clients.remove(&key);
            }
        }
    }
}

fn main() -> ExitCode {
    let Some(address) = std::env::args().nth(1) else {
        eprintln!("usage: tcp-echo-server ADDRESS:PORT");
        return ExitCode::from(2);
    };
    serve(&address).inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
