//! Servers that echo small messages.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::thread;

use mio::{Events, Interest, Poll, Token};

const LISTENER: Token = Token(usize::MAX);
/// More than any message, so that one read empties the socket.
const BUFFER: usize = 4096;

pub fn in_one_loop(port: u16) -> io::Result<()> {
    let mut listener = mio::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, port).into())?;
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    let (mut streams, mut buffer) = (Vec::new(), [0; BUFFER]);
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            if event.token() == LISTENER {
                while let Some((mut stream, _)) = unless_empty(listener.accept())? {
                    stream.set_nodelay(true)?;
                    poll.registry().register(&mut stream, Token(streams.len()), Interest::READABLE)?;
                    streams.push(Some(stream));
                }
            } else if let Some(stream) = &mut streams[event.token().0] {
                match unless_empty(stream.read(&mut buffer)) {
                    Ok(Some(len @ 1..)) if stream.write_all(&buffer[..len]).is_ok() => {}
                    Ok(None) => {}
                    _ => streams[event.token().0] = None,
                }
            }
        }
    }
}

pub fn in_threads(port: u16) -> io::Result<()> {
    for stream in TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?.incoming() {
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        thread::spawn(move || {
            let mut buffer = [0; BUFFER];
            while let Ok(len @ 1..) = stream.read(&mut buffer)
                && stream.write_all(&buffer[..len]).is_ok()
            {}
        });
    }
    Ok(())
}

pub fn unless_empty<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
