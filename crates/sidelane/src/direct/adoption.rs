//! Taking a connection from the kernel, and handing it back.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Acquire;

use sidelane_control::{Reply, Request};
use sidelane_flow::Reason;
use sidelane_runtime::now;
use sidelane_stack::Connection;
use slotmap::DefaultKey as Key;

use super::sockets::{Origin, State, Tcp};
use super::{Event, Sockets, Stream};
use crate::lease::refused;

/// A connection that stays with the kernel, and why. It converts to its error, so `?` works.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct AdoptError {
    /// The connection, as usable as before.
    pub socket: TcpStream,
    /// The cause and the remedy.
    pub error: io::Error,
}

impl From<AdoptError> for io::Error {
    fn from(refused: AdoptError) -> Self {
        refused.error
    }
}

impl Sockets {
    /// Takes over a connection that the kernel has made, with its options and its unread and unsent bytes. Nothing
    /// else may use the socket meanwhile. Set `TCP_NODELAY` first.
    ///
    /// It is [handed back](Event::HandedBack) when the route or the firewall changes, on lasting loss or an ICMP
    /// error, and when the agent stops.
    pub fn adopt(&mut self, socket: TcpStream) -> Result<Stream, AdoptError> {
        let request = Request::Freeze { lanes: vec![self.lease.lane] };
        let error = match self.lease.check().and_then(|()| self.lease.call(&request, &[socket.as_fd()])) {
            Ok((Reply::Frozen { flow, path, latch, snapshot, options }, _)) => {
                self.now = now();
                match Connection::adopt(flow, &path, &snapshot, &options, self.now) {
                    Ok(connection) => {
                        let (origin, state) = (Origin::Adopted { socket, latch }, State::Open(Box::new(connection)));
                        return Ok(Stream(self.insert(Tcp::new(flow, path, options, origin, state))));
                    }
                    Err(reason) => {
                        let thawed = self.lease.call(&Request::Thaw { flow, snapshot, options }, &[]);
                        thawed.err().unwrap_or_else(|| refused(reason))
                    }
                }
            }
            Ok(_) => refused(Reason::InterfaceExcluded),
            Err(error) => error,
        };
        Err(AdoptError { socket, error })
    }

    /// Gives an adopted stream back to the kernel, with its unread and unsent bytes. The next poll passes on the
    /// segments that were still in the rings.
    ///
    /// # Errors
    /// `Unsupported` if the stream was not adopted. After any other error it has been reset.
    pub fn hand_back(&mut self, stream: Stream) -> io::Result<TcpStream> {
        let adopted = if self.held(stream)?.is_adopted() { self.take(stream.0) } else { None };
        let Some(Tcp {
            state: State::Open(connection),
            origin: Origin::Adopted { socket, .. },
            flow,
            path,
            options,
            ..
        }) = adopted
        else {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "only an adopted stream can go to the kernel"));
        };
        self.now = now();
        let request = Request::Thaw { flow, snapshot: connection.export(self.now, &mut self.wire), options };
        self.wire.kick();
        let answer = self.lease.call(&request, &[]);
        // If the agent has died, the TX ring is the only way left to tell the peer.
        if let (Err(_), Request::Thaw { snapshot, .. }) = (&answer, &request)
            && let Ok(mut connection) = Connection::adopt(flow, &path, snapshot, &options, self.now)
        {
            connection.reset(&mut self.wire);
            self.wire.kick();
        }
        answer.map(|_| socket)
    }

    pub(super) fn shut_down_in_kernel(&mut self, stream: Stream) -> io::Result<()> {
        let socket = self.hand_back(stream)?;
        let outcome = socket.shutdown(Shutdown::Write);
        self.events.push_back(Event::HandedBack { stream, socket, reason: Reason::Closing });
        outcome
    }

    /// Hands back an adopted stream that cannot stay, and tells the application.
    #[cold]
    pub(super) fn evict(&mut self, key: Key, reason: Reason) {
        let stream = Stream(key);
        let event = match self.hand_back(stream) {
            Ok(socket) => Event::HandedBack { stream, socket, reason },
            Err(error) => Event::Failed { stream, error },
        };
        self.events.push_back(event);
    }

    /// Hands back the streams of which the kernel got a packet that the rings could not take.
    #[cold]
    pub(super) fn evict_unsteerable(&mut self) {
        self.missed = self.lease.watch.missed();
        for key in self.keys() {
            if let Origin::Adopted { latch, .. } = self.streams[key].origin
                && self.lease.watch.latch(latch).is_some_and(|count| count.load(Acquire) != 0)
            {
                self.evict(key, Reason::Unsteerable);
            }
        }
    }
}
