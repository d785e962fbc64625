//! What helper threads tell the event loop.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::event::{EventfdFlags, eventfd};
use sidelane_xdp::groups::{Groups, Hooks};

use crate::attachment::Attachment;
use crate::client::ClientId;
use crate::error::Refused;

pub(crate) enum News {
    /// An attempt to attach the interface with this index has ended.
    Attached(u32, Result<Box<Attachment>, Refused>),
    /// No other process holds the socket of this client's ticket.
    Alone(ClientId, u64),
    /// The programs for groups have been loaded. With why they keep no datagram from the kernel, if so.
    Loaded(Result<(Box<Groups>, Option<String>), Refused>),
    /// An attempt to attach those to the interface with this index has ended.
    Hooked(u32, Result<Hooks, Refused>),
}

/// A queue that is readable while it holds news.
#[derive(Clone)]
pub(crate) struct Mailbox(Arc<(OwnedFd, Mutex<Vec<News>>)>);

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

impl Mailbox {
    pub fn new() -> rustix::io::Result<Self> {
        Ok(Self(Arc::new((eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?, Mutex::default()))))
    }

    pub fn post(&self, news: News) {
        self.0.1.lock().unwrap_or_else(PoisonError::into_inner).push(news);
        // It fails only when the count is at its greatest, which is readable too.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }

    pub fn collect(&self) -> Vec<News> {
        let _ = rustix::io::read(self, &mut [0u8; 8]);
        std::mem::take(&mut self.0.1.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
