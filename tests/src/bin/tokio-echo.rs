//! An echo server on tokio's threaded runtime. Its argument is the port.

use std::io;

use tokio::net::TcpListener;

fn main() -> io::Result<()> {
    let port: u16 = std::env::args().nth(1).and_then(|port| port.parse().ok()).expect("a port");
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_io().build()?.block_on(async {
        let listener = TcpListener::bind(("0.0.0.0", port)).await?;
        loop {
            let (mut stream, _) = listener.accept().await?;
            tokio::spawn(async move {
                let (mut reader, mut writer) = stream.split();
                tokio::io::copy(&mut reader, &mut writer).await.expect("echoing");
            });
        }
    })
}
