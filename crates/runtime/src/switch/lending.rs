//! A forked child's side of [a loan](crate::loan).

use std::sync::{Arc, Weak};
use std::time::Duration;

use sidelane_control::Request;
use sidelane_flow::Protocol;
use sidelane_linux::repair;

use super::link::Link;
use super::salvage;
use crate::loan::Need;
use crate::os::clock::{self, now};
use crate::os::sys;
use crate::state::membership;
use crate::state::place::Place;
use crate::state::socket::Socket;

/// How long the agent gets to thaw each connection of a lender that has died, and how often that is looked at.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(30), Duration::from_micros(200));

/// Returns once those of `sockets` that are lent are in the kernel.
pub(crate) fn recall<'a>(link: &mut Link, sockets: impl IntoIterator<Item = &'a Socket>) {
    recall_for(link, sockets, Need::Use);
}

fn recall_for<'a>(link: &mut Link, sockets: impl IntoIterator<Item = &'a Socket>, need: Need) {
    let loan = |socket: &'a Socket| match socket.place.get() {
        Place::Lent(lane, key) => Some((socket.record.lock().lender.take()?, (lane, key), socket)),
        _ => None,
    };
    let loans: Vec<_> = sockets.into_iter().filter_map(loan).collect();
    for loans in loans.chunk_by(|one, next| Arc::ptr_eq(&one.0, &next.0)) {
        let is_served = loans[0].0.recall(&loans.iter().map(|(_, place, _)| *place).collect::<Vec<_>>(), need);
        if !is_served {
            let sockets = || loans.iter().map(|(.., socket)| *socket);
            await_agent(link, sockets());
            sockets().filter(|socket| socket.protocol() == Protocol::Udp).for_each(salvage::unfilter);
        }
        // The lender has put each into the epoll sets that we share, unless it has since taken it out for good.
        loans.iter().for_each(|(.., socket)| membership::settle(socket, !is_served));
    }
}

/// As [`recall`], for every lent socket that `is_wanted`.
pub(crate) fn recall_all(link: &mut Link, need: Need, is_wanted: impl Fn(&Socket) -> bool) {
    let sockets: Vec<_> = link.borrowed.iter().filter_map(Weak::upgrade).collect();
    let is_lent = |socket: &&Socket| matches!(socket.place.get(), Place::Lent(..));
    recall_for(link, sockets.iter().map(|socket| &**socket).filter(is_lent).filter(|socket| is_wanted(socket)), need);
}

/// Ends the loan of a socket that is being closed. It stays in its lender's lane.
pub(crate) fn forgo(_: &mut Link, socket: &Socket) {
    let lender = socket.record.lock().lender.take();
    lender.inspect(|_| membership::settle(socket, false));
}

/// Waits for the agent to finish what a dead lender has left.
fn await_agent<'a>(link: &mut Link, sockets: impl Iterator<Item = &'a Socket>) {
    let sockets: Vec<_> = sockets.collect();
    for socket in &sockets {
        let give_up = now() + PATIENCE.0;
        while repair::is_on(sys::borrow(socket.fd())) {
            if now() > give_up {
                return;
            }
            clock::sleep(PATIENCE.1);
        }
    }
    // A thaw goes on after the socket has left repair mode. The agent answers nothing until it is over.
    // It may not have seen the death yet, so a pipe is ended by name.
    for socket in sockets {
        let _ = link.connect().and_then(|()| link.call(&Request::Unpipe, &[sys::borrow(socket.fd())]));
    }
}
