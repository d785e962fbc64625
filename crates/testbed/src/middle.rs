//! A third host between the client and the server: a router, or a wire that mistreats frames.

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use socket2::{Domain, Socket, Type};

use crate::{Host, Network};

/// The middle host's interfaces toward the client and toward the server.
const SIDES: [&str; 2] = ["near", "far"];

/// What becomes of a frame on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It arrives.
    Sound,
    /// It does not.
    Lost,
    /// It arrives twice.
    Repeated,
    /// It arrives after the next one, or after a pause.
    Overtaken,
    /// It arrives with a bit of its last byte flipped.
    Damaged,
}

/// The host in the middle. Its interfaces are `near`, toward the client, and `far`.
pub struct Middle(pub Host);

impl Middle {
    /// A network whose hosts are each wired to a third, which does nothing yet.
    pub fn between() -> (Network, Self) {
        let Network { client: middle, server: _spare } = Network::new();
        middle.ip(&format!("link delete {}", middle.interface()));
        let wire = |client: &Host, server: &Host| {
            for ((side, host), index) in SIDES.iter().zip([client, server]).zip([21, 22]) {
                let peer = format!("name {} netns {} index 11", host.interface(), host.namespace_path());
                middle.ip(&format!("link add name {side} index {index} up type veth peer {peer}"));
            }
        };
        (Network::wired_by(wire), Self(middle))
    }

    /// A network whose hosts reach each other by way of a gateway, at 198.18.0.254 and fd00:18::fe.
    pub fn routing() -> (Network, Self) {
        let (network, middle) = Self::between();
        let router = &middle.0;
        router.sysctl("net.ipv4.ip_forward", "1");
        router.sysctl("net.ipv6.conf.all.forwarding", "1");
        for (side, (host, other)) in
            SIDES.iter().zip([(&network.client, &network.server), (&network.server, &network.client)])
        {
            router.ip(&format!("address add 198.18.0.254 peer {} dev {side}", host.ipv4()));
            router.ip(&format!("address add fd00:18::fe peer {} dev {side} nodad", host.ipv6()));
            // Neighbour discovery for a forwarded packet needs a link-local address that is no longer tentative.
            router.ip(&format!("address add fe80::fe/64 dev {side} nodad"));
            host.ip(&format!("route add {} via 198.18.0.254", other.ipv4()));
            host.ip(&format!("route add {} via fd00:18::fe", other.ipv6()));
        }
        (network, middle)
    }

    /// Carries frames both ways during `work`. `fate` is asked about each TCP segment over IPv4, by its number in its
    /// direction. Returns the result, and how many frames were mistreated.
    pub fn relay<T>(
        &self,
        network: &Network,
        fate: impl Fn(u64) -> Fate + Sync,
        work: impl FnOnce() -> T,
    ) -> (T, usize) {
        let [near, far] = self.tap(network);
        let (is_over, mistreated) = (AtomicBool::new(false), AtomicUsize::new(0));
        let carry = |mut from: &Socket, to: &Socket| {
            let (mut buffer, mut held, mut number) = ([0; 2048], None::<Vec<u8>>, 0);
            while !is_over.load(Relaxed) {
                let length = from.read(&mut buffer).unwrap_or(0);
                let (frame, overtaken) = (&mut buffer[..length], held.take());
                let is_tcp = frame.get(12..14) == Some(&[8, 0]) && frame.get(23) == Some(&6);
                number += u64::from(is_tcp);
                let fate = if is_tcp { fate(number) } else { Fate::Sound };
                mistreated.fetch_add((fate != Fate::Sound).into(), Relaxed);
                held = (fate == Fate::Overtaken).then(|| frame.to_vec());
                if fate == Fate::Damaged {
                    frame[length - 1] ^= 4;
                }
                let copies = match fate {
                    Fate::Sound | Fate::Damaged => usize::from(length > 0),
                    Fate::Lost | Fate::Overtaken => 0,
                    Fate::Repeated => 2,
                };
                for frame in std::iter::repeat_n(&*frame, copies).chain(overtaken.as_deref()) {
                    let _ = to.send(frame);
                }
            }
        };
        let result = thread::scope(|scope| {
            scope.spawn(|| carry(&near, &far));
            scope.spawn(|| carry(&far, &near));
            let _end = Raise(&is_over);
            work()
        });
        (result, mistreated.into_inner())
    }

    /// Carries frames both ways during `work`, each after `delay`.
    pub fn delay<T>(&self, network: &Network, delay: Duration, work: impl FnOnce() -> T) -> T {
        let ([near, far], is_over) = (self.tap(network), &AtomicBool::new(false));
        thread::scope(|scope| {
            for (mut from, to) in [(&near, &far), (&far, &near)] {
                // A whole window may come at once.
                rustix::net::sockopt::set_socket_recv_buffer_size_force(from, 32 << 20).expect("enlarging a buffer");
                let (queue, queued) = mpsc::channel();
                scope.spawn(move || {
                    let mut buffer = [0; 2048];
                    while !is_over.load(Relaxed) {
                        if let Ok(length) = from.read(&mut buffer) {
                            let _ = queue.send((Instant::now() + delay, buffer[..length].to_vec()));
                        }
                    }
                });
                scope.spawn(move || {
                    for (due, frame) in queued {
                        thread::sleep(due.saturating_duration_since(Instant::now()));
                        let _ = to.send(&frame);
                    }
                });
            }
            let _end = Raise(is_over);
            work()
        })
    }

    /// A packet socket on each side.
    fn tap(&self, network: &Network) -> [Socket; 2] {
        for host in [&network.client, &network.server] {
            // As on a real wire, frames must be of the MTU and have whole checksums.
            host.ethtool(&format!("-K {} tx off", host.interface()));
        }
        SIDES.map(|side| self.0.run(|| packet_socket(side)).expect("opening a packet socket"))
    }
}

/// Sets a flag when dropped, so that a failed assertion ends the relay too.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn packet_socket(interface: &str) -> io::Result<Socket> {
    let index = fs::read_to_string(format!("/sys/class/net/{interface}/ifindex"))?;
    let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index.trim().parse().map_err(io::Error::other)?,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the address is of the stated size.
    if unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), mem::size_of_val(&address) as u32) } != 0 {
        return Err(io::Error::last_os_error());
    }
    socket.set_read_timeout(Some(Duration::from_millis(2)))?;
    Ok(socket)
}
