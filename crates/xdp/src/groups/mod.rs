//! The programs for multicast, which all of an agent's interfaces share.

mod tables;
mod watch;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use aya::maps::{MapData, SockMap};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};

pub use self::tables::{Audience, Channel, READERS, Reader, Tables};
pub use self::watch::{Signature, Watch};
use crate::error::{Doing, Error};
use crate::link::{Hook, Link};
use crate::mapped::{Arrays, Entry, freeze};
use crate::programs::{LOADING, descriptor, ids, load_all, program};

/// `RINGS` of `groups.c`.
const POSTS: u16 = 1024;

/// The programs and their maps.
pub struct Groups {
    /// By interface.
    pub hooks: HashMap<u32, Hooks>,
    /// Who gets what.
    pub tables: Tables,
    /// What is known of each port's other sockets.
    pub watch: Watch,
    object: Ebpf,
    posts: Arrays<3>,
    group_rings: Arrays<1>,
    group_ring: Option<Entry<1>>,
    /// By post: whether that is open, and its lane's ring.
    tenants: HashMap<u16, (Weak<()>, OwnedFd)>,
    targets: SockMap<MapData>,
}

/// The programs on one interface. Dropping it detaches them, which blocks for some milliseconds.
pub struct Hooks {
    _links: [Link; 2],
}

/// The means to attach the programs from any thread.
pub struct Hooker([OwnedFd; 2]);

impl Hooker {
    /// Attaches them to an interface of the calling thread's network namespace. It blocks for some milliseconds.
    pub fn attach(&self, interface: u32) -> Result<Hooks, Error> {
        let attach = |program: &OwnedFd, hook| Link::create(program.as_fd(), interface, hook).map(Link);
        let links = attach(&self.0[0], Hook::Egress).and_then(|first| Ok([first, attach(&self.0[1], Hook::Ingress)?]));
        Ok(Hooks { _links: links.doing("attach the programs for groups")? })
    }
}

/// A lane, as the programs know it. Dropping it blocks until none still writes to the lane.
pub struct Post {
    /// Its number.
    pub number: u16,
    _entry: Entry<3>,
    _tenancy: Arc<()>,
}

impl Groups {
    /// Loads them, which takes a tenth of a second or so. The second answer is why every datagram has to be left to the
    /// kernel too, if so.
    pub fn load() -> Result<(Self, Option<Error>), Error> {
        let seeing = || {
            let bytes = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/groups-seeing.o"));
            let groups = Self::of(EbpfLoader::new().load(bytes).doing(LOADING)?)?;
            groups.watch.check().map(|()| groups)
        };
        seeing().map(|groups| (groups, None)).or_else(|why| Ok((Self::load_blind()?, Some(why))))
    }

    /// Loads programs that read nothing of the kernel's, and so never keep a datagram from it.
    pub fn load_blind() -> Result<Self, Error> {
        let bytes = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/groups.o"));
        Self::of(EbpfLoader::new().btf(None).load(bytes).doing(LOADING)?)
    }

    fn of(mut object: Ebpf) -> Result<Self, Error> {
        load_all(&mut object, None)?;
        let (tables, watch) = (Tables::of(&mut object)?, Watch::of(&mut object)?);
        let mut take = |name| object.take_map(name).expect("the programs define the map");
        let posts = [descriptor(take("rings"))?, descriptor(take("bells"))?, descriptor(take("boards"))?];
        let group_rings = Arrays(Arc::new([descriptor(take("group_rings"))?]));
        let targets = take("targets").try_into().doing(LOADING)?;
        let (hooks, tenants) = Default::default();
        Ok(Self {
            hooks,
            tables,
            watch,
            object,
            posts: Arrays(Arc::new(posts)),
            group_rings,
            group_ring: None,
            tenants,
            targets,
        })
    }

    /// Has them write a datagram for several lanes once, into this [ring](crate::group_ring).
    pub fn share_by(&mut self, ring: OwnedFd) -> Result<(), Error> {
        self.group_rings.add(0, [ring]).map(|entry| self.group_ring = Some(entry))
    }

    /// The ids of its BPF programs.
    pub fn program_ids(&self) -> Vec<u32> {
        ids(&self.object)
    }

    /// The means to attach it.
    pub fn hooker(&self) -> Result<Hooker, Error> {
        let copy = |name| program(&self.object, name)?.try_clone_to_owned().doing(LOADING);
        Ok(Hooker([copy("sidelane_withhold")?, copy("sidelane_groups")?]))
    }

    /// The filter for a member's socket.
    pub fn member_filter(&self) -> Result<BorrowedFd<'_>, Error> {
        program(&self.object, "sidelane_member")
    }

    /// The filter for a netlink socket that hears of joins. It counts each among the changes of every lane with a post.
    pub fn join_filter(&self) -> Result<BorrowedFd<'_>, Error> {
        program(&self.object, "sidelane_joins")
    }

    /// Lets the programs reach the lane with this [inlet](crate::Interface::inlet).
    pub fn open_post(&mut self, inlet: [OwnedFd; 3]) -> Result<Post, Error> {
        self.free_posts();
        let number = (0..POSTS).find(|number| !self.tenants.contains_key(number)).ok_or(Error::NoLane)?;
        let ring = inlet[0].try_clone().doing("open a post")?;
        let (entry, tenancy) = (self.posts.add(number.into(), inlet)?, Arc::new(()));
        self.tenants.insert(number, (Arc::downgrade(&tenancy), ring));
        Ok(Post { number, _entry: entry, _tenancy: tenancy })
    }

    /// Frees the numbers of the closed posts whose lanes nobody has mapped. Until then a stopped process may have
    /// datagrams to read in the group ring, whose blocks are pinned by that number.
    pub fn free_posts(&mut self) {
        self.tenants.retain(|_, (tenancy, ring)| tenancy.strong_count() > 0 || freeze(ring).is_err());
    }

    /// Has the aimed datagrams go to this socket alone, or to none.
    pub fn aim(&mut self, socket: Option<BorrowedFd<'_>>) -> Result<(), Error> {
        match socket {
            Some(socket) => self.targets.set(0, &socket, 0),
            None => self.targets.clear_index(&0),
        }
        .doing("aim at a socket")
    }
}
