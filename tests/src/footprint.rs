//! What processes and an interface hold, to show that it is given back.

use std::collections::HashSet;
use std::fs;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use sidelane_control::{ADDRESS, Channel, Hello, Reply, Request};
use sidelane_ring::shared::Pool;
use sidelane_testbed::Host;

use crate::PATIENCE;

/// What one process holds.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The KiB of its resident memory that are its own.
    pub anonymous: usize,
    /// Its descriptors.
    pub fds: usize,
    /// Those of them that are bells and timers.
    pub alarms: usize,
    /// The lanes that it has or has granted.
    pub lanes: usize,
}

impl Footprint {
    /// That of a live process.
    #[track_caller]
    pub fn of(pid: u32) -> Self {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process lives");
        let anonymous = status.lines().find_map(|line| kibibytes(line, "RssAnon:")).expect("the process lives");
        let open =
            fs::read_dir(format!("/proc/{pid}/fd")).unwrap().filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
        let open: Vec<_> = open.map(|name| name.display().to_string()).collect();
        // A client maps each lane's checkpoints, perhaps in pieces, and the agent holds them open.
        let is_store = |name: &&str| name.contains("sidelane-checkpoints");
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let mapped: HashSet<_> = maps.lines().filter(is_store).filter_map(|line| line.split(' ').nth(4)).collect();
        let lanes = mapped.len().max(open.iter().map(String::as_str).filter(is_store).count());
        let alarms = open.iter().filter(|name| name.ends_with("[eventfd]") || name.ends_with("[timerfd]")).count();
        Self { anonymous, fds: open.len(), alarms, lanes }
    }

    /// The resident KiB of a live process, with shared pages and without its code and constants. How much of those is
    /// mapped depends on the file system's folios.
    #[track_caller]
    pub fn resident(pid: u32) -> usize {
        Self::resident_in(pid, |mapping| {
            !(mapping.contains(" /") && [" r--p ", " r-xp "].iter().any(|it| mapping.contains(it)))
        })
    }

    /// The resident KiB of those mappings whose line in `/proc/PID/maps` is `wanted`.
    #[track_caller]
    pub fn resident_in(pid: u32, wanted: impl Fn(&str) -> bool) -> usize {
        let text = fs::read_to_string(format!("/proc/{pid}/smaps")).expect("the process lives");
        // The name of each of a mapping's figures begins with a capital.
        let mappings = text.lines().filter(|line| !line.starts_with(char::is_uppercase));
        let sizes = text.lines().filter_map(|line| kibibytes(line, "Rss:"));
        mappings.zip(sizes).filter(|(mapping, _)| wanted(mapping)).map(|(_, size)| size).sum()
    }
}

fn kibibytes(line: &str, name: &str) -> Option<usize> {
    Some(line.strip_prefix(name)?.trim_end_matches("kB").trim().parse().unwrap())
}

/// A view of the RX frames of an interface's one queue, through a lane that carries nothing. `tc` mode has none.
pub struct Frames {
    pool: Pool,
    total: u32,
    _agent: Channel<UnixStream>,
}

impl Frames {
    /// Asks the running agent of `host` for the lane.
    #[track_caller]
    pub fn watch(host: &Host) -> Self {
        let address = SocketAddr::from_abstract_name(ADDRESS).unwrap();
        let mut agent = Channel::new(host.run(|| UnixStream::connect_addr(&address)).unwrap());
        let hello = Hello { interfaces: vec![host.interface().into()], ..Hello::default() };
        agent.send(&hello, &[]).unwrap();
        let (welcome, _) = agent.wait(PATIENCE).unwrap();
        assert!(matches!(welcome, Reply::Welcome { obstacle: None }), "{welcome:?}");

        let index = host.run(|| fs::read_to_string(format!("/sys/class/net/{}/ifindex", host.interface())));
        agent.send(&Request::OpenLane { interface: index.unwrap().trim().parse().unwrap() }, &[]).unwrap();
        let (reply, fds) = agent.wait(PATIENCE).unwrap();
        let Reply::Lane(grant) = reply else { panic!("no lane: {reply:?}") };
        let socket = &fds[if grant.queues == 0 { 5 } else { 6 }];
        let pool = Pool::map(socket.as_fd(), fds[1].as_fd(), 0, grant.layout).unwrap();
        Self { pool, total: grant.layout.rx_frames, _agent: agent }
    }

    /// How many are neither in the fill ring nor parked. While nothing arrives, those are lost.
    pub fn missing(&self) -> u32 {
        self.total.saturating_sub(self.pool.level() + self.pool.parked())
    }

    /// How many are ready for the kernel to fill.
    pub fn ready(&self) -> u32 {
        self.pool.level()
    }
}
