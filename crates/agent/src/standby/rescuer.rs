//! What the standby does for a client.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use sidelane_control::{Rescue, Stranded};
use sidelane_flow::{Flow, Protocol, Reason};
use sidelane_linux::candidate::identify;
use sidelane_linux::conntrack::Conntrack;
use sidelane_linux::foreign::Foreign;
use sidelane_linux::repair::{self, Repair, SavedOptions};
use sidelane_linux::routing::Routing;
use sidelane_linux::socket;
use sidelane_xdp::Muter;

use crate::client::socket_pair;
use crate::error::Refused;
use crate::prepend::{Courier, Prepender};

/// The kernel closes a dead agent's descriptors one by one, so a client may learn of the death up to this much sooner.
const DYING: Duration = Duration::from_secs(30);

/// The agent's egress programs, whose maps are its alone to edit for as long as it lives.
#[derive(Default)]
pub(super) struct Legacy {
    muters: Option<HashMap<u32, Muter>>,
    /// The flows that were lately rescued. Those may have them muted still.
    rescued: VecDeque<(Instant, Flow)>,
}

impl Legacy {
    /// Mutes the connections that are still `frozen`. If their programs die, the kernel would reset each peer that speaks.
    pub fn inherit(&mut self, mut muters: HashMap<u32, Muter>, frozen: impl Iterator<Item = Stranded>) {
        for Stranded { interface, socket, .. } in frozen {
            muter_on(&mut muters, interface).map(|muter| muter.set(&socket.flow(), true));
        }
        self.rescued().for_each(|flow| muters.values().for_each(|muter| _ = muter.set(&flow, false)));
        self.muters = Some(muters);
    }

    pub fn rescued(&self) -> impl Iterator<Item = Flow> {
        self.rescued.iter().filter(|(at, _)| at.elapsed() < DYING).map(|(_, flow)| *flow)
    }

    /// Whether the agent has gone.
    pub fn is_inherited(&self) -> bool {
        self.muters.is_some()
    }

    pub fn unmute(&mut self, flow: Flow) {
        self.rescued.drain(..self.rescued.partition_point(|(at, _)| at.elapsed() >= DYING));
        self.rescued.push_back((Instant::now(), flow));
        self.muters.iter().flat_map(HashMap::values).for_each(|muter| _ = muter.set(&flow, false));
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
    prepender: Prepender,
}

impl Rescuer {
    pub fn open() -> io::Result<Self> {
        let namespace = socket::namespace(socket_pair()?.0.as_fd())?;
        let (own, prepender) = Default::default();
        Ok(Self { namespace, repair: Repair::open()?, conntrack: Conntrack::open()?, own, prepender })
    }

    pub fn rescue(&mut self, socket: Foreign, rescue: Rescue, legacy: &mut Legacy) -> Result<(), Refused> {
        let protocol = if matches!(rescue, Rescue::Datagrams(_)) { Protocol::Udp } else { Protocol::Tcp };
        // A socket names its port even in the middle of a rebuild. Its owner must not get another by asking.
        let port = identify(socket.as_fd(), protocol, self.namespace)?.port();
        match rescue {
            Rescue::BackOut(saved) => {
                socket::connection(socket.as_fd()).inspect(|flow| legacy.unmute(*flow));
                Ok(self.repair.back_out(&socket, &saved)?)
            }
            Rescue::Thaw(saved, stranded) if stranded.socket.flow().local().port() == port => {
                self.thaw(Some((socket, saved)), &stranded, legacy)
            }
            Rescue::Thaw(..) => Err(Refused::misuse("the connection is not of this socket's port")),
            Rescue::Flush(bytes) => Ok(repair::force_send(socket.as_fd(), &bytes)?),
            Rescue::Datagrams(unread) => {
                // Nobody reads its events here, so one that was kept would go stale.
                let routing = &mut Routing::open().map_err(|error| Refused::new(Reason::Fault, error))?;
                let courier = Courier { injector: self.repair.injector(), routing };
                self.prepender.prepend((socket.as_fd(), self.namespace), unread, courier, None).map(drop)
            }
        }
    }

    /// Gives the kernel a connection, in its socket if that is still there.
    pub fn thaw(
        &mut self,
        socket: Option<(Foreign, SavedOptions)>,
        stranded: &Stranded,
        legacy: &mut Legacy,
    ) -> Result<(), Refused> {
        let Stranded { interface, socket: before, ref snapshot, ref options } = *stranded;
        let flow = before.flow();
        if let Ok(Some(entry)) = self.conntrack.find(&flow) {
            self.conntrack.refresh(&flow, &entry);
        }
        let muter = legacy.muter(interface).or_else(|| muter_on(&mut self.own, interface));
        let mute = |is_muted| _ = muter.map(|muter| muter.set(&flow, is_muted));
        let outcome = match socket {
            Some((socket, saved)) => self.repair.rescue(socket, (before, &saved), snapshot, options, mute),
            // It stays muted for the next attempt.
            None => Ok(self.repair.rescue_orphan(before, snapshot, options, mute)?),
        };
        mute(false);
        legacy.unmute(flow);
        Ok(outcome?)
    }
}

/// The interface may have gone, and then no packet can come by it.
fn muter_on(muters: &mut HashMap<u32, Muter>, interface: u32) -> Option<&Muter> {
    match muters.entry(interface) {
        Entry::Occupied(known) => Some(known.into_mut()),
        Entry::Vacant(missing) => Some(missing.insert(Muter::attach(interface).ok()?)),
    }
}
