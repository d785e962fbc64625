//! Empties a socket in repair mode and connects it again, which sends nothing.

use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{bind, connect, connect_unspec, getsockname};

use super::{Frozen, SavedSocket};
use crate::routing::LOOPBACK;
use crate::sockopt::*;
use crate::{Error, Step};

impl Frozen {
    /// `prepare` is called while the socket is not connected.
    pub(super) fn reconnect(&self, prepare: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
        let SavedSocket { local, remote, is_ephemeral, .. } = self.saved;
        self.disconnect().and_then(|()| prepare())?;
        if is_ephemeral && self.connect_from_port().is_ok() {
            if self.has_local_address() {
                return Ok(());
            }
            self.disconnect().and_then(|()| prepare())?;
        }
        // A socket that was bound by hand is bound still.
        match bind(&self.socket, &local).or_else(|errno| self.bind_to_lost_address(errno)) {
            Ok(()) | Err(Errno::INVAL) => {}
            Err(errno) => return Err(errno).step("binding"),
        }
        if connect(&self.socket, &remote).is_err() {
            self.connect_without_route()?;
        }
        // One that was bound to a port alone has had its address chosen anew.
        if self.has_local_address() { Ok(()) } else { Err(Errno::ADDRNOTAVAIL).step("keeping the local address") }
    }

    /// A connection outlives its local address.
    fn bind_to_lost_address(&self, failure: Errno) -> Result<(), Errno> {
        let fd = self.socket.as_fd();
        if failure != Errno::ADDRNOTAVAIL || IP_TRANSPARENT.set(fd, 1).is_err() {
            return Err(failure);
        }
        let outcome = bind(fd, &self.saved.local);
        IP_TRANSPARENT.set(fd, 0).map_or(Err(failure), |()| outcome)
    }

    fn disconnect(&self) -> Result<(), Error> {
        connect_unspec(&self.socket).step("disconnecting")?;
        SO_ERROR.get(self.socket.as_fd()).map(drop)
    }

    fn has_local_address(&self) -> bool {
        getsockname(&self.socket).ok().and_then(|local| SocketAddr::try_from(local).ok()) == Some(self.saved.local)
    }

    /// Has `connect` choose the port again. One that was bound would be lost to all other connections, whatever their peers.
    fn connect_from_port(&self) -> Result<(), Error> {
        let (fd, port) = (self.socket.as_fd(), u32::from(self.saved.local.port()));
        let own = IP_LOCAL_PORT_RANGE.get(fd)?;
        IP_LOCAL_PORT_RANGE.set(fd, port << 16 | port)?;
        let outcome = connect(fd, &self.saved.remote).step("connecting");
        IP_LOCAL_PORT_RANGE.set(fd, own).and(outcome)
    }

    /// A connection outlives a link that is down, but `connect` insists on a route. So the socket is pointed at the
    /// loopback interface for the length of the call, and looks its route up afresh when it next sends.
    fn connect_without_route(&self) -> Result<(), Error> {
        let fd = self.socket.as_fd();
        let attempt = || connect(fd, &self.saved.remote).step("connecting");
        if self.saved.remote.ip().to_canonical().is_ipv4() {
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
