//! An attached interface: its queues, and the lanes that come and go on them.

mod flows;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::AcqRel;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use rustix::fs::MemfdFlags;
use sidelane_flow::{Mode, ModeReason};
use sidelane_ring::Grant;
use sidelane_ring::shared::{Ledger, QUEUES, Shared, XDP_LANES};

use crate::busy;
use crate::device::Device;
use crate::error::{Doing, Error};
use crate::lane::Lane;
use crate::latches::Latches;
use crate::memory::{Placement, Policy, sealed_file};
use crate::plan::{LARGEST_XDP_MTU, Plan, SLACK};
use crate::programs::{Native, Programs};
use crate::queue::{Binding, Queue};
use crate::wakeup::Wakeup;

/// What a NIC's ring is taken to hold if its driver does not say.
const USUAL_NIC_RING: u32 = 4096;

/// How many calls of [`Interface::tend`] a queue stays in its lanes' spins after its last frame, at the least.
const IDLE_AFTER: u32 = 20;

const COPYING: &str = "copy a lane's descriptors";

/// How to attach an interface.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The mode. If the driver refuses it, so does the attachment.
    pub mode: Mode,
    /// Why that is not a faster one, for the clients to show.
    pub why: Option<ModeReason>,
    /// Whether the driver may round a zero-copy frame's room down to whole KiB, so that 2,048 bytes hold only 1,024.
    pub rounds_frames: bool,
    /// Whether XDP gets packets with unfinished checksums, as it does on a veth.
    pub unfinished_checksums: bool,
    /// Whether the driver tells XDP when the NIC got a frame.
    pub tells_times: bool,
    /// Where its memory should be.
    pub placement: Placement,
    /// How long others may take to close their sockets on a queue.
    pub grace: Duration,
}

impl From<Mode> for Setup {
    fn from(mode: Mode) -> Self {
        let (placement, grace) = Default::default();
        Self { mode, why: None, rounds_frames: true, unfinished_checksums: false, tells_times: false, placement, grace }
    }
}

/// What [`Interface::tend`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Frames arrive.
    Sound,
    /// A queue has lost its frames for good: the interface must be attached anew.
    Starved,
    /// Frames that were redirected never arrive: it must be attached in `tc` mode.
    Lossy,
}

/// Where the RX frames of one queue are. The rest are in RX rings or with the NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frames {
    /// All of them.
    pub total: u32,
    /// Those in the fill ring.
    pub ready: u32,
    /// Those out of circulation.
    pub parked: u32,
}

/// A lane's number, and the size of the RX rings that it holds.
enum Slot {
    Free,
    Open(Box<Lane>, u32),
    Closing(JoinHandle<()>, u32),
}

/// An interface with our programs attached and its queues bound. Dropping it detaches them, which blocks for some
/// milliseconds for each queue.
pub struct Interface {
    programs: Programs,
    slots: Vec<Slot>,
    /// Where the search for a free number starts: a number rests as long as it can before it is used again.
    next_lane: u32,
    latches: Latches,
    queues: Arc<[Queue]>,
    ledgers: OwnedFd,
    plan: Plan,
    device: Device,
    setup: Setup,
    /// Present if lanes are to busy-poll.
    budget: Option<u16>,
    tendings: u32,
    uses_wakeups: bool,
}

impl Interface {
    /// Attaches to an interface of the calling thread's network namespace. It takes some tens of milliseconds, and
    /// under native XDP as long as the driver needs to restart.
    pub fn attach(index: u32, mut setup: Setup) -> Result<Self, Error> {
        // The kernel's rings and the board follow this too.
        let near = setup.placement.node.and_then(Policy::prefer);
        let Setup { mode, grace, .. } = setup;
        // A few frames that are only sent from are not worth the host's huge pages.
        let huge_pages = setup.placement.huge_pages && mode != Mode::Tc;
        let placement = Placement { node: setup.placement.node.filter(|_| near.is_some()), huge_pages };
        setup.placement = placement;
        let device = Device::open(index)?;
        let (mtu, nic_ring) = (device.mtu()?, device.ring().unwrap_or(USUAL_NIC_RING));
        if mode != Mode::Tc && mtu > LARGEST_XDP_MTU {
            return Err(Error::Mtu(mtu));
        }
        let plan = Plan::new(mode, device.queues(), mtu, setup.rounds_frames, nic_ring);
        let ledgers = sealed_file("sidelane-ledgers", QUEUES as usize * Shared::<Ledger>::STRIDE, MemfdFlags::empty());
        let ledgers = ledgers.doing("make the ledgers")?;
        let mut queues = Vec::new();
        let mut bind_up_to = |count, mode| {
            let binding = Binding { index, mode, plan, placement, grace, ledgers: ledgers.as_fd() };
            if count > QUEUES {
                return Err(Error::Queues(count));
            }
            (queues.len() as u32..count).try_for_each(|number| Queue::bind(number, binding).map(|it| queues.push(it)))
        };
        // Binding comes first. It finds another agent or an unwilling driver before the link is touched, and a driver
        // such as ice, which would restart for each queue under a program, restarts only once.
        let mut programs = Programs::load(mode, plan.layout, setup.tells_times.then_some(index))?;
        bind_up_to(plan.queues, mode)?;
        programs.attach(index)?;
        if mode != Mode::Tc {
            // virtio-net adds queues for a program, and takes them away with it. It then refuses to unbind them, and
            // would keep a pointer to a zero-copy socket's freed pool.
            bind_up_to(device.queues().0, Mode::Copy)?;
            queues.iter().for_each(Queue::wake);
        }
        Ok(Self {
            programs,
            slots: (0..plan.layout.lanes).map(|_| Slot::Free).collect(),
            next_lane: 0,
            latches: Latches::new(),
            queues: queues.into(),
            ledgers,
            plan,
            device,
            setup,
            budget: None,
            tendings: 0,
            uses_wakeups: false,
        })
    }

