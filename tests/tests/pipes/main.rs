//! Connections between two accelerated processes of one host. The differential suite has the cases within one.

mod caller;
mod faults;
mod hosts;
