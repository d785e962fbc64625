//! Real drivers, in the guest that `cargo xtask qemu` boots. Each test runs in a process of its own, on new NICs.
//!
//! A case of that command's matrix is a test or a module of the same name here.

mod agent;
mod busy_polling;
mod bystander;
mod flows;
mod groups;
mod interrupts;
mod kills;
mod levels;
mod machine;
mod memory;
mod modes;
mod pings;
mod run;
mod stacked;
mod times;
