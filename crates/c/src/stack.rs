//! `sidelane_stack`, which a handler may call on in the middle of a poll.

use std::cell::{Cell, RefCell, RefMut};
use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::NonNull;

use sidelane::direct::{self, Sockets};

use crate::event::{RawEvent, Room};
use crate::names::Names;

pub(crate) type Handler = extern "C" fn(&Stack, &RawEvent, *mut c_void) -> c_int;

pub(crate) struct Stack {
    stack: RefCell<direct::Stack>,
    /// The sockets that a poll has lent, while its handler runs.
    lent: Cell<Option<NonNull<Sockets>>>,
    /// It is borrowed by each call on the sockets, which keeps a second call out of the first.
    names: RefCell<Names>,
}

impl Stack {
    pub(crate) fn open(interface: &str) -> io::Result<Self> {
        Ok(Self { stack: direct::Stack::open(interface)?.into(), lent: Cell::new(None), names: RefCell::default() })
    }

    /// Fails from inside a handler or a filler.
    #[inline]
    pub(crate) fn whole(&self) -> io::Result<RefMut<'_, direct::Stack>> {
        self.stack.try_borrow_mut().map_err(|_| busy())
    }

    #[inline]
    pub(crate) fn with<R>(&self, call: impl FnOnce(&mut Sockets, &mut Names) -> io::Result<R>) -> io::Result<R> {
        let names = &mut self.names.try_borrow_mut().map_err(|_| busy())?;
        match self.lent.get() {
            // SAFETY: the poll leaves the sockets alone until the handler returns, and `names` makes this the only call.
            Some(mut sockets) => call(unsafe { sockets.as_mut() }, names),
            None => call(&mut *self.whole()?, names),
        }
    }

    /// Returns the number of events, or the handler's negative value.
    #[inline]
    pub(crate) fn poll(&self, handler: Handler, argument: *mut c_void) -> io::Result<c_int> {
        let (mut count, mut verdict) = (0, 0);
        let outcome = self.whole()?.poll(|sockets, event| {
            let mut room = Room::default();
            let Some(event) = RawEvent::new(event, &mut self.names.borrow_mut(), &mut room) else { return Ok(()) };
            self.lent.set(Some(sockets.into()));
            (count, verdict) = (count + 1, handler(self, &event, argument));
            self.lent.set(None);
            if verdict < 0 { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
        });
        if verdict < 0 { Ok(verdict) } else { outcome.map(|_| count) }
    }
}

#[cold]
fn busy() -> io::Error {
    io::Error::new(io::ErrorKind::ResourceBusy, "this call cannot be made from inside a handler or a filler")
}
