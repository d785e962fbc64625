//! An epoll set's sockets.
//!
//! The application's set stays a real one and holds everything that is in the kernel. A socket that is promoted
//! leaves it, and is reported from a list of ready sockets that the lanes keep up.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use sidelane_lane::ready;
use slotmap::{SlotMap, new_key_type};

use super::kernel_set::{KernelSet, Operation};
use super::lane_set::{LaneSet, MOST_LANES};
use crate::os::bell::Signal;
use crate::os::lock::{Guard, Striped, Stripes};
use crate::os::sys::Event;

pub(crate) const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;
const EDGE: u32 = libc::EPOLLET as u32;

pub(crate) static LOCKS: Stripes = Stripes::new();

new_key_type! {
    pub(crate) struct ItemKey;
}

/// A socket, as a set sees it.
pub trait Member {
    /// What `poll` reports while it is outside the kernel.
    fn readiness(&self) -> u32;
}

/// A socket that is not in the kernel's set.
struct Item<S> {
    socket: Arc<S>,
    lanes: LaneSet,
    event: Event,
    /// False once a one-shot event has been reported.
    armed: bool,
    queued: bool,
}

impl<S: Member> Item<S> {
    fn events(&self) -> u32 {
        if self.armed { self.socket.readiness() & (self.event.events | ready::ALWAYS) } else { 0 }
    }
}

/// An epoll set inside this one. The kernel reports its kernel events, and this reports its lanes'.
struct Child<S> {
    epoll: Weak<Set<S>>,
    fd: RawFd,
    event: Event,
    armed: bool,
    /// Whether it has had an event since it was last reported.
    fresh: bool,
}

struct Members<S> {
    items: SlotMap<ItemKey, Item<S>>,
    /// Items that may be ready. Keys of removed items are dropped when they come up.
    ready: VecDeque<ItemKey>,
    per_lane: [u32; MOST_LANES],
    children: Vec<Child<S>>,
    parents: Vec<Weak<Set<S>>>,
    fds: Vec<RawFd>,
}

/// Follows one epoll set.
pub struct Set<S> {
    members: Striped<Members<S>>,
    lanes: AtomicU64,
    /// Whether the kernel alone cannot answer for this set.
    pub(crate) mixed: AtomicBool,
    pub(crate) nests: AtomicBool,
    /// Counts the items that it has taken on. It changes under the lock.
    pub(crate) admissions: AtomicU32,
    /// Set once another process may wait on the set.
    pub(crate) passed: AtomicBool,
    /// Whether it may have sockets that are still in the lanes of the process that forked this one.
    pub(crate) is_inherited: AtomicBool,
    pub(crate) signal: Signal,
    pub(crate) kernel: KernelSet,
}

impl<S: Member> Set<S> {
    /// Follows the new, empty set `fd`.
    pub fn new(fd: RawFd) -> Arc<Self> {
        let members = Members {
            items: SlotMap::with_key(),
            ready: VecDeque::new(),
            per_lane: [0; MOST_LANES],
            children: Vec::new(),
            parents: Vec::new(),
            fds: vec![fd],
        };
        Arc::new(Self {
            members: LOCKS.guard(members),
            lanes: AtomicU64::new(0),
            mixed: AtomicBool::new(false),
            nests: AtomicBool::new(false),
            admissions: AtomicU32::new(0),
            passed: AtomicBool::new(false),
            is_inherited: AtomicBool::new(false),
            signal: Signal::new(),
            kernel: KernelSet::new(fd),
        })
    }

    /// Notes another descriptor of the set.
    pub fn duplicated(&self, fd: RawFd) {
        self.members.lock().fds.push(fd);
    }

    /// Notes that `fd` is about to be closed.
    pub(crate) fn closing(&self, fd: RawFd) {
        let mut members = self.members.lock();
        members.fds.retain(|other| *other != fd);
        self.kernel.fd.store(members.fds.first().copied().unwrap_or(-1), Relaxed);
        if members.fds.is_empty() {
            let items = std::mem::take(&mut members.items);
            members.per_lane = [0; MOST_LANES];
            members.children.clear();
            self.summarise(&members);
            drop((members, items));
        }
    }

    /// Gets out the threads that sleep in the kernel's `epoll_wait`, so that they look again.
    pub fn rouse(&self) {
        self.kernel.rouse();
    }

    /// Forgets what the parent's other threads were doing, in the child of a fork.
    pub(crate) fn forked(&self) {
        self.kernel.forget_waiters();
        self.is_inherited.store(self.mixed.load(Relaxed), Relaxed);
    }

    /// Its sockets that are not in the kernel's set.
    pub(crate) fn sockets(&self) -> Vec<Arc<S>> {
        self.members.lock().items.values().map(|item| item.socket.clone()).collect()
    }

