//! The direct and frame levels, against plain Linux peers.

mod adopted;
mod datagrams;
mod frames;
mod groups;
mod lease;
mod rig;
mod service;
mod streams;
