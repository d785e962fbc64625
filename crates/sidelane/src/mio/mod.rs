//! [`mio`], with this crate's sockets accelerated. Porting an event loop changes its imports.
//!
//! ```no_run
//! use sidelane::mio::net::UdpSocket;
//! use sidelane::mio::{Events, Interest, Poll, Token};
//!
//! let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(64));
//! let mut feed = UdpSocket::bind("0.0.0.0:9000".parse().unwrap())?;
//! poll.registry().register(&mut feed, Token(0), Interest::READABLE)?;
//! loop {
//!     poll.poll(&mut events, None)?;
//!     while let Ok(len) = feed.recv(&mut [0; 1500]) {
//!         println!("{len} bytes");
//!     }
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! [`Registry`], [`Waker`] and [`event::Source`] are mio's own, so any other source works beside these sockets. Only
//! this module's [`Poll`] drives lanes: a socket that is registered with mio's own goes on in the kernel.

pub mod event;
pub mod net;
mod poll;

pub use mio::{Interest, Registry, Token, Waker, guide, unix};

pub use self::event::Events;
pub use self::poll::Poll;
