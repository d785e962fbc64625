//! Lines of JSON, between the two hosts and between each and its end.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::plan::Turn;

/// How long any step but a burst may take. A NIC may need seconds to come back after an attach.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);
/// More than the fullest histogram takes.
const LONGEST_LINE: u64 = 1 << 20;
pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What opens a connection to the server. The answer is an [`Answer`] with the port of its end.
#[derive(Serialize, Deserialize)]
pub(crate) struct Opening {
    pub version: String,
    pub turn: Turn,
    /// How long each burst lasts, and so how long the client may be silent.
    pub burst: Duration,
}

/// Asks the server how many packets its kernel has received. Closing the connection ends the turn.
#[derive(Serialize, Deserialize)]
pub(crate) struct Count;

/// What was asked for, or why it cannot be had.
pub(crate) type Answer<T> = Result<T, String>;

/// A stream socket that carries lines.
pub(crate) struct Lines(BufReader<std::fs::File>);

impl TryFrom<TcpStream> for Lines {
    type Error = io::Error;

    fn try_from(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self::new(stream.into()))
    }
}

impl From<UnixStream> for Lines {
    fn from(stream: UnixStream) -> Self {
        Self::new(stream.into())
    }
}

impl Lines {
    pub fn new(socket: OwnedFd) -> Self {
        Self(BufReader::new(socket.into()))
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.get_mut().write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes())
    }

    /// The next message, or none if the other side has closed.
    pub fn next<T: DeserializeOwned>(&mut self, patience: Duration) -> io::Result<Option<T>> {
        set_socket_timeout(self.0.get_ref(), Timeout::Recv, Some(patience))?;
        let mut line = String::new();
        match (&mut self.0).take(LONGEST_LINE).read_line(&mut line) {
            Ok(0) => Ok(None),
            Ok(_) => {
                serde_json::from_str(&line).map(Some).map_err(|_| io::Error::other("it does not speak this protocol"))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                Err(io::Error::other(format!("it was silent for {} s", patience.as_secs())))
            }
            Err(error) => Err(error),
        }
    }

    /// The next [`Answer`], which must come.
    pub fn answer<T: DeserializeOwned>(&mut self, patience: Duration) -> io::Result<T> {
        let answer: Answer<T> = self.next(patience)?.ok_or_else(|| io::Error::other("it ended without an answer"))?;
        answer.map_err(io::Error::other)
    }
}