    pub(crate) fn has_one_descriptor(&self) -> bool {
        self.members.lock().fds.len() == 1
    }

    pub(crate) fn has_escaped(&self) -> bool {
        self.passed.load(SeqCst)
    }

    /// `epoll_ctl` for another set, `child`, whose descriptor is `fd`.
    pub(crate) fn control_child(
        self: &Arc<Self>,
        child: &Arc<Self>,
        fd: RawFd,
        operation: Operation,
    ) -> Result<(), Errno> {
        // The kernel refuses loops, so the walks up and down the sets end.
        self.kernel.tell(fd, operation)?;
        let mut members = self.members.lock();
        members.children.retain(|child| child.fd != fd);
        if let Operation::Add(event) | Operation::Modify(event) = operation {
            members.children.push(Child { epoll: Arc::downgrade(child), fd, event, armed: true, fresh: true });
        }
        self.nests.store(true, SeqCst);
        self.summarise(&members);
        drop(members);
        let mut members = child.members.lock();
        members.parents.retain(|parent| parent.strong_count() > 0 && parent.as_ptr() != Arc::as_ptr(self));
        if !matches!(operation, Operation::Delete) {
            members.parents.push(Arc::downgrade(self));
        }
        child.nests.store(true, SeqCst);
        drop(members);
        self.announce();
        self.kernel.rouse();
        Ok(())
    }

    fn summarise(&self, members: &Members<S>) {
        let used = members.per_lane.iter().enumerate().filter(|(_, count)| **count > 0);
        self.lanes.store(used.fold(0, |bits, (index, _)| bits | 1 << index), SeqCst);
        self.mixed.store(!members.items.is_empty() || !members.children.is_empty(), SeqCst);
    }

    /// Takes on a socket that is not in the kernel's set.
    pub(crate) fn insert(&self, socket: Arc<S>, lanes: LaneSet, event: Event, armed: bool) -> ItemKey {
        self.admit(self.members.lock(), Item { socket, lanes, event, armed, queued: false })
    }

    /// Takes on one that is there as `fd`, in one step as a waiter sees it.
    pub(crate) fn take_over(&self, socket: Arc<S>, fd: RawFd, event: Event) -> Result<ItemKey, Errno> {
        // The lock also keeps the set's descriptor from being closed.
        let members = self.members.lock();
        if !self.kernel.is_closed() {
            self.kernel.tell(fd, Operation::Delete)?;
        }
        Ok(self.admit(members, Item { socket, lanes: LaneSet::EMPTY, event, armed: true, queued: false }))
    }

    fn admit(&self, mut members: Guard<'_, Members<S>>, item: Item<S>) -> ItemKey {
        self.admissions.fetch_add(1, SeqCst);
        let (is_ready, lanes) = (item.events() != 0, item.lanes);
        let key = members.items.insert(item);
        let mut grew = members.items.len() == 1;
        for lane in lanes.iter() {
            members.per_lane[lane] += 1;
            grew |= members.per_lane[lane] == 1;
        }
        if grew {
            self.summarise(&members);
        }
        if is_ready {
            members.enqueue(key);
        }
        drop(members);
        if grew || is_ready {
            self.announce();
            self.kernel.rouse();
        }
        key
    }

    /// Notes that an item's socket is now in `lanes`.
    pub(crate) fn rehome(&self, key: ItemKey, lanes: LaneSet) {
        let mut members = self.members.lock();
        let Some(item) = members.items.get_mut(key) else { return };
        let old = std::mem::replace(&mut item.lanes, lanes);
        old.iter().for_each(|lane| members.per_lane[lane] -= 1);
        lanes.iter().for_each(|lane| members.per_lane[lane] += 1);
        self.summarise(&members);
        drop(members);
        self.announce();
    }

    /// Lets a socket go. Returns whether it was still armed.
    pub(crate) fn remove(&self, key: ItemKey) -> bool {
        let mut members = self.members.lock();
        let Some(item) = members.items.remove(key) else { return false };
        let mut shrank = members.items.is_empty();
        for lane in item.lanes.iter() {
            members.per_lane[lane] -= 1;
            shrank |= members.per_lane[lane] == 0;
        }
        if members.ready.len() > 2 * members.items.len() + 64 {
            let Members { items, ready, .. } = &mut *members;
            ready.retain(|key| items.contains_key(*key));
        }
        if shrank {
            self.summarise(&members);
            drop(members);
            self.announce();
        }
        item.armed
    }

    /// Notes that `events` happened to an item, after giving it a new `event` if there is one.
    #[inline]
    pub(crate) fn notify(&self, key: ItemKey, events: u32, event: Option<Event>) {
        let mut members = self.members.lock();
        let Some(item) = members.items.get_mut(key) else { return };
        if let Some(event) = event {
            (item.event, item.armed) = (event, true);
        }
        if item.events() & events != 0 {
            members.enqueue(key);
            drop(members);
            self.announce();
        }
    }

