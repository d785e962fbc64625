//! The driver and the rings on a veth pair, with the kernel as the peer.

mod attaching;
mod groups;
mod lanes;
mod offloads;
mod rig;
mod tcp;
mod times;
mod udp;
mod waking;
