//! Echoes at all three levels of the native API in one process: `levels INTERFACE ADDRESS:PORT`.
//!
//! The direct level has TCP and UDP on that port, `sidelane::net` has TCP on the next, and the frame level reflects
//! EtherType 0x88b5. A forked child holds them all, and uses none.

use std::net::SocketAddr;
use std::time::Duration;
use std::{env, io, thread};

use sidelane::Config;
use sidelane::direct::{Backlog, Event, Stack};
use sidelane::frames::{Filter, Port};
use sidelane::net::TcpListener;

/// Longer than a test pauses, so that traffic finds the levels asleep.
const NAP: Duration = Duration::from_secs(5);

fn direct(stack: &mut Stack) -> io::Result<()> {
    loop {
        stack.wait(NAP);
        stack.poll(|sockets, event| {
            match event {
                Event::Acceptable(listener) => _ = sockets.accept(listener),
                Event::Data { stream, bytes } => {
                    sockets.warm(stream, bytes.len());
                    sockets.send(stream, bytes)?;
                }
                Event::Datagram { socket, from, bytes } => sockets.send_to(socket, bytes, from)?,
                Event::Finished(stream) => sockets.close(stream),
                _ => {}
            }
            Ok(())
        })?;
    }
}

fn frames(port: &mut Port) -> io::Result<()> {
    loop {
        port.wait(NAP)?;
        let mut batch = port.receive()?;
        while let Some(mut frame) = batch.next_frame() {
            frame.swap_addresses();
            frame.forward();
        }
    }
}

fn main() -> io::Result<()> {
    let [_, interface, address] = <[String; 3]>::try_from(Vec::from_iter(env::args())).expect("two arguments");
    let address: SocketAddr = address.parse().expect("an address and a port");
    let (mut stack, mut port) = (Stack::open(&interface)?, Port::open(&interface)?);
    stack.listen(address, Backlog::default())?;
    stack.bind(address)?;
    port.capture(Filter::EtherType(0x88b5))?;
    // SAFETY: the child only sleeps and exits.
    unsafe {
        if libc::fork() == 0 {
            libc::sleep(90);
            libc::_exit(0);
        }
    }
    Config::new().spin(Duration::ZERO).start()?;
    let listener = TcpListener::bind((address.ip(), address.port() + 1))?;
    println!("echoing");
    // Each is kept after its error, as a program that carries on would keep it.
    let (stack, port) = (Box::leak(Box::new(stack)), Box::leak(Box::new(port)));
    thread::spawn(move || direct(stack));
    thread::spawn(move || frames(port));
    listener.incoming().try_for_each(|stream| stream.and_then(|stream| io::copy(&mut &stream, &mut &stream)).map(drop))
}
