//! The cases, by topic. Each runs over IPv4, IPv6 and a dual-stack socket with v4-mapped addresses.

type Case = (&'static str, fn());

/// Lists the cases of a topic. One that is left out draws a warning as dead code.
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub const CASES: &[super::Case] = &[$((stringify!($name), $name)),*];
    };
}

mod bystanders;
mod children;
mod closing;
mod connecting;
mod datagrams;
mod descriptors;
mod epoll;
mod exits;
mod forks;
mod groups;
mod inline;
mod options;
mod poll;
mod ports;
mod random;
mod side_doors;
mod signals;
mod streams;
mod threads;
mod timestamps;

/// What a case needs.
mod prelude {
    pub use libc::*;

    pub use crate::bypass::{
        await_freeze, in_kernel, in_kernel_by, in_lane, ping_pong, promoted, promoted_by, stayed, undisturbed,
    };
    pub use crate::peer::Peer;
    pub use crate::scene::{
        BACKLOG, accepted, bound, connect, connected, dial, during, fill, listening, narrow, noise, pause,
        roomy_socket, scene, socket, udp, udp_peer, udp_unconnected,
    };
    pub use crate::sys::process::{Exec, Exit, SHELL, exec, exit, fork};
    pub use crate::sys::wait::{ANY, Epoll, FOREVER, poll, ppoll, pselect, select};
    pub use crate::sys::{Fd, process, signal, unsound};
    pub use crate::transcript::Bytes;
}

pub fn all() -> impl Iterator<Item = (String, fn())> {
    let topics = [
        ("connecting", connecting::CASES),
        ("streams", streams::CASES),
        ("datagrams", datagrams::CASES),
        ("ports", ports::CASES),
        ("groups", groups::CASES),
        ("timestamps", timestamps::CASES),
        ("options", options::CASES),
        ("descriptors", descriptors::CASES),
        ("poll", poll::CASES),
        ("epoll", epoll::CASES),
        ("signals", signals::CASES),
        ("threads", threads::CASES),
        ("bystanders", bystanders::CASES),
        ("closing", closing::CASES),
        ("children", children::CASES),
        ("forks", forks::CASES),
        ("side_doors", side_doors::CASES),
        ("inline", inline::CASES),
        ("exits", exits::CASES),
        ("random", random::CASES),
    ];
    topics
        .into_iter()
        .flat_map(|(topic, cases)| cases.iter().map(move |(name, run)| (format!("{topic}::{name}"), *run)))
}
