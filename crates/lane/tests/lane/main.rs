//! Lanes that talk to each other in virtual time.

mod datagrams;
mod own;
mod promoted;
mod rig;
mod short_way;
