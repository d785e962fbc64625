//! As much of HTTP/1.1 as it takes to ask for files over a kept-alive connection, and an nginx to serve them.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use sidelane_testbed::Host;

use crate::{PORT, Rig, connect};

/// Sets nginx up to serve the rig's folder on [`PORT`] from two unprivileged workers, and returns its command line.
/// Each request is a line in `access.log`.
pub fn nginx(rig: &Rig) -> String {
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let config = format!(
        "daemon off; worker_processes 2; pid nginx.pid; error_log stderr;
         events {{}}
         http {{
             sendfile on; tcp_nopush on; keepalive_requests 100000000; access_log access.log; {}
             server {{ listen {PORT}; root .; }}
         }}",
        temporary.concat()
    );
    rig.write("nginx.conf", config);
    format!("nginx -p {} -c nginx.conf", rig.path("").display())
}

/// A client on the plain kernel that keeps one connection.
pub struct Client<'a> {
    host: &'a Host,
    address: SocketAddr,
    stream: BufReader<TcpStream>,
    /// How often the server has closed the connection between two requests, as it may (RFC 9112, section 9.3.1).
    pub reconnections: usize,
}

impl<'a> Client<'a> {
    /// Connects from `host`.
    pub fn new(host: &'a Host, address: SocketAddr) -> Self {
        Self { host, address, stream: BufReader::new(connect(host, address)), reconnections: 0 }
    }

    /// Returns the content of a file. The response must be whole and have status 200.
    pub fn get(&mut self, name: &str) -> Vec<u8> {
        if let Err(error) = self.ask(name) {
            use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
            assert!(matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof), "no response: {error}");
            *self = Self { reconnections: self.reconnections + 1, ..Self::new(self.host, self.address) };
            self.ask(name).expect("asking on a new connection");
        }
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(self.stream.read_line(&mut head).unwrap(), 0, "the response ends early: {head}");
        }
        assert!(head.starts_with("HTTP/1.1 200 "), "{head}");
        let head = head.to_ascii_lowercase();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.expect("a content length")];
        self.stream.read_exact(&mut body).unwrap();
        body
    }

    /// Sends the request, and waits for the response to begin.
    fn ask(&mut self, name: &str) -> io::Result<()> {
        self.stream.get_mut().write_all(format!("GET /{name} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes())?;
        if self.stream.fill_buf()?.is_empty() { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}
