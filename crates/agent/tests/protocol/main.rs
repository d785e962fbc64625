//! Speaks the protocol to an agent on the server of a test network. The peer is plain Linux.

mod connection;
mod faults;
mod host;
mod life;
mod rig;
mod standby;
mod tcp;
mod udp;
mod watch;
