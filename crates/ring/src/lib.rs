//! The data path: AF_XDP rings and frames over file descriptors that the agent made.
//!
//! It knows nothing of TCP and needs no privilege.
#![allow(missing_docs, unused_variables)]

mod grant;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

pub use grant::{Grant, Mode};

/// The longest frame that [`Transmitter::push`] takes.
pub const MAX_TRANSMIT: usize = 2048;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the lane's grant is unusable: {0}")]
    Grant(&'static str),
}

impl Error {
    pub fn reason(&self) -> sidelane_flow::Reason {
        sidelane_flow::Reason::Fault
    }
}

pub fn open<F: AsFd>(grant: &Grant, fds: Vec<OwnedFd>, keep: impl FnMut(OwnedFd) -> F) -> Result<Rings<F>, Error> {
    Err(Error::Grant("the rings are not built yet"))
}

pub struct Rings<F> {
    pub rx: Receiver<F>,
    pub tx: Transmitter<F>,
    pub watch: Watch<F>,
}
pub struct Receiver<F>(pub(crate) Watch<F>);
pub struct Transmitter<F>(pub(crate) Watch<F>);
pub struct Watch<F>(Arc<Vec<F>>);
impl<F> Clone for Watch<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: AsFd> Receiver<F> {
    pub fn receive(&mut self) -> Option<&[u8]> {
        let _ = &self.0;
        unimplemented!()
    }
    pub fn recycle(&mut self) {
        unimplemented!()
    }
}
impl<F: AsFd> Transmitter<F> {
    pub fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let _ = &self.0;
        unimplemented!()
    }
    pub fn kick(&mut self) {
        unimplemented!()
    }
    pub fn reap(&mut self) {
        unimplemented!()
    }
    pub fn unsent(&self) -> bool {
        unimplemented!()
    }
}
impl<F> Watch<F> {
    pub fn pending(&self) -> bool {
        unimplemented!()
    }
    pub fn sockets(&self) -> &[F] {
        &self.0
    }
    pub fn latch(&self, index: u32) -> Option<&AtomicU32> {
        unimplemented!()
    }
    pub fn missed(&self) -> u32 {
        unimplemented!()
    }
}
