//! An attached interface: its queues, and the lanes that come and go on them.

mod flows;

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{iter, mem};

use sidelane_flow::Reason;
use sidelane_ring::shared::{Gauge, LANES, QUEUES};
use sidelane_ring::{Grant, Mode};
use xsk_rs::config::BindFlags;

use crate::busy;
use crate::device::Device;
use crate::error::{Doing, Error};
use crate::lane::Lane;
use crate::latches::Latches;
use crate::memory::{Placement, Policy};
use crate::plan::{Plan, SLACK};
use crate::programs::Programs;
use crate::queue::{Binding, Queue};

/// The largest MTU whose packets every zero-copy driver fits in one frame.
const SINGLE_FRAME_MTU: u32 = 1500;

/// What a NIC's ring is taken to hold if its driver does not say.
const USUAL_NIC_RING: u32 = 4096;

/// What sort of link an interface is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// One end of a veth pair. Native XDP would turn off its peer's offloads, so it gets generic XDP.
    Veth,
    /// Any other Ethernet device.
    Nic,
}

/// What [`Interface::tend`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Every queue has frames to receive into.
    Sound,
    /// A queue has lost its frames for good: the interface must be attached anew.
    Starved,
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
    Open(Lane, u32),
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
    plan: Plan,
    device: Device,
    kind: Kind,
    mode: Mode,
    node: Option<usize>,
    /// Present if lanes are to busy-poll.
    budget: Option<u16>,
}

impl Interface {
    /// Attaches to an interface of the calling thread's network namespace. It takes over a tenth of a second.
    pub fn attach(index: u32, name: &str, kind: Kind) -> Result<Self, Error> {
        Self::attach_placed(index, name, kind, Placement::default(), Duration::ZERO)
    }

    /// As [`Interface::attach`], with a choice of memory, and with `grace` for others to close their sockets on a queue.
    pub fn attach_placed(
        index: u32,
        name: &str,
        kind: Kind,
        placement: Placement,
        grace: Duration,
    ) -> Result<Self, Error> {
        // The kernel's rings and the board follow this too.
        let near = placement.node.and_then(Policy::prefer);
        let node = placement.node.filter(|_| near.is_some());
        let device = Device::open(index)?;
        let (mtu, (count, tx_count)) = (device.mtu()?, device.queues());
        if count > QUEUES {
            return Err(Error::Queues(count));
        }
        let programs = Programs::attach(index, kind == Kind::Nic)?;
        let gave_up_huge = &Cell::new(false);
        let bind = |mode, flags, nic_ring| {
            let plan = Plan::new(count, tx_count, nic_ring);
            let binding = Binding { index, name, flags, plan, placement, grace, gave_up_huge, board: &programs.board };
            let queues = (0..count).map(|number| Queue::bind(number, binding)).collect::<Result<Arc<[_]>, _>>();
            queues.map(|queues| (mode, plan, queues))
        };
        // Many drivers take zero-copy only without descriptor chains, and would then drop the host's jumbo frames.
        let (zero_copy, chains) = (BindFlags::XDP_ZEROCOPY, BindFlags::XDP_USE_SG);
        let offers = iter::once(zero_copy | chains).chain((mtu <= SINGLE_FRAME_MTU).then_some(zero_copy));
        let copy = if programs.native { Mode::Copy } else { Mode::Generic };
        let (mode, plan, queues) = offers
            .filter(|_| programs.native)
            .map(|flags| bind(Mode::ZeroCopy, flags, device.ring().unwrap_or(USUAL_NIC_RING)))
            .find(|outcome| !matches!(outcome, Err(error) if error.reason() != Reason::OtherXdpProgram))
            .unwrap_or_else(|| bind(copy, BindFlags::XDP_COPY | chains, 0))?;
        let slots = (0..LANES).map(|_| Slot::Free).collect();
        Ok(Self {
            programs,
            slots,
            next_lane: 0,
            latches: Latches::new(),
            queues,
            plan,
            device,
            kind,
            mode,
            node,
            budget: None,
        })
    }

    /// How frames get between the interface and the rings.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// How many queues are bound.
    pub fn queues(&self) -> u32 {
        self.queues.len() as u32
    }

    /// How many of them have their frames in huge pages.
    pub fn huge_queues(&self) -> u32 {
        self.queues.iter().filter(|queue| queue.is_huge).count() as u32
    }

    /// The NUMA node that its memory is taken from, if that could be chosen.
    pub fn node(&self) -> Option<usize> {
        self.node
    }

