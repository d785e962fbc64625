//! A WebSocket client over rustls, as for an exchange's API. Only the import of the stream knows of sidelane.
//!
//! `websocket-client wss://192.0.2.7:8443/quotes roots.pem <requests`
//!
//! It sends each line of its input, and prints the message that answers it. It trusts the certificates in the file.

use std::error::Error;
use std::io;
use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use sidelane::tokio::net::TcpStream; // was tokio::net
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::http::Uri;

async fn converse(url: &str, roots: &str) -> Result<(), Box<dyn Error>> {
    let (url, requests): (Uri, _) = (url.parse()?, io::read_to_string(io::stdin())?);
    let host = url.host().filter(|_| url.scheme_str() == Some("wss")).ok_or("the URL must begin with wss://HOST")?;
    let (host, mut trusted) = (host.trim_matches(['[', ']']).to_owned(), RootCertStore::empty());
    for certificate in CertificateDer::pem_file_iter(roots).map_err(|error| format!("{roots}: {error}"))? {
        trusted.add(certificate?)?;
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far sooner than aws-lc")]
    let config =
        ClientConfig::builder_with_provider(ring::default_provider().into()).with_safe_default_protocol_versions()?;
    let tls = TlsConnector::from(Arc::new(config.with_root_certificates(trusted).with_no_client_auth()));

    let stream = TcpStream::connect((&host[..], url.port_u16().unwrap_or(443))).await?;
    stream.set_nodelay(true)?;
    let stream = tls.connect(ServerName::try_from(host)?, stream).await?;
    let (mut socket, _) = tokio_tungstenite::client_async(url, stream).await?;
    for request in requests.lines() {
        socket.send(request.into()).await?;
        loop {
            if let Message::Text(answer) = socket.next().await.ok_or("the server has closed the connection")?? {
                break println!("{answer}");
            }
        }
    }
    Ok(socket.close(None).await?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let [url, roots] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        eprintln!("usage: websocket-client wss://HOST[:PORT]/PATH ROOTS.pem");
        std::process::exit(2)
    };
    if let Err(error) = converse(url, roots).await {
        eprintln!("{error}");
        std::process::exit(1)
    }
}
