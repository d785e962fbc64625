//! The direct and frame levels, against plain Linux peers.

mod adopted;
mod datagrams;
mod frames;
mod rig;
mod streams;
