//! The programs for groups, from when they are first needed. Loading and attaching are slow, so each has a thread.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::panic;
use std::thread::{self, JoinHandle};

use sidelane_control::LaneId;
use sidelane_flow::Reason;
use sidelane_linux::foreign::drop_aside;
use sidelane_linux::subscribers::JoinAlarm;
use sidelane_xdp::groups::{Hooks, Post};
use sidelane_xdp::{Groups, Interface};

use crate::error::Refused;
use crate::news::{Mailbox, News};

pub(crate) struct Driver {
    /// `None` until they are asked for.
    groups: Option<Result<Box<Groups>, Refused>>,
    alarm: Option<JoinAlarm>,
    /// Every lane gets it as it is opened, as no thread may be able to take a descriptor at a later join.
    ring: Option<OwnedFd>,
    /// The interfaces that they are on their way to, or have failed to get to.
    unhooked: HashMap<u32, Refused>,
    posts: HashMap<LaneId, Post>,
    threads: Vec<JoinHandle<()>>,
    mailbox: Mailbox,
}

impl Driver {
    pub fn new(mailbox: Mailbox) -> Self {
        let (unhooked, posts, threads) = Default::default();
        Self { groups: None, alarm: None, ring: None, unhooked, posts, threads, mailbox }
    }

    pub fn get(&mut self) -> Option<&mut Groups> {
        self.groups.as_mut()?.as_deref_mut().ok()
    }

    /// A descriptor of the group ring, which is made if need be.
    pub fn ring(&mut self) -> Result<OwnedFd, Refused> {
        let ring = self.ring.take().map_or_else(sidelane_xdp::group_ring, Ok)?;
        Ok(rustix::io::fcntl_dupfd_cloexec(self.ring.insert(ring), 0)?)
    }

    /// The programs. It begins to load them if that is still to do.
    pub fn demand(&mut self) -> Result<&mut Groups, Refused> {
        if self.groups.is_none() {
            let ring = self.ring()?;
            let load = || Groups::load().and_then(|(mut groups, why)| groups.share_by(ring).map(|()| (groups, why)));
            self.spawn(|| {
                News::Loaded(match panic::catch_unwind(load) {
                    Ok(Ok((groups, why))) => Ok((Box::new(groups), why.map(|why| why.to_string()))),
                    Ok(Err(error)) => Err(error.into()),
                    Err(_) => Err(Refused::new(Reason::DriverRefused, "the loader panicked")),
                })
            })?;
        }
        self.groups.get_or_insert(Err(Reason::Attaching.into())).as_deref_mut().map_err(|refused| refused.clone())
    }

    /// As [`Driver::demand`], on an interface.
    pub fn demand_on(&mut self, interface: u32) -> Result<(), Refused> {
        if self.demand()?.hooks.contains_key(&interface) {
            return Ok(());
        }
        if !self.unhooked.contains_key(&interface) {
            let hooker = self.demand()?.hooker()?;
            self.spawn(move || News::Hooked(interface, hooker.attach(interface).map_err(Refused::from)))?;
        }
        Err(self.unhooked.entry(interface).or_insert(Reason::Attaching.into()).clone())
    }

    fn spawn(&mut self, work: impl FnOnce() -> News + Send + 'static) -> Result<(), Refused> {
        let mailbox = self.mailbox.clone();
        let thread = thread::Builder::new().name("sidelane-groups".into()).spawn(move || mailbox.post(work()));
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(thread.map_err(|error| Refused::new(Reason::NoMemory, error))?);
        Ok(())
    }

    pub fn note_loaded(&mut self, outcome: Result<Box<Groups>, Refused>) {
        self.alarm = outcome.as_ref().ok().and_then(|groups| JoinAlarm::set(groups.join_filter().ok()?).ok());
        self.groups = Some(outcome);
    }

    pub fn note_hooked(&mut self, interface: u32, outcome: Result<Hooks, Refused>) {
        self.unhooked.remove(&interface);
        match outcome {
            Ok(hooks) => _ = self.get().map(|groups| groups.hooks.insert(interface, hooks)),
            Err(refused) => _ = self.unhooked.insert(interface, refused),
        }
    }

    /// Whether a lane that has a post learns of each join at once.
    pub fn announces_joins(&self) -> bool {
        self.alarm.is_some()
    }

    /// Forgets the interfaces that have gone, and lets what has failed be tried again.
    pub fn review(&mut self, mut exists: impl FnMut(u32) -> bool) {
        self.unhooked.retain(|_, refused| refused.0.reason == Reason::Attaching);
        self.groups.take_if(|groups| groups.as_ref().is_err_and(|refused| refused.0.reason != Reason::Attaching));
        if let Some(groups) = self.get() {
            groups.hooks.retain(|index, _| exists(*index));
        }
    }

    /// The number of a lane's post, which is opened if need be.
    pub fn post(&mut self, lane: LaneId, interface: &Interface) -> Result<u16, Refused> {
        if let Some(post) = self.posts.get(&lane) {
            return Ok(post.number);
        }
        let post = self.demand()?.open_post(interface.inlet(lane.number)?)?;
        Ok(self.posts.entry(lane).or_insert(post).number)
    }

    pub fn close_posts(&mut self, is_closing: impl Fn(LaneId) -> bool) {
        self.posts.extract_if(|lane, _| is_closing(*lane)).for_each(drop_aside);
    }

    /// Detaches the programs, and waits for that. Their news must be thrown away.
    pub fn clear(&mut self) {
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        *self = Self::new(self.mailbox.clone());
    }
}
