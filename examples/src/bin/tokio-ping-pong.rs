//! An echo server and its client on tokio. Only the import of the sockets knows of sidelane.
//!
//! `tokio-ping-pong serve 0.0.0.0:7000`, and `tokio-ping-pong ping 192.0.2.7:7000`

use std::io;
use std::time::Instant;

use sidelane::tokio::net::{TcpListener, TcpStream}; // was tokio::net
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const ROUNDS: u32 = 2000;

async fn serve(address: &str) -> io::Result<()> {
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    loop {
        let (mut stream, peer) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(async move {
            let (mut reader, mut writer) = stream.split();
            if let Err(error) = tokio::io::copy(&mut reader, &mut writer).await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}

async fn ping(address: &str) -> io::Result<()> {
    let (mut stream, mut times) = (TcpStream::connect(address).await?, Vec::new());
    stream.set_nodelay(true)?;
    for round in 0..ROUNDS {
        let sent = Instant::now();
        stream.write_u32(round).await?;
        if stream.read_u32().await? != round {
            return Err(io::Error::other("the echo differs"));
        }
        times.push(sent.elapsed());
    }
    times.sort();
    println!("{ROUNDS} round trips, with a median of {:?}", times[times.len() / 2]);
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, address] if role == "serve" => serve(address).await,
        [role, address] if role == "ping" => ping(address).await,
        _ => {
            eprintln!("usage: tokio-ping-pong serve|ping ADDRESS:PORT");
            std::process::exit(2)
        }
    }
}
