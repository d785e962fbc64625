//! Empties a socket in repair mode and connects it again, which sends nothing.

use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{bind, connect, connect_unspec, getsockname};

use super::Frozen;
use crate::routing::LOOPBACK;
use crate::sockopt::*;
use crate::{Error, Step};

impl Frozen {
    pub(super) fn disconnect(&self) -> Result<(), Error> {
        connect_unspec(&self.socket).step("disconnecting")?;
        SO_ERROR.get(self.socket.as_fd()).map(drop)
    }

    pub(super) fn connect(&self) -> Result<(), Error> {
        // A socket that was bound by hand, as every scrubbed one is, is bound still. Its address may have gone since.
        match bind(&self.socket, &self.local) {
            Ok(()) | Err(Errno::INVAL | Errno::ADDRNOTAVAIL) => {}
            Err(errno) => return Err(errno).step("binding"),
        }
        if connect(&self.socket, &self.remote).is_err() {
            self.connect_without_route()?;
        }
        // One that was bound to a port alone has had its address chosen anew.
        let local = getsockname(&self.socket).ok().and_then(|local| SocketAddr::try_from(local).ok());
        if local == Some(self.local) { Ok(()) } else { Err(Errno::ADDRNOTAVAIL).step("keeping the local address") }
    }

    /// A connection outlives a link that is down, but `connect` insists on a route. So the socket is pointed at the
    /// loopback interface for the length of the call, and looks its route up afresh when it next sends.
    fn connect_without_route(&self) -> Result<(), Error> {
        let fd = self.socket.as_fd();
        let attempt = || connect(fd, &self.remote).step("connecting");
        if self.remote.ip().to_canonical().is_ipv4() {
            let outcome = SO_BINDTOIFINDEX
                .set(fd, LOOPBACK as i32)
                .and_then(|()| IP_TRANSPARENT.set(fd, 1))
                .and_then(|()| attempt());
            SO_BINDTOIFINDEX.set(fd, 0).and(IP_TRANSPARENT.set(fd, 0)).and(outcome)
        } else {
            // A segment routing header (RFC 8754) whose only segment is this host.
            let mut header = [0; 24];
            header[1..3].copy_from_slice(&[2, 4]);
            header[8..].copy_from_slice(&Ipv6Addr::LOCALHOST.octets());
            let outcome = IPV6_RTHDR.set(fd, header).and_then(|()| attempt());
            IPV6_RTHDR.set_all(fd, &[]).and(outcome)
        }
    }
}
