//! Sends each frame of the local experimental EtherType back to its sender, without a copy.
//!
//! `frame-bouncer eth1`

use std::convert::Infallible;
use std::io;
use std::process::ExitCode;

use sidelane::frames::{Filter, Port};

fn bounce(interface: &str) -> io::Result<Infallible> {
    let mut port = Port::open(interface)?;
    port.capture(Filter::EtherType(0x88b5))?;
    println!("bouncing on {interface} in {} mode", port.mode());
    loop {
        // The batch is sent when it is dropped.
        let mut batch = port.receive()?;
        while let Some(mut frame) = batch.next_frame() {
            frame.swap_addresses();
            frame.forward();
        }
    }
}

fn main() -> ExitCode {
    let Some(interface) = std::env::args().nth(1) else {
        eprintln!("usage: frame-bouncer INTERFACE");
        return ExitCode::from(2);
    };
    let Err(error) = bounce(&interface);
    eprintln!("{error}");
    ExitCode::FAILURE
}
