//! Accelerated sockets for tokio's runtimes. [`net`] mirrors [`tokio::net`], so porting a program changes an import.
//!
//! ```no_run
//! use sidelane::tokio::net::TcpListener;
//!
//! #[tokio::main(flavor = "current_thread")]
//! async fn main() -> std::io::Result<()> {
//!     let listener = TcpListener::bind("0.0.0.0:7000").await?;
//!     loop {
//!         let (mut stream, _) = listener.accept().await?;
//!         tokio::spawn(async move {
//!             let (mut reader, mut writer) = stream.split();
//!             tokio::io::copy(&mut reader, &mut writer).await
//!         });
//!     }
//! }
//! ```
//!
//! A runtime's first socket spawns a task that drives the lanes. After traffic it spins whenever no other task can
//! run, and every 5 µs it lets the runtime see to its timers, its own sockets and wakes from other threads. After
//! 10 ms without traffic, or the time that [`Config::spin`](crate::Config::spin) sets, the runtime sleeps.
//!
//! Dropping or shutting down a connection that is in a lane holds up its thread while the agent hands it back.

mod driver;
pub mod net;
mod reactor;
mod readiness;
mod registered;
