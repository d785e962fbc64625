//! Flows between two accelerated processes of one host. The differential suite has the cases within one.

mod caller;
mod datagrams;
mod faults;
mod hosts;
