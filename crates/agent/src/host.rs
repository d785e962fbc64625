//! The kernel that the agent works on.

use std::os::fd::AsFd;

use rustix::thread::capabilities;
use sidelane_flow::{Path, Reason};
use sidelane_linux::conntrack::Conntrack;
use sidelane_linux::ipsec::Ipsec;
use sidelane_linux::policy::Policy;
use sidelane_linux::repair::Repair;
use sidelane_linux::routing::{LOOPBACK, Query, Route, Routing};
use sidelane_linux::subscribers::Subscribers;

use crate::error::{Doing, Error, Refused};
use crate::flows::Cast;
use crate::needs;

/// One network namespace.
pub(crate) struct Host {
    pub namespace: u64,
    pub repair: Repair,
    pub routing: Routing,
    pub conntrack: Conntrack,
    pub policy: Policy,
    pub ipsec: Ipsec,
    pub subscribers: Subscribers,
}

impl Host {
    /// Opens the calling thread's, if the kernel and the process's privilege will do.
    pub fn open() -> Result<Self, Error> {
        let probe = needs::probe();
        if let Some(feature) = needs::missing_feature(&probe) {
            return Err(Error::OldKernel(feature));
        }
        check_capabilities()?;
        let probe = probe.doing("open an AF_XDP socket")?;
        let namespace = sidelane_linux::socket::namespace(probe.as_fd()).doing("identify the network namespace")?;
        Ok(Self {
            namespace,
            repair: Repair::open().doing("load a socket filter and open a raw socket")?,
            routing: Routing::open().doing("follow the routes")?,
            conntrack: Conntrack::open().doing("reach conntrack")?,
            policy: Policy::open().doing("follow the firewall")?,
            ipsec: Ipsec::open().doing("follow the IPsec policies")?,
            subscribers: Subscribers::open(),
        })
    }

    /// Re-injection goes through the loopback interface.
    pub fn check_loopback(&mut self) -> Result<(), Refused> {
        if self.routing.link(LOOPBACK).is_some_and(|link| link.up) { Ok(()) } else { Err(Reason::LoopbackDown.into()) }
    }

    /// The way that a flow leaves, if a lane may take it.
    pub fn way(&mut self, query: &Query, cast: Cast) -> Result<(Route, Path), Refused> {
        let route = match cast {
            Cast::Unicast => self.routing.route(query)?,
            Cast::Published { interface, .. } => self.routing.route_to_group(query, interface)?,
        };
        // A route may name it for an address that is not this host's.
        if route.neighbour.interface == LOOPBACK {
            return Err(Reason::NotEthernet.into());
        }
        self.complete(route)
    }

    /// The same for a flow that a pipe may take.
    pub fn local_way(&mut self, query: &Query) -> Result<(Route, Path), Refused> {
        self.check_loopback()?;
        let route = self.routing.route_within(query)?;
        // The addresses of a VRF have a device of their own.
        if route.neighbour.interface == LOOPBACK { self.complete(route) } else { Err(Reason::Loopback.into()) }
    }

    fn complete(&mut self, route: Route) -> Result<(Route, Path), Refused> {
        let path = self.routing.path(&route)?;
        self.check_loopback()?;
        self.ipsec.check(&route.flow)?;
        Ok((route, path))
    }
}

fn check_capabilities() -> Result<(), Error> {
    let held = capabilities(None).doing("read the capabilities")?.effective;
    needs::missing_capabilities(held).next().map_or(Ok(()), |name| Err(Error::NoPrivilege(name)))
}
