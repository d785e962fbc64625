//! Joining groups. The kernel keeps the memberships, and speaks IGMP and MLD.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::net::sockopt::{set_socket_recv_buffer_size, set_socket_recv_buffer_size_force, set_socket_reuseaddr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use sidelane_control::{Reply, Request};
use sidelane_flow::Reason;
use sidelane_lane::SlotKey;
use sidelane_linux::multicast;
use sidelane_linux::socket::namespace;

use super::datagrams::{self, QUEUE_BYTES};
use super::record::Lane;
use crate::lease::{Lease, failed, fault, reason_of, refused};

/// How long the agent gets to load its programs for groups, and how often it is asked.
const LOADING: (Duration, Duration) = (Duration::from_secs(10), Duration::from_millis(2));

/// Joins `group` on the lane's interface, for all sources unless some are named.
pub(super) fn join(lane: &mut Lane, lease: &mut Lease, group: SocketAddr, sources: &[IpAddr]) -> io::Result<SlotKey> {
    lease.check()?;
    let (socket, give_up) = (open(group, lease, sources)?, Instant::now() + LOADING.0);
    let (groups, lanes) = (Some(vec![group.ip()]), vec![lease.lane]);
    let mut call = |request: &Request| lease.ask(|agent| agent.call(request, &[socket.as_fd()])).map_err(failed);
    let request = Request::Subscribe { groups: groups.clone(), latch: None, lanes };
    let latch = loop {
        match call(&request) {
            Ok((Reply::Subscribed { latch, .. }, _)) => break latch,
            Err(error) if reason_of(&error) == Some(Reason::Attaching) && Instant::now() < give_up => {
                std::thread::sleep(LOADING.1);
            }
            outcome => return Err(outcome.err().unwrap_or_else(fault)),
        }
    };
    call(&Request::Regroup(groups)).inspect_err(|_| lease.tell(&Request::Unsubscribe(lease.lane, latch)))?;
    let key = datagrams::insert(lane, socket, group, None);
    lane.subscribe(key, latch);
    lane.ask_kernel(key, lane.now, false);
    Ok(key)
}

fn open(group: SocketAddr, lease: &mut Lease, sources: &[IpAddr]) -> io::Result<UdpSocket> {
    let family = if group.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    // In another namespace the interface's index means something else.
    if namespace(socket.as_fd())? != lease.ask(|agent| namespace(agent.notices()))? {
        return Err(refused(Reason::OtherNamespace));
    }
    let interface = lease.lane.interface;
    set_socket_reuseaddr(&socket, true)?;
    // Beyond `net.core.rmem_max` it takes privilege.
    set_socket_recv_buffer_size_force(&socket, QUEUE_BYTES as usize)
        .or_else(|_| set_socket_recv_buffer_size(&socket, QUEUE_BYTES as usize))?;
    let bound = match group {
        SocketAddr::V6(group) => SocketAddrV6::new(*group.ip(), group.port(), 0, interface).into(),
        group => group,
    };
    rustix::net::bind(&socket, &bound)?;
    multicast::join(socket.as_fd(), interface, group.ip(), sources)?;
    Ok(socket.into())
}
