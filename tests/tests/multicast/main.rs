//! Groups with several processes, interfaces and a firewall. The differential suite has what one process can show.

mod feed;
mod hosts;
mod lives;
mod readers;
mod stamps;
mod strangers;
