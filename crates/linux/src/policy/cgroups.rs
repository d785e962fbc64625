//! The `cgroup_skb` programs that apply to a socket. Its cgroup is the one that it was made in, whoever holds it now.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, iter};

use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::io::{Errno, Result};
use sidelane_flow::Flow;
use sidelane_policy::{Cgroup, Direction};

use crate::bpf::{self, CGROUP_EGRESS, CGROUP_INGRESS};
use crate::cgroup::MOUNTS;
use crate::diag;
use crate::netlink::Netlink;

/// The most cgroups that are remembered beside one for each flow.
const SPARE: usize = 64;

pub struct Cgroups {
    diag: Result<Netlink>,
    /// Until cgroup v2 has been mounted somewhere, no program can have been attached.
    is_in_use: bool,
    mount: Option<OwnedFd>,
    /// By id, with each one's folder in the mount if that was found.
    known: HashMap<Option<u64>, (Option<PathBuf>, Cgroup)>,
}

impl Cgroups {
    pub fn open() -> Self {
        let diag = Netlink::open(Some(rustix::net::netlink::SOCK_DIAG), &[]);
        Self { diag, is_in_use: is_in_use(), mount: mount(), known: HashMap::new() }
    }

    pub fn of_socket(&mut self, flow: &Flow, inode: Option<u64>) -> Option<u64> {
        const CGROUP_ID: u16 = 21;
        let socket = self.diag.as_mut().ok().filter(|_| self.is_in_use)?;
        let parse = |answer: &[u8]| {
            let is_it = inode.is_none_or(|inode| diag::inode(answer) == Some(inode as u32));
            diag::attributes(answer).array(CGROUP_ID).filter(|_| is_it).map(u64::from_ne_bytes)
        };
        let mut found = socket.ask(diag::of_flow(flow, 0), parse).ok();
        // A UDP socket need not be the one that gets the answers to what it sends.
        for family in [libc::AF_INET, libc::AF_INET6] {
            if found.is_none() && inode.is_some() {
                let on_port = diag::on_port(family, flow.local().port());
                socket.ask_all(on_port, |answer| found = found.or_else(|| parse(answer))).ok()?;
            }
        }
        found
    }

    pub fn get(&mut self, id: Option<u64>) -> Result<&Cgroup> {
        Ok(match self.known.entry(id) {
            Entry::Occupied(known) => &known.into_mut().1,
            Entry::Vacant(unread) => {
                let folder = self.mount.as_ref().zip(id).and_then(|(mount, id)| find(mount, id));
                let cgroup = if self.is_in_use {
                    read(id, self.mount.as_ref().zip(folder.as_ref()))?
                } else {
                    Cgroup::default()
                };
                &unread.insert((folder, cgroup)).1
            }
        })
    }

    /// Returns whether flows must be judged again.
    pub fn poll(&mut self, flows: usize) -> bool {
        if !self.is_in_use {
            self.is_in_use = is_in_use();
            self.mount = self.is_in_use.then(mount).flatten();
            self.known.retain(|_, _| !self.is_in_use);
            return self.is_in_use;
        }
        let before = self.known.len();
        let mount = self.mount.as_ref();
        let is_current = |id: &_, (folder, cgroup): &mut (Option<_>, _)| match read(*id, mount.zip(folder.as_ref())) {
            Err(Errno::MFILE | Errno::NFILE) => true,
            now => now.as_ref() == Ok(&*cgroup),
        };
        if before > SPARE + flows {
            self.known.clear();
        }
        self.known.retain(is_current);
        self.known.len() < before
    }
}

fn is_in_use() -> bool {
    match fs::read_to_string("/proc/thread-self/cgroup") {
        Ok(hierarchies) => hierarchies.lines().any(|line| line.starts_with("0::")),
        Err(error) => error.kind() != std::io::ErrorKind::NotFound,
    }
}

/// `ip netns exec` hides the mount, but not from the process that ran it. So ancestors are tried too, a few at most.
fn mount() -> Option<OwnedFd> {
    let parent = |process: &String| {
        let status = fs::read_to_string(format!("{process}/status")).ok()?;
        Some(format!("/proc/{}", status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim()))
    };
    // A private agent is nobody's child. It inherits this from its program.
    static FIRST: LazyLock<u32> = LazyLock::new(std::process::id);
    let ancestors = iter::successors(Some(format!("/proc/{}", *FIRST)), parent).take(16);
    let roots = ancestors.chain(["/proc/1".into()]).map(|process| process + "/root");
    let paths = iter::once(String::new()).chain(roots).flat_map(|root| MOUNTS.map(|mount| format!("{root}/{mount}")));
    paths
        .filter_map(|path| rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok())
        .find(|fd| rustix::fs::fstatfs(fd).is_ok_and(|it| it.f_type == libc::CGROUP2_SUPER_MAGIC))
}

fn open(mount: &OwnedFd, folder: &Path) -> Result<OwnedFd> {
    rustix::fs::openat(mount, folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// A cgroup's id is its folder's inode, and is higher than those of its ancestors.
fn find(mount: &OwnedFd, id: u64) -> Option<PathBuf> {
    let mut folders = vec![PathBuf::from(".")];
    while let Some(folder) = folders.pop() {
        let Ok(status) = rustix::fs::statat(mount, &folder, AtFlags::empty()) else { continue };
        if status.st_ino == id {
            return Some(folder);
        }
        let has_children = status.st_nlink > 2;
        let entries = has_children.then(|| open(mount, &folder).and_then(Dir::new)).into_iter().flatten();
        for entry in entries.flat_map(|entries| entries.map_while(Result::ok)) {
            let name = entry.file_name().to_bytes();
            if entry.file_type().is_dir() && entry.ino() <= id && !matches!(name, b"." | b"..") {
                folders.push(folder.join(OsStr::from_bytes(name)));
            }
        }
    }
    None
}

fn read(id: Option<u64>, place: Option<(&OwnedFd, &PathBuf)>) -> Result<Cgroup> {
    const CGROUP_SKB: u32 = 8;
    let Some((mount, folder)) = place else {
        let is_skb = |id: &u32| bpf::describe(*id).is_some_and(|(kind, _)| kind == CGROUP_SKB);
        let any = bpf::loaded()?.into_iter().find(is_skb);
        let programs = any.into_iter().flat_map(|id| [(Direction::In, id), (Direction::Out, id)]).collect();
        return Ok(Cgroup {
            name: "some cgroup, as the socket's own is not found under /sys/fs/cgroup,".into(),
            programs,
        });
    };
    let fd = open(mount, folder)?;
    if Some(rustix::fs::fstat(&fd)?.st_ino) != id {
        return Err(Errno::STALE);
    }
    let programs = match bpf::attached_both_ways(fd.as_raw_fd().cast_unsigned(), [CGROUP_INGRESS, CGROUP_EGRESS]) {
        // The kernel has no cgroup programs.
        Err(Errno::INVAL) => Vec::new(),
        programs => programs?,
    };
    Ok(Cgroup { name: format!("cgroup /{}", folder.strip_prefix(".").unwrap_or(folder).display()), programs })
}
