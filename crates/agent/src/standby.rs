//! The standby: a process beside the agent, which gives connections back to the kernel once the agent has gone.
//!
//! It holds no address and no queue, so it is in no successor's way. It ends when neither the agent nor a client with a
//! lane can reach it any more.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;
use std::time::Duration;
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{getpeername, getsockname};
use sidelane_control::{Channel, Error, Reply, Rescue, Stranded};
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_linux::conntrack::Conntrack;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::repair::Repair;
use sidelane_xdp::Muter;

use crate::client::socket_pair;
use crate::error::Refused;
use crate::process::{fork_apart, raise_limits};

/// How long the agent waits for a new standby to say that it runs.
const START_PATIENCE: Duration = Duration::from_secs(5);

/// The agent's hold on its standby.
pub(crate) struct Standby {
    /// Takes an interface's index, with the descriptors of its egress program, or with none when that is detached.
    interfaces: Channel,
    entrance: OwnedFd,
}

impl Standby {
    pub fn start() -> io::Result<Self> {
        let ((ours, its), (entrance, clients)) = (socket_pair()?, socket_pair()?);
        let mut interfaces = Channel::new(ours);
        interfaces.send(&(), &[clients.as_fd()]).map_err(io::Error::other)?;
        fork_apart(c"sidelane-standby", its, |agent| _ = stand_by(Channel::new(agent)))?;
        interfaces.wait::<()>(START_PATIENCE).map_err(io::Error::other)?;
        Ok(Self { interfaces, entrance })
    }

    /// The way to it, for a client. One that has been killed is replaced first.
    pub fn entrance(&mut self) -> Result<OwnedFd, Refused> {
        if poll(&mut [PollFd::new(&self.entrance, PollFlags::empty())], Some(&Timespec::default())) == Ok(1) {
            *self = Self::start().map_err(|error| Refused::new(Reason::NoMemory, error))?;
        }
        Ok(rustix::io::fcntl_dupfd_cloexec(&self.entrance, 0)?)
    }

    /// Has it keep an interface's flows muted past the agent's death: one may be in the middle of a rebuild just then.
    /// Without descriptors, it forgets the interface.
    pub fn entrust(&mut self, index: u32, fds: &[OwnedFd]) {
        // If this fails, it attaches a program of its own when it needs one.
        let _ = self.interfaces.send(&index, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    }
}

type Muters = HashMap<u32, Muter>;

fn stand_by(mut agent: Channel) -> Result<(), Error> {
    raise_limits();
    let mut clients = Channel::new(agent.wait::<()>(START_PATIENCE)?.1.pop().ok_or(Error::Malformed)?);
    agent.send(&(), &[])?;
    // The maps are the agent's alone to edit, for as long as it lives.
    let (mut entrusted, inherited) = (HashMap::new(), &OnceLock::<Muters>::new());
    thread::scope(|scope| {
        loop {
            let mut fds = [clients.as_fd(), agent.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = poll(&mut fds[..if inherited.get().is_some() { 1 } else { 2 }], None);
            let streams = std::iter::from_fn(|| clients.receive::<()>().transpose()).map(|message| Ok(message?.1));
            let streams = streams.collect::<Result<Vec<_>, Error>>();
            // After the clients, so that none is served before the death that sent it here is known.
            if inherited.get().is_none() && !follow(&mut agent, &mut entrusted) {
                let inherit = |(index, fds)| Some((index, Muter::inherit(fds).ok()?));
                inherited.get_or_init(|| entrusted.drain().filter_map(inherit).collect());
            }
            for stream in streams?.into_iter().flatten() {
                // If no thread can be had, the client finds its socket closed and comes again.
                let _ = thread::Builder::new().spawn_scoped(scope, move || serve(Channel::new(stream), inherited));
            }
        }
    })
}

/// Notes what the agent has said. Returns whether it lives.
fn follow(agent: &mut Channel, entrusted: &mut HashMap<u32, [OwnedFd; 4]>) -> bool {
    loop {
        let Ok(message) = agent.receive::<u32>() else { return false };
        let Some((index, fds)) = message else { return true };
        entrusted.remove(&index);
        entrusted.extend(fds.try_into().map(|fds| (index, fds)));
    }
}

fn serve(mut client: Channel, inherited: &OnceLock<Muters>) -> io::Result<()> {
    let mut rescuer = Rescuer { repair: Repair::open()?, conntrack: Conntrack::open()?, inherited, own: Muters::new() };
    loop {
        let reply = match client.wait(START_PATIENCE) {
            Ok((rescue, mut fds)) => {
                let socket = fds.pop().ok_or_else(|| Refused::misuse("the request must carry a descriptor"));
                let outcome = socket.and_then(|socket| rescuer.rescue(socket.into(), rescue));
                outcome.map_or_else(|Refused(refusal)| Reply::Refused(refusal), |()| Reply::Done)
            }
            Err(Error::TimedOut) => continue,
            Err(_) => return Ok(()),
        };
        client.send(&reply, &[]).map_err(io::Error::other)?;
    }
}

struct Rescuer<'a> {
    repair: Repair,
    conntrack: Conntrack,
    inherited: &'a OnceLock<Muters>,
    own: Muters,
}

impl Rescuer<'_> {
    fn rescue(&mut self, socket: Foreign, Rescue { saved, stranded }: Rescue) -> Result<(), Refused> {
        let inherited = self.inherited.get();
        let Some(Stranded { interface, socket: before, snapshot, options }) = stranded else {
            if let Some(flow) = flow_of(socket.as_fd()) {
                inherited.iter().flat_map(|muters| muters.values()).try_for_each(|muter| muter.set(&flow, false))?;
            }
            return Ok(self.repair.back_out(&socket, &saved)?);
        };
        let flow = before.flow();
        if let Ok(Some(entry)) = self.conntrack.find(&flow) {
            self.conntrack.refresh(&flow, &entry);
        }
        let muter = match (inherited.and_then(|muters| muters.get(&interface)), self.own.entry(interface)) {
            (Some(muter), _) => Some(muter),
            (None, Entry::Occupied(own)) => Some(&*own.into_mut()),
            // The interface may have gone, and then no packet can come by it.
            (None, Entry::Vacant(own)) => Muter::attach(interface).ok().map(|muter| &*own.insert(muter)),
        };
        let mute = |is_muted| _ = muter.map(|muter| muter.set(&flow, is_muted));
        let outcome = self.repair.rescue(socket, (before, &saved), &snapshot, &options, mute);
        if outcome.is_err() {
            mute(false);
        }
        Ok(outcome?)
    }
}

fn flow_of(socket: BorrowedFd<'_>) -> Option<Flow> {
    let (local, remote) = (getsockname(socket).ok()?, getpeername(socket).ok()??);
    Some(Flow::new(Protocol::Tcp, local.try_into().ok()?, remote.try_into().ok()?))
}