    /// How it is attached. The placement has a node only if that could be chosen.
    pub fn setup(&self) -> Setup {
        self.setup
    }

    /// Why the XDP program cannot read the NIC's times although the driver tells them, if so. They then come by an skb.
    pub fn why_untimed(&self) -> Option<&str> {
        self.programs.bound.as_ref()?.as_ref().err().map(String::as_str)
    }

    /// The ids of its BPF programs.
    pub fn program_ids(&self) -> Vec<u32> {
        self.programs.ids()
    }

    /// What a [`Muter`](crate::Muter) needs to outlive this process. Dropping the interface still detaches it.
    pub fn muter_fds(&self) -> io::Result<Vec<OwnedFd>> {
        let egress = self.programs.links.iter().take(1).map(|link| link.0.try_clone());
        egress.chain(self.programs.steering.fds()?.into_iter().map(Ok)).collect()
    }

    /// How many queues are bound.
    pub fn queues(&self) -> u32 {
        self.queues.len() as u32
    }

    /// How many of them have their frames in huge pages.
    pub fn huge_queues(&self) -> u32 {
        self.queues.iter().filter(|queue| queue.memory.is_huge).count() as u32
    }

    /// Whether its frames would hold the packets of another MTU.
    pub fn suits_mtu(&self, mtu: u32) -> bool {
        let Setup { mode, rounds_frames, .. } = self.setup;
        let frame = Plan::new(mode, (1, 1), mtu, rounds_frames, 0).layout.frame;
        mode == Mode::Tc || (mtu <= LARGEST_XDP_MTU && frame <= self.plan.layout.frame)
    }

    /// Has the lanes that open from now on run the driver themselves, for up to `budget` frames at a time. Returns
    /// whether the driver has named a NAPI to run so far.
    pub fn prefer_busy_polling(&mut self, budget: u16) -> Result<bool, Error> {
        if self.setup.mode == Mode::Tc {
            return Err(Error::NotNative);
        }
        // The anchor was bound before the program, which may have made the driver replace its NAPIs.
        let has_napi = busy::has_napi(self.queues[0].share(Some(2), false)?.as_fd())?;
        self.budget = Some(budget);
        Ok(has_napi)
    }

    /// Whether half of its lanes are taken, so that the rest should be kept for processes that have none.
    pub fn is_short_of_lanes(&self) -> bool {
        self.slots.iter().filter(|slot| matches!(slot, Slot::Open(..))).count() >= self.slots.len() / 2
    }

    /// Opens a lane. The descriptors are for [`sidelane_ring::open`].
    pub fn open_lane(&mut self) -> Result<(Grant, Vec<OwnedFd>), Error> {
        self.collect_closed();
        let Setup { mode, why, unfinished_checksums, placement, .. } = self.setup;
        let layout = self.plan.layout;
        // The first numbers have the most TX frames.
        let mut numbers = (0..XDP_LANES).map(|step| (self.next_lane + step) % XDP_LANES).chain(XDP_LANES..layout.lanes);
        let number = numbers.find(|&number| matches!(self.slots[number as usize], Slot::Free)).ok_or(Error::NoLane)?;
        self.next_lane = number + 1;
        let _near = placement.node.and_then(Policy::prefer);
        let tenancy = self.programs.board.lanes[number as usize].reset();
        let (mut lane, ring) = match &self.programs.native {
            None => (Lane::with_ring(&self.queues, layout, number, &self.programs.rings)?, 0),
            Some(Native { gauges, .. }) => {
                let ring = self.plan.next_ring(self.slots.iter().filter_map(|slot| match slot {
                    Slot::Open(_, ring) | Slot::Closing(_, ring) => Some(*ring),
                    Slot::Free => None,
                }));
                (Lane::with_sockets(&self.queues, layout, number, ring, (gauges.as_fd(), &self.programs.rings))?, ring)
            }
        };
        let busy_polls = self.budget.is_some_and(|budget| lane.prefer_busy_polling(budget));
        let queues = if mode == Mode::Tc { 0 } else { self.queues() };
        let unfinished_checksums = unfinished_checksums && mode != Mode::Tc;
        let grant = Grant {
            lane: number,
            queues,
            mode,
            why,
            unfinished_checksums,
            busy_polls,
            ring,
            layout,
            tenancy,
            is_unguarded: false,
        };

        let fds = self.publish(number, &mut lane);
        self.slots[number as usize] = Slot::Open(Box::new(lane), ring);
        fds.map(|fds| (grant, fds)).inspect_err(|_| self.close_lane(number))
    }

