//! What the standby does for a client.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::net::{getpeername, getsockname};
use sidelane_control::{Packet, Rescue, Stranded};
use sidelane_flow::{Flow, Protocol};
use sidelane_linux::candidate::identify;
use sidelane_linux::conntrack::Conntrack;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::repair::{Repair, SavedOptions};
use sidelane_linux::{inject, packet, socket};
use sidelane_xdp::Muter;

use crate::client::socket_pair;
use crate::error::Refused;

/// The kernel closes a dead agent's descriptors one by one, so a client may learn of the death up to this much sooner.
const DYING: Duration = Duration::from_secs(30);

/// The agent's egress programs, whose maps are its alone to edit for as long as it lives.
#[derive(Default)]
pub(super) struct Legacy {
    muters: Option<HashMap<u32, Muter>>,
    /// The flows that were lately rescued without those, which may have them muted still.
    early: VecDeque<(Instant, Flow)>,
}

impl Legacy {
    pub fn inherit(&mut self, muters: HashMap<u32, Muter>) {
        self.muters = Some(muters);
        for (_, flow) in std::mem::take(&mut self.early).into_iter().filter(|(at, _)| at.elapsed() < DYING) {
            self.unmute(flow);
        }
    }

    fn unmute(&mut self, flow: Flow) {
        let Some(muters) = &self.muters else {
            self.early.drain(..self.early.partition_point(|(at, _)| at.elapsed() >= DYING));
            return self.early.push_back((Instant::now(), flow));
        };
        muters.values().for_each(|muter| _ = muter.set(&flow, false));
    }

    fn muter(&self, interface: u32) -> Option<&Muter> {
        self.muters.as_ref()?.get(&interface)
    }
}

pub(super) struct Rescuer {
    namespace: u64,
    repair: Repair,
    conntrack: Conntrack,
    /// For the interfaces that the agent has not left a program on.
    own: HashMap<u32, Muter>,
}

impl Rescuer {
    pub fn open() -> io::Result<Self> {
        let namespace = socket::namespace(socket_pair()?.0.as_fd())?;
        Ok(Self { namespace, repair: Repair::open()?, conntrack: Conntrack::open()?, own: HashMap::new() })
    }

    pub fn rescue(&mut self, socket: Foreign, rescue: Rescue, legacy: &mut Legacy) -> Result<(), Refused> {
        let protocol = if matches!(rescue, Rescue::Datagrams { .. }) { Protocol::Udp } else { Protocol::Tcp };
        // A socket names its port even in the middle of a rebuild. Its owner must not get another by asking.
        let port = identify(socket.as_fd(), protocol, self.namespace)?.port();
        match rescue {
            Rescue::BackOut(saved) => {
                flow_of(socket.as_fd()).inspect(|flow| legacy.unmute(*flow));
                Ok(self.repair.back_out(&socket, &saved)?)
            }
            Rescue::Thaw(saved, stranded) if stranded.socket.flow().local().port() == port => {
                let outcome = self.thaw(socket, &saved, &stranded, legacy);
                legacy.unmute(stranded.socket.flow());
                outcome
            }
            Rescue::Thaw(..) => Err(Refused::misuse("the connection is not of this socket's port")),
            Rescue::Datagrams { interface, unread } => {
                let interface = legacy.muter(interface).map(|_| interface);
                unread.into_iter().for_each(|datagram| self.deliver(datagram, port, interface));
                Ok(())
            }
        }
    }

    fn thaw(&mut self, fd: Foreign, saved: &SavedOptions, stranded: &Stranded, legacy: &Legacy) -> Result<(), Refused> {
        let Stranded { interface, socket: before, ref snapshot, ref options } = *stranded;
        let flow = before.flow();
        if let Ok(Some(entry)) = self.conntrack.find(&flow) {
            self.conntrack.refresh(&flow, &entry);
        }
        let muter = match (legacy.muter(interface), self.own.entry(interface)) {
            (Some(muter), _) => Some(muter),
            (None, Entry::Occupied(own)) => Some(&*own.into_mut()),
            // The interface may have gone, and then no packet can come by it.
            (None, Entry::Vacant(own)) => Muter::attach(interface).ok().map(|muter| &*own.insert(muter)),
        };
        let mute = |is_muted| _ = muter.map(|muter| muter.set(&flow, is_muted));
        Ok(self.repair.rescue(fd, (before, saved), snapshot, options, mute).inspect_err(|_| mute(false))?)
    }

    /// A group's datagram needs an `interface` with the egress program. The firewall may drop any, as it is entitled to.
    fn deliver(&self, datagram: Packet, port: u16, interface: Option<u32>) {
        let mut datagram = datagram.into_vec();
        let is_own = |flow: &Flow| (flow.protocol(), flow.local().port()) == (Protocol::Udp, port);
        let Some(local) = packet::prepare(&mut datagram).filter(is_own).map(|flow| flow.local().ip()) else { return };
        let _ = match interface.filter(|_| local.is_multicast()) {
            Some(interface) => inject::loop_back(interface, &datagram, local),
            None => self.repair.injector().deliver(&datagram, local),
        };
    }
}

fn flow_of(socket: BorrowedFd<'_>) -> Option<Flow> {
    let (local, remote) = (getsockname(socket).ok()?, getpeername(socket).ok()??);
    Some(Flow::new(Protocol::Tcp, local.try_into().ok()?, remote.try_into().ok()?))
}
