//! The standby's own loop: it follows the agent, and gives a thread to each client that speaks or goes.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use sidelane_control::{Channel, Error, Reply, Stranded};
use sidelane_xdp::Muter;

use super::Order;
use super::rescuer::{Legacy, Rescuer};
use crate::checkpoints::Checkpoints;
use crate::error::Refused;
use crate::process::raise_limits;

/// How long the agent gets to finish for a client that has gone, and the client's sockets to close, and how often to look.
const AGENTS_TURN: Duration = Duration::from_secs(10);
const CLOSING: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(50);

struct Client {
    channel: Channel,
    lane: Option<Checkpoints>,
}

pub(super) fn stand_by(mut agent: Channel) -> Result<(), Error> {
    raise_limits();
    agent.send(&(), &[])?;
    // A service manager or the OOM killer may end a whole cgroup at once, with the program and its agent in it.
    sidelane_linux::cgroup::move_to_top();
    let (mut agent, mut entrusted, mut silent) = (Some(agent), HashMap::new(), Vec::<Client>::new());
    let legacy = &Mutex::new(Legacy::default());
    thread::scope(|scope| {
        while agent.is_some() || !silent.is_empty() {
            let all = silent.iter().map(|client| client.channel.as_fd()).chain(agent.iter().map(AsFd::as_fd));
            let mut fds: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let _ = poll(&mut fds, None);
            let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
            let earlier = std::mem::take(&mut silent);
            // An agent that stops waits for its channel to be closed.
            if let Some(_agent) = agent.take_if(|agent| !follow(agent, &mut entrusted, &mut silent)) {
                let muters = entrusted.drain().filter_map(|(index, fds)| Some((index, Muter::inherit(fds).ok()?)));
                let lanes = earlier.iter().chain(&silent).filter_map(|client| client.lane.as_ref());
                lock(legacy)
                    .inherit(muters.collect(), lanes.flat_map(Checkpoints::survivors).map(|(frozen, _)| frozen));
            }
            for (client, events) in earlier.into_iter().zip(events) {
                if events.is_empty() {
                    silent.push(client);
                } else {
                    // If no thread can be had, the client finds its socket closed and asks the next agent.
                    let _ = thread::Builder::new().spawn_scoped(scope, move || attend(client, legacy));
                }
            }
        }
    });
    Ok(())
}

/// Notes what the agent has said. Returns whether it lives.
fn follow(agent: &mut Channel, entrusted: &mut HashMap<u32, [OwnedFd; 4]>, clients: &mut Vec<Client>) -> bool {
    loop {
        match agent.receive() {
            Ok(Some((Order::Interface(index), fds))) => {
                entrusted.remove(&index);
                entrusted.extend(fds.try_into().map(|fds| (index, fds)));
            }
            Ok(Some((Order::Client, mut fds))) => {
                let lane = fds.split_off(fds.len().min(1)).try_into().ok().map(Checkpoints::inherit);
                clients.extend(fds.pop().map(|socket| Client { channel: Channel::new(socket), lane }));
            }
            Err(Error::Descriptors) => {}
            outcome => return outcome.is_ok(),
        }
    }
}

fn lock(legacy: &Mutex<Legacy>) -> MutexGuard<'_, Legacy> {
    legacy.lock().unwrap_or_else(PoisonError::into_inner)
}

fn attend(Client { channel, lane }: Client, legacy: &Mutex<Legacy>) {
    let _ = serve(channel, legacy);
    lane.map(|lane| finish(&lane, legacy));
}

fn serve(mut client: Channel, legacy: &Mutex<Legacy>) -> io::Result<()> {
    let mut opened = None;
    loop {
        let reply = match client.wait(Duration::from_secs(60)) {
            Ok((rescue, mut fds)) => {
                let rescuer = opened.take().map_or_else(Rescuer::open, Ok)?;
                let rescuer = opened.insert(rescuer);
                let socket = fds.pop().ok_or_else(|| Refused::misuse("the request must carry a descriptor"));
                let outcome = socket.and_then(|socket| rescuer.rescue(socket.into(), rescue, &mut lock(legacy)));
                outcome.map_or_else(|Refused(refusal)| Reply::Refused(refusal), |()| Reply::Done)
            }
            Err(Error::TimedOut) => continue,
            Err(_) => return Ok(()),
        };
        client.send(&reply, &[]).map_err(io::Error::other)?;
    }
}

/// Finishes the connections of a client that has died, unless the agent does.
fn finish(lane: &Checkpoints, legacy: &Mutex<Legacy>) -> io::Result<()> {
    let start = Instant::now();
    while lane.survivors().next().is_some() && !lock(legacy).is_inherited() && start.elapsed() < AGENTS_TURN {
        thread::sleep(RETRY);
    }
    let restore = |(frozen, saved): (Stranded, _)| {
        let (snapshot, options) = lane.restore(&saved, &frozen.snapshot, frozen.options)?;
        Some(Stranded { snapshot, options, ..frozen })
    };
    // A client may have died while it waited to hear of a rescue.
    let rescued: HashSet<_> = lock(legacy).rescued().collect();
    let frozen = lane.survivors().filter(|(frozen, _)| !rescued.contains(&frozen.socket.flow()));
    let (mut left, start) = (Vec::from_iter(frozen.filter_map(restore)), Instant::now());
    while !left.is_empty() && start.elapsed() < CLOSING {
        let mut rescuer = Rescuer::open()?;
        left.retain(|connection| rescuer.thaw(None, connection, &mut lock(legacy)).is_err());
        thread::sleep(if left.is_empty() { Duration::ZERO } else { RETRY });
    }
    left.iter().for_each(|connection| lock(legacy).unmute(connection.socket.flow()));
    Ok(())
}