    /// Has the lanes that open from now on run the driver themselves, for up to `budget` frames at a time.
    ///
    /// The error is why a lane that opened now could not. Each lane is tried all the same: the link may yet come up.
    pub fn prefer_busy_polling(&mut self, budget: u16) -> Result<(), Error> {
        self.budget = Some(budget);
        busy::check(self.queues[0].anchor.as_fd(), self.mode)
    }

    /// Whether arriving datagrams can be steered. In generic mode that takes the kernel's BTF.
    pub fn steers_udp(&self) -> bool {
        self.programs.steers_udp
    }

    /// Opens a lane. The descriptors are for [`sidelane_ring::open`].
    pub fn open_lane(&mut self) -> Result<(Grant, Vec<OwnedFd>), Error> {
        self.collect_closed();
        let mut numbers = (0..LANES).map(|step| (self.next_lane + step) % LANES);
        let number = numbers.find(|&number| matches!(self.slots[number as usize], Slot::Free)).ok_or(Error::NoLane)?;
        self.next_lane = number + 1;
        let ring = self.plan.next_ring(self.slots.iter().filter_map(|slot| match slot {
            Slot::Open(_, ring) | Slot::Closing(_, ring) => Some(*ring),
            Slot::Free => None,
        }));
        let layout = self.plan.layout;
        let _near = self.node.and_then(Policy::prefer);
        let lane = Lane::open(&self.queues, layout, number, ring)?;
        let busy_polls = self.budget.is_some_and(|budget| lane.prefer_busy_polling(self.mode, budget));

        let words = &self.programs.board.lanes[number as usize];
        words.missed.store(0, Release);
        words.refused.store(0, Release);
        for gauge in &self.programs.board.gauges[number as usize][..self.queues.len()] {
            gauge.redirected.store(0, Release);
            gauge.limit.store(Gauge::room(ring), Release);
        }
        let tenancy = words.tenancy.fetch_add(1, AcqRel).wrapping_add(1);
        let unfinished_checksums = self.kind == Kind::Veth;
        let grant = Grant {
            lane: number,
            queues: self.queues(),
            mode: self.mode,
            unfinished_checksums,
            busy_polls,
            ring,
            layout,
            tenancy,
        };

        let fds = self.publish(number, &lane);
        self.slots[number as usize] = Slot::Open(lane, ring);
        fds.map(|fds| (grant, fds)).inspect_err(|_| self.close_lane(number))
    }

    /// Shows a lane's sockets to the XDP program, and copies the descriptors that its client needs.
    fn publish(&mut self, number: u32, lane: &Lane) -> Result<Vec<OwnedFd>, Error> {
        for (socket, key) in lane.sockets.iter().zip(number * QUEUES..) {
            self.programs.sockets.set(key, socket.as_fd(), 0).doing("enter a socket in the XDP program's map")?;
        }
        let by_queue = self.queues.iter().zip(&lane.sockets).flat_map(|(queue, socket)| [&queue.memory, socket]);
        let fds = iter::once(&self.programs.board_fd).chain(by_queue).map(OwnedFd::try_clone);
        fds.collect::<Result<_, _>>().doing("copy a lane's descriptors")
    }

    /// Takes a lane back without waiting: a thread reclaims its frames, and its number is free some milliseconds
    /// later. Unsteer its flows first, or they will go to the number's next holder.
    pub fn close_lane(&mut self, number: u32) {
        let Some(slot @ Slot::Open(..)) = self.slots.get_mut(number as usize) else { return };
        let Slot::Open(lane, ring) = mem::replace(slot, Slot::Free) else { return };
        self.programs.filters.release(number);
        self.programs.board.lanes[number as usize].tenancy.fetch_add(1, AcqRel);
        for key in (number * QUEUES..).take(self.queues.len()) {
            // The kernel has removed it already if the interface has gone.
            let _ = self.programs.sockets.unset(key);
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

    /// Tops up starving fill rings, and chooses the XDP program. Call it about every 100 ms; it seldom makes a system call.
    pub fn tend(&mut self) -> Health {
        self.collect_closed();
        self.programs.follow_traffic();
        if self.budget.is_some() {
            // A lane that polls a NAPI which the driver has replaced cannot tell it of new frames.
            self.queues.iter().for_each(|queue| queue.pool.wake(queue.anchor.as_fd()));
        }
        let is_low = |queue: &&Queue| queue.pool.level() < SLACK / 4;
        let mut health = Health::Sound;
        for queue in self.queues.iter().filter(is_low) {
            queue.pool.unpark(SLACK);
            queue.pool.wake(queue.anchor.as_fd());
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
        (0..LANES).for_each(|number| self.close_lane(number));
        for slot in self.slots.drain(..) {
            if let Slot::Closing(thread, _) = slot {
                let _ = thread.join();
            }
        }
    }
}