    /// Shows a lane's sockets to the programs, and copies the descriptors that its client needs.
    fn publish(&mut self, number: u32, lane: &mut Lane) -> Result<Vec<OwnedFd>, Error> {
        if let Some(Native { sockets, .. }) = &mut self.programs.native {
            for (socket, key) in lane.sockets.iter().zip(number * QUEUES..) {
                sockets.set(key, socket.as_fd(), 0).doing("enter a socket in the XDP program's map")?;
            }
        } else {
            lane.wakeup = Some(Wakeup::new(lane.ring.maps[0].as_fd(), self.device.index, number)?);
        }
        let fds = [&self.programs.board_fd, &self.ledgers].into_iter().chain(&lane.ring.maps);
        let fds = fds.chain(self.programs.native.iter().map(|native| &native.gauges)).chain(lane.ports());
        let fds = fds.chain(lane.wakeup.iter().map(|wakeup| &wakeup.set));
        fds.map(OwnedFd::try_clone).collect::<Result<_, _>>().doing(COPYING)
    }

    /// Takes a lane back without waiting: a thread reclaims its frames, and its number is free some milliseconds
    /// later. Unsteer its flows first, or they will go to the number's next holder.
    pub fn close_lane(&mut self, number: u32) {
        let Some(slot @ Slot::Open(..)) = self.slots.get_mut(number as usize) else { return };
        let Slot::Open(lane, ring) = mem::replace(slot, Slot::Free) else { return };
        self.programs.filters.release(number);
        self.programs.board.lanes[number as usize].tenancy.fetch_add(1, AcqRel);
        if let Some(Native { sockets, .. }) = &mut self.programs.native {
            // The kernel has removed them already if the interface has gone.
            (number * QUEUES..).take(self.queues.len()).for_each(|key| _ = sockets.unset(key));
        }
        // Each step waits for an RCU grace period, which threads share. If none can be had, the lane is dropped here.
        if let Ok(thread) = thread::Builder::new().name("sidelane-close".into()).spawn(move || drop(lane)) {
            *slot = Slot::Closing(thread, ring);
        }
    }

    fn collect_closed(&mut self) {
        for slot in &mut self.slots {
            if matches!(slot, Slot::Closing(thread, _) if thread.is_finished()) {
                *slot = Slot::Free;
            }
        }
    }

    /// Says whether sleepers may be woken by their wake-up sockets. Those get their packets after netfilter's ingress
    /// hook and any device that this one is a port of, and neither must see them.
    pub fn use_wakeups(&mut self, is_allowed: bool) {
        self.uses_wakeups = is_allowed;
        self.wakeups().filter(|_| !is_allowed).for_each(Wakeup::suspend);
    }

    fn wakeups(&mut self) -> impl Iterator<Item = &mut Wakeup> {
        self.slots
            .iter_mut()
            .filter_map(|slot| if let Slot::Open(lane, _) = slot { lane.wakeup.as_mut() } else { None })
    }

    /// Empties the wake-up sockets. Under native XDP, tops up starving fill rings and follows the queues' traffic. Call it
    /// about every 100 ms; it seldom makes a system call.
    pub fn tend(&mut self) -> Health {
        self.collect_closed();
        if !(self.uses_wakeups && self.wakeups().all(Wakeup::tend)) {
            self.use_wakeups(false);
        }
        if self.setup.mode == Mode::Tc {
            return Health::Sound;
        }
        if self.budget.is_some() {
            // A lane that polls a NAPI which the driver has replaced cannot tell it of new frames.
            self.queues.iter().for_each(Queue::wake);
        }
        let mut health = Health::Sound;
        self.tendings = (self.tendings + 1) % IDLE_AFTER;
        for (slot, words) in self.slots.iter_mut().zip(&self.programs.board.lanes) {
            let Slot::Open(lane, _) = slot else { continue };
            if self.tendings == 0 {
                lane.forget_idle_queues(words);
            }
            if lane.is_losing_frames() {
                health = Health::Lossy;
            }
        }
        let is_low = |queue: &&Queue| queue.pool.level() < SLACK / 4;
        for queue in self.queues.iter().filter(is_low) {
            queue.pool.unpark(SLACK);
            queue.wake();
            if is_low(&queue) && queue.pool.parked() == 0 {
                health = Health::Starved;
            }
        }
        health
    }

    /// Where each queue's RX frames are.
    pub fn frames(&self) -> impl Iterator<Item = Frames> {
        let total = self.plan.layout.rx_frames;
        self.queues.iter().map(move |queue| Frames { total, ready: queue.pool.level(), parked: queue.pool.parked() })
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        self.programs.links.clear();
        (0..self.plan.layout.lanes).for_each(|number| self.close_lane(number));
        for slot in self.slots.drain(..) {
            if let Slot::Closing(thread, _) = slot {
                let _ = thread.join();
            }
        }
    }
}
