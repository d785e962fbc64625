//! The rows that use sockets.

use std::io::{self, ErrorKind, Read, Write};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};

use crate::game::{Player, Seat, turn};

/// Where a row runs on tokio: in the future of `block_on`, in a task on that thread, or in a task of two workers.
pub const MAIN: u8 = 0;
pub const TASK: u8 = 1;
pub const WORKERS: u8 = 2;

pub fn blocking(seat: &Seat) -> io::Result<Player> {
    let (is_client, mut stream) = (seat.is_client(), sidelane::net::TcpStream::from(seat.meet(true)?));
    stream.accelerate()?;
    Ok(Box::new(move || turn!(is_client, stream,)))
}

pub fn tokio_on_kernel<const PLACE: u8>(seat: &Seat) -> io::Result<Player> {
    on_tokio(seat, PLACE, tokio::net::TcpStream::from_std)
}

pub fn tokio_on_sidelane<const PLACE: u8>(seat: &Seat) -> io::Result<Player> {
    on_tokio(seat, PLACE, |stream| {
        let stream = sidelane::tokio::net::TcpStream::from_std(stream)?;
        stream.accelerate()?;
        Ok(stream)
    })
}

fn on_tokio<S: AsyncRead + AsyncWrite + Unpin + Send + 'static>(
    seat: &Seat,
    place: u8,
    convert: fn(std::net::TcpStream) -> io::Result<S>,
) -> io::Result<Player> {
    let mut builder = if place == WORKERS { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let (runtime, is_client, plain) =
        (builder.worker_threads(2).enable_all().build()?, seat.is_client(), seat.meet(false)?);
    let mut stream = Some(run(&runtime, place, async move { convert(plain) })?);
    Ok(Box::new(move || {
        let mut lent = stream.take().expect("the last turn has given it back");
        let (times, lent) = run(&runtime, place, async move { Ok((turn!(is_client, lent, .await)?, lent)) })?;
        stream = Some(lent);
        Ok(times)
    }))
}

fn run<T: Send + 'static>(
    runtime: &Runtime,
    place: u8,
    work: impl Future<Output = io::Result<T>> + Send + 'static,
) -> io::Result<T> {
    if place == MAIN { runtime.block_on(work) } else { runtime.block_on(runtime.spawn(work))? }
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
        pub fn $name(seat: &Seat) -> io::Result<Player> {
            use $($mio)::+::{Events, Interest, Poll, Token, net};
            let (mut poll, mut events, is_client) = (Poll::new()?, Events::with_capacity(8), seat.is_client());
            let mut stream = net::TcpStream::from_std(seat.meet(false)?);
            poll.registry().register(&mut stream, Token(0), Interest::READABLE)?;
            let mut stream = Polled(stream, move || poll.poll(&mut events, None));
            Ok(Box::new(move || turn!(is_client, stream,)))
        }
    };
}

on_mio!(mio_on_kernel, mio);
on_mio!(mio_on_sidelane, sidelane::mio);
