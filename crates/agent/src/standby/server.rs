//! The standby's own loop: it follows the agent, and gives a thread to each client that speaks.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use sidelane_control::{Channel, Error, Reply};
use sidelane_xdp::Muter;

use super::Order;
use super::rescuer::{Legacy, Rescuer};
use crate::error::Refused;
use crate::process::raise_limits;

pub(super) fn stand_by(mut agent: Channel) -> Result<(), Error> {
    raise_limits();
    agent.send(&(), &[])?;
    let (mut agent, mut entrusted, mut silent) = (Some(agent), HashMap::new(), Vec::<OwnedFd>::new());
    let legacy = &Mutex::new(Legacy::default());
    thread::scope(|scope| {
        while agent.is_some() || !silent.is_empty() {
            let all = silent.iter().map(AsFd::as_fd).chain(agent.iter().map(AsFd::as_fd));
            let mut fds: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let _ = poll(&mut fds, None);
            let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
            let earlier = std::mem::take(&mut silent);
            if agent.take_if(|agent| !follow(agent, &mut entrusted, &mut silent)).is_some() {
                let muters = entrusted.drain().filter_map(|(index, fds)| Some((index, Muter::inherit(fds).ok()?)));
                legacy.lock().unwrap_or_else(PoisonError::into_inner).inherit(muters.collect());
            }
            for (client, events) in earlier.into_iter().zip(events) {
                if events.is_empty() {
                    silent.push(client);
                } else if events == PollFlags::IN {
                    // If no thread can be had, the client finds its socket closed and asks the next agent.
                    let _ = thread::Builder::new().spawn_scoped(scope, move || serve(Channel::new(client), legacy));
                }
            }
        }
    });
    Ok(())
}

/// Notes what the agent has said. Returns whether it lives.
fn follow(agent: &mut Channel, entrusted: &mut HashMap<u32, [OwnedFd; 4]>, clients: &mut Vec<OwnedFd>) -> bool {
    loop {
        match agent.receive() {
            Ok(Some((Order::Interface(index), fds))) => {
                entrusted.remove(&index);
                entrusted.extend(fds.try_into().map(|fds| (index, fds)));
            }
            Ok(Some((Order::Client, fds))) => clients.extend(fds),
            Err(Error::Descriptors) => {}
            outcome => return outcome.is_ok(),
        }
    }
}

fn serve(mut client: Channel, legacy: &Mutex<Legacy>) -> io::Result<()> {
    let mut rescuer = Rescuer::open()?;
    loop {
        let reply = match client.wait(Duration::from_secs(60)) {
            Ok((rescue, mut fds)) => {
                let socket = fds.pop().ok_or_else(|| Refused::misuse("the request must carry a descriptor"));
                let legacy = &mut legacy.lock().unwrap_or_else(PoisonError::into_inner);
                let outcome = socket.and_then(|socket| rescuer.rescue(socket.into(), rescue, legacy));
                outcome.map_or_else(|Refused(refusal)| Reply::Refused(refusal), |()| Reply::Done)
            }
            Err(Error::TimedOut) => continue,
            Err(_) => return Ok(()),
        };
        client.send(&reply, &[]).map_err(io::Error::other)?;
    }
}
