//! The numbers by which C knows a stack's sockets.

use std::ffi::c_void;
use std::io;

use hashbrown::HashMap;
use sidelane::direct::{Listener, Stream, Udp};
use slotmap::{DefaultKey, Key, KeyData, SlotMap};

/// `sidelane_socket`.
pub(crate) type Name = u64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Socket {
    Stream(Stream),
    Listener(Listener),
    Udp(Udp),
}

#[derive(Default)]
pub(crate) struct Names {
    /// Each with the caller's context.
    sockets: SlotMap<DefaultKey, (Socket, *mut c_void)>,
    keys: HashMap<Socket, DefaultKey>,
}

impl Names {
    pub(crate) fn add(&mut self, socket: Socket) -> Name {
        let key = self.sockets.insert((socket, std::ptr::null_mut()));
        self.keys.insert(socket, key);
        key.data().as_ffi()
    }

    pub(crate) fn remove(&mut self, socket: Socket) {
        self.keys.remove(&socket).map(|key| self.sockets.remove(key));
    }

    /// Its name and its context.
    #[inline]
    pub(crate) fn of(&self, socket: Socket) -> Option<(Name, *mut c_void)> {
        self.keys.get(&socket).map(|key| (key.data().as_ffi(), self.sockets[*key].1))
    }

    pub(crate) fn set_context(&mut self, name: Name, context: *mut c_void) -> io::Result<()> {
        self.sockets
            .get_mut(KeyData::from_ffi(name).into())
            .map(|entry| entry.1 = context)
            .ok_or_else(|| none("socket"))
    }

    #[inline]
    pub(crate) fn socket(&self, name: Name) -> io::Result<Socket> {
        self.sockets.get(KeyData::from_ffi(name).into()).map(|entry| entry.0).ok_or_else(|| none("socket"))
    }

    #[inline]
    pub(crate) fn stream(&self, name: Name) -> io::Result<Stream> {
        if let Socket::Stream(stream) = self.socket(name)? { Ok(stream) } else { Err(none("stream")) }
    }

    pub(crate) fn listener(&self, name: Name) -> io::Result<Listener> {
        if let Socket::Listener(listener) = self.socket(name)? { Ok(listener) } else { Err(none("listener")) }
    }

    #[inline]
    pub(crate) fn udp(&self, name: Name) -> io::Result<Udp> {
        if let Socket::Udp(port) = self.socket(name)? { Ok(port) } else { Err(none("UDP port")) }
    }
}

#[cold]
fn none(kind: &str) -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, format!("the stack has no open {kind} of that name"))
}
