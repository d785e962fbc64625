//! An HTTP server on hyper and tokio's threaded runtime. Only the import of the listener knows of sidelane.
//!
//! `hyper-server 0.0.0.0:8080`

use std::convert::Infallible;
use std::io;

use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use sidelane::tokio::net::TcpListener; // was tokio::net

async fn answer(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    Ok(Response::new(format!("you asked for {}\n", request.uri())))
}

#[tokio::main]
async fn main() -> io::Result<()> {
    let [address] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        eprintln!("usage: hyper-server ADDRESS:PORT");
        std::process::exit(2)
    };
    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    loop {
        let (stream, peer) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(async move {
            if let Err(error) = http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)).await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}
