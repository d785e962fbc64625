//! The rows, and both ends of those that use sockets.

use std::io::{self, ErrorKind, Read, Write};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;

use crate::game::{LISTENING, Message, Pinger, Seat};
use crate::on_smoltcp;

type Row = (&'static str, fn(Seat) -> io::Result<()>);

pub const ROWS: &[Row] = &[
    ("sockets", blocking),
    ("tokio-kernel", |seat| one_thread().block_on(tokio_on_kernel(seat))),
    ("tokio", |seat| one_thread().block_on(tokio_on_sidelane(seat))),
    ("tokio-task", |seat| as_task(one_thread(), tokio_on_sidelane(seat))),
    ("tokio-workers-kernel", |seat| as_task(workers(), tokio_on_kernel(seat))),
    ("tokio-workers", |seat| as_task(workers(), tokio_on_sidelane(seat))),
    ("mio-kernel", mio_on_kernel),
    ("mio", mio_on_sidelane),
    ("smoltcp", on_smoltcp::play),
];

fn one_thread() -> tokio::runtime::Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn workers() -> tokio::runtime::Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

fn as_task(
    runtime: tokio::runtime::Runtime,
    end: impl Future<Output = io::Result<()>> + Send + 'static,
) -> io::Result<()> {
    runtime.block_on(runtime.spawn(end))?
}

/// Plays on a stream, whose calls are followed by `$wait`.
macro_rules! play {
    ($seat:ident, $stream:ident, $($wait:tt)*) => {{
        let (mut pinger, mut message) = (Pinger::new(), Message::default());
        while !$seat.is_client {
            $stream.read_exact(&mut message)$($wait)*?;
            $stream.write_all(&message)$($wait)*?;
        }
        while let Some(ping) = pinger.ping() {
            $stream.write_all(&ping)$($wait)*?;
            $stream.read_exact(&mut message)$($wait)*?;
            pinger.pong(&message);
        }
        Ok(())
    }};
}

/// Connects or accepts.
macro_rules! meet {
    ($($net:ident)::+, $seat:ident, $($wait:tt)*) => {{
        use $($net)::+::{TcpListener, TcpStream};
        let stream = if $seat.is_client {
            TcpStream::connect($seat.server)$($wait)*?
        } else {
            let listener = TcpListener::bind($seat.server)$($wait)*?;
            println!("{LISTENING}");
            listener.accept()$($wait)*?.0
        };
        stream.set_nodelay(true)?;
        stream
    }};
}

fn blocking(seat: Seat) -> io::Result<()> {
    let mut stream = meet!(sidelane::net, seat,);
    play!(seat, stream,)
}

async fn tokio_on_kernel(seat: Seat) -> io::Result<()> {
    let mut stream = meet!(tokio::net, seat, .await);
    play!(seat, stream, .await)
}

async fn tokio_on_sidelane(seat: Seat) -> io::Result<()> {
    let mut stream = meet!(sidelane::tokio::net, seat, .await);
    play!(seat, stream, .await)
}

/// A stream whose reads first wait for an event.
struct Polled<S, W>(S, W);

impl<S: Read, W: FnMut() -> io::Result<()>> Read for Polled<S, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            self.1()?;
            match self.0.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }
}

impl<S: Write, W> Write for Polled<S, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

macro_rules! on_mio {
    ($name:ident, $($mio:ident)::+) => {
        fn $name(seat: Seat) -> io::Result<()> {
            use $($mio)::+::{Events, Interest, Poll, Token, net};
            let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(8));
            let stream = meet!(std::net, seat,);
            stream.set_nonblocking(true)?;
            let mut stream = net::TcpStream::from_std(stream);
            poll.registry().register(&mut stream, Token(0), Interest::READABLE)?;
            let mut stream = Polled(stream, || poll.poll(&mut events, None));
            play!(seat, stream,)
        }
    };
}

on_mio!(mio_on_kernel, mio);
on_mio!(mio_on_sidelane, sidelane::mio);