    /// Wakes the waiters of this set and of those that hold it.
    #[inline]
    fn announce(&self) {
        self.signal.raise();
        if self.nests.load(SeqCst) {
            self.announce_to_parents();
        }
    }

    #[cold]
    fn announce_to_parents(&self) {
        let parents: Vec<_> = self.members.lock().parents.iter().filter_map(Weak::upgrade).collect();
        for parent in parents {
            let mut members = parent.members.lock();
            members
                .children
                .iter_mut()
                .filter(|child| std::ptr::eq(child.epoll.as_ptr(), self))
                .for_each(|child| child.fresh = true);
            drop(members);
            parent.announce();
        }
    }

    pub(crate) fn children(&self) -> Vec<(RawFd, Arc<Self>)> {
        if !self.nests.load(SeqCst) {
            return Vec::new();
        }
        self.members.lock().children.iter().filter_map(|child| Some((child.fd, child.epoll.upgrade()?))).collect()
    }

    /// The lanes that a waiter must drive.
    #[inline(always)]
    pub(crate) fn lanes(&self) -> LaneSet {
        let own = LaneSet(self.lanes.load(SeqCst));
        if self.nests.load(SeqCst) { own | self.lanes_of_children() } else { own }
    }

    #[cold]
    fn lanes_of_children(&self) -> LaneSet {
        self.children().iter().fold(LaneSet::EMPTY, |all, (_, child)| all | child.lanes())
    }

    /// Whether a socket outside the kernel's set is ready.
    pub(crate) fn has_events(&self) -> bool {
        let mut members = self.members.lock();
        while let Some(&key) = members.ready.front() {
            match members.items.get_mut(key) {
                Some(item) if item.events() != 0 => return true,
                Some(item) => item.queued = false,
                None => {}
            }
            members.ready.pop_front();
        }
        drop(members);
        self.children().iter().any(|(_, child)| child.has_events())
    }

    /// How many sockets outside the kernel's set may be ready.
    pub(crate) fn backlog(&self) -> usize {
        self.members.lock().ready.len()
    }

    /// Reports ready sockets. A level-triggered one goes to the back of the list, so all get their turn.
    #[inline]
    pub(crate) fn harvest(&self, events: &mut [MaybeUninit<Event>], admissions: Option<u32>) -> usize {
        let mut members = self.members.lock();
        // The kernel has reported events since that count, and a new item's socket must not be reported twice.
        if admissions.is_some_and(|seen| seen != self.admissions.load(SeqCst)) {
            return 0;
        }
        let mut count = 0;
        for _ in 0..members.ready.len() {
            let Some(place) = events.get_mut(count) else { break };
            let Some(key) = members.ready.pop_front() else { break };
            let Some(item) = members.items.get_mut(key) else { continue };
            let (happened, asked) = (item.events(), item.event);
            item.queued = happened != 0 && asked.events & (EDGE | ONE_SHOT) == 0;
            if happened != 0 {
                item.armed = asked.events & ONE_SHOT == 0;
                place.write(Event { events: happened, data: asked.data });
                count += 1;
            }
            if item.queued {
                members.ready.push_back(key);
            }
        }
        count
    }

    /// Reports the inner sets that have ready sockets, unless the kernel has just done so in `reported`.
    pub(crate) fn harvest_children(&self, reported: &[Event], events: &mut [MaybeUninit<Event>]) -> usize {
        let mut count = 0;
        for (fd, epoll) in self.children() {
            let has_events = epoll.has_events();
            let mut members = self.members.lock();
            let Some(child) = members.children.iter_mut().find(|child| child.fd == fd) else { continue };
            let Event { events: asked, data } = child.event;
            let by_kernel = reported.iter().any(|event| { event.data } == data);
            let due = has_events && child.armed && (child.fresh || asked & EDGE == 0) && asked & ready::IN != 0;
            match events.get_mut(count) {
                _ if by_kernel => {}
                Some(place) if due => {
                    place.write(Event { events: asked & ready::IN, data });
                    count += 1;
                }
                _ => continue,
            }
            (child.fresh, child.armed) = (false, asked & ONE_SHOT == 0);
            if !child.armed {
                let _ = self.kernel.tell(fd, Operation::Modify(Event { events: ONE_SHOT, data }));
            }
        }
        count
    }
}

impl<S> Members<S> {
    #[inline]
    fn enqueue(&mut self, key: ItemKey) {
        if !std::mem::replace(&mut self.items[key].queued, true) {
            self.ready.push_back(key);
        }
    }
}
