//! The interfaces that are attached or on their way. Attaching and detaching are slow, so each has a thread.

use std::collections::{HashMap, HashSet};
use std::panic;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sidelane_control::Attached;
use sidelane_flow::{Flow, Mode, Protocol, Reason};
use sidelane_linux::netdev::{Device, hides_vlans};
use sidelane_linux::routing::{Link, LinkKind};
use sidelane_xdp::{Health, Interface, Setup};

use crate::attachment::{Attachment, Attempt, Terms};
use crate::error::Refused;
use crate::modes::{Wish, choose};
use crate::news::{Mailbox, News};

/// The first and the longest pause after a failure. An attempt may interrupt the link, so they double.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(64));

/// How long clients get to leave an interface. A stopped one cannot, and a starved queue drops the host's packets.
const NOTICE: Duration = Duration::from_millis(500);

/// How long the first attempt waits for a dead agent's clients to close its sockets: about a second, on a few queues.
/// Later attempts do not: a stopped client never does, and the others wait for each outcome.
const GRACE: Duration = Duration::from_secs(4);

enum State {
    Attaching(JoinHandle<()>),
    Attached(Box<Attachment>),
    /// Its clients have been told to leave.
    Retiring(Box<Attachment>, Instant),
    Detaching(JoinHandle<()>),
    Failed(Refused, Instant),
}

struct Slot {
    state: State,
    /// As it was when the attempt began.
    link: Link,
    wish: Wish,
    pause: Duration,
}

pub(crate) struct Interfaces {
    slots: HashMap<u32, Slot>,
    /// Those that have lost frames under native XDP.
    lossy: HashSet<u32>,
    mailbox: Mailbox,
    terms: Terms,
}

impl Interfaces {
    pub fn new(mailbox: Mailbox, terms: Terms) -> Self {
        Self { slots: HashMap::new(), lossy: HashSet::new(), mailbox, terms }
    }

    /// Whether any interface needs [`Interfaces::tend`].
    pub fn any_attached(&self) -> bool {
        self.slots.values().any(|slot| matches!(slot.state, State::Attached(_) | State::Retiring(..)))
    }

    pub fn indices(&self) -> impl Iterator<Item = u32> {
        self.slots.keys().copied()
    }

    /// The interfaces that take new lanes.
    pub fn attached(&self) -> Vec<Attached> {
        let describe = |(&interface, slot): (&u32, &Slot)| {
            let State::Attached(attachment) = &slot.state else { return None };
            let Setup { mode, why, .. } = attachment.interface.setup();
            Some(Attached { interface, mode, why })
        };
        self.slots.iter().filter_map(describe).collect()
    }

    /// Whether an interface has native XDP, or may be getting it.
    pub fn may_be_resetting(&self, index: u32) -> bool {
        self.slots.get(&index).is_some_and(|slot| match &slot.state {
            State::Attaching(_) => slot.wish != Wish::default(),
            State::Attached(attachment) => attachment.interface.setup().mode != Mode::Tc,
            _ => false,
        })
    }

    /// An interface that has lanes, whether or not it takes new flows.
    pub fn get(&mut self, index: u32) -> Option<&mut Interface> {
        match &mut self.slots.get_mut(&index)?.state {
            State::Attached(attachment) | State::Retiring(attachment, _) => Some(&mut attachment.interface),
            _ => None,
        }
    }

    /// Tells every lane that the host's routes have changed.
    pub fn count_change(&mut self) {
        self.indices()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|index| _ = self.get(index).map(|it| it.count_change()));
    }

    /// See [`Interface::use_wakeups`].
    pub fn use_wakeups(&mut self, is_allowed: bool) {
        for slot in self.slots.values_mut() {
            if let State::Attached(attachment) = &mut slot.state {
                attachment.interface.use_wakeups(is_allowed);
            }
        }
    }

    /// Says whether an interface's NIC should have a rule for a connection, if it keeps any for us.
    pub fn wish_rule(&self, index: u32, flow: &Flow, is_wanted: bool) {
        if let Some(Slot { state: State::Attached(attachment) | State::Retiring(attachment, _), .. }) =
            self.slots.get(&index)
            && let Some(rules) = &attachment.rules
            && flow.protocol() == Protocol::Tcp
        {
            rules.wish(flow, is_wanted);
        }
    }

    /// An interface that takes new lanes and flows.
    pub fn ready(&mut self, index: u32) -> Result<&mut Interface, Refused> {
        let Slot { state, link, .. } = self.slots.get_mut(&index).ok_or(Reason::NoInterface)?;
        match state {
            State::Attached(attachment) => Ok(&mut attachment.interface),
            State::Failed(refused, _) => Err(refused.clone()),
            _ => Err(Refused::new(Reason::Attaching, &link.name)),
        }
    }

    /// Like [`Interfaces::ready`], and begins to attach if that is due.
    pub fn demand(&mut self, link: &Link, wish: Wish) -> Result<&mut Interface, Refused> {
        if link.kind == LinkKind::Other {
            return Err(Refused::new(Reason::NotEthernet, &link.name));
        }
        let is_due = self.slots.get(&link.index).is_none_or(|slot| match slot.state {
            State::Failed(_, retry) => retry <= Instant::now(),
            State::Detaching(_) => true,
            _ => false,
        });
        if is_due {
            self.attach(link, wish)?;
        }
        self.ready(link.index)
    }

    /// Attaches an interface without lanes anew, if `wish` would give it another mode.
    pub fn reconsider(&mut self, link: &Link, wish: Wish) {
        if let Some(Slot { state: State::Attached(attachment), wish: before, .. }) = self.slots.get(&link.index)
            && *before != wish
            && !self.lossy.contains(&link.index)
            && let (mode, device) = (attachment.interface.setup().mode, Device::read(link))
            // Only `CAP_SYS_ADMIN` could read that the program is our own.
            && let device = (Device { program: device.program.filter(|_| mode == Mode::Tc), ..device })
            && choose(wish, link, &device).0 != mode
        {
            // If no thread can be had, the next demand tries again.
            let _ = self.attach(link, wish);
        }
    }

    fn attach(&mut self, link: &Link, wish: Wish) -> Result<(), Refused> {
        let (index, subject, mailbox, terms) = (link.index, link.clone(), self.mailbox.clone(), self.terms);
        let before = self.slots.remove(&index);
        let (pause, grace) = match before {
            Some(Slot { state: State::Failed(..), pause, .. }) => ((2 * pause).min(RETRY.1), Duration::ZERO),
            Some(_) => (RETRY.0, Duration::ZERO),
            None => (RETRY.0, GRACE),
        };
        let attempt = Attempt { wish, is_lossy: self.lossy.contains(&index), grace };
        let work = move || {
            if let Some(State::Detaching(thread)) = before.map(|slot| slot.state) {
                let _ = thread.join();
            }
            let name = &subject.name;
            let outcome = match panic::catch_unwind(|| Attachment::new(&subject, attempt, terms)) {
                Ok(Ok(attachment)) => Ok(Box::new(attachment)),
                Ok(Err(error)) => Err(Refused::new(error.reason(), format_args!("{name}: {error}"))),
                Err(_) => Err(Refused::new(Reason::DriverRefused, format_args!("{name}: the loader panicked"))),
            };
            mailbox.post(News::Attached(index, outcome));
        };
        let thread = thread::Builder::new().name("sidelane-attach".into()).spawn(work);
        let thread = thread.map_err(|error| Refused::new(Reason::NoMemory, error))?;
        self.slots.insert(index, Slot { state: State::Attaching(thread), link: link.clone(), wish, pause });
        Ok(())
    }

    /// Takes the outcome of an attempt.
    pub fn settle(&mut self, index: u32, outcome: Result<Box<Attachment>, Refused>) {
        let Some(slot) = self.slots.get_mut(&index) else { return };
        slot.state = match outcome {
            Ok(attachment) => {
                let Attachment { interface, notes, .. } = &*attachment;
                let (name, Setup { mode, why, .. }, queues) = (&slot.link.name, interface.setup(), interface.queues());
                let plural = if queues == 1 { "" } else { "s" };
                self.terms.log.say(format_args!("attached {name} in {mode} mode, with {queues} queue{plural}"));
                why.inspect(|why| self.terms.log.say(format_args!("{name}: no faster mode: {why}")));
                notes.iter().for_each(|note| self.terms.log.say(format_args!("{name}: {note}")));
                State::Attached(attachment)
            }
            Err(refused) => {
                self.terms.log.say(format_args!("cannot attach: {}", refused.0));
                State::Failed(refused, Instant::now() + slot.pause)
            }
        };
    }

    /// Retires the interfaces whose link has gone or no longer suits them, and returns their indices.
    pub fn review(&mut self, mut link: impl FnMut(u32) -> Option<Link>) -> Vec<u32> {
        self.slots.retain(|&index, slot| match &slot.state {
            State::Failed(..) => link(index).is_some(),
            State::Detaching(thread) => !thread.is_finished(),
            _ => true,
        });
        self.retire(|interface, before| match link(before.index) {
            None => Some("it has gone"),
            Some(now) if now.kind != before.kind => Some("it has become a port of another device"),
            Some(now) if !interface.suits_mtu(now.mtu) => Some("its MTU has grown"),
            Some(now) if interface.setup().mode != Mode::Tc && hides_vlans(now.index) => Some("it has got a VLAN"),
            Some(_) => None,
        })
    }

    /// Keeps the fill rings stocked. Retires the interfaces whose frames fail to arrive, and returns their indices.
    pub fn tend(&mut self) -> Vec<u32> {
        let mut lossy = Vec::new();
        let retired = self.retire(|interface, link| match interface.tend() {
            Health::Sound => None,
            Health::Starved => Some("a queue has lost its frames"),
            Health::Lossy => {
                lossy.push(link.index);
                Some("frames that XDP redirects never arrive")
            }
        });
        self.lossy.extend(lossy);
        retired
    }

    fn retire(&mut self, mut cause: impl FnMut(&mut Interface, &Link) -> Option<&'static str>) -> Vec<u32> {
        let mut retired = Vec::new();
        for (&index, slot) in &mut self.slots {
            if let State::Attached(attachment) = &mut slot.state
                && let Some(cause) = cause(&mut attachment.interface, &slot.link)
            {
                self.terms.log.say(format_args!("detaching {}: {cause}", slot.link.name));
                attachment.interface.use_wakeups(false);
                retired.push(index);
            }
        }
        for index in &retired {
            if let Some(Slot { state: State::Attached(attachment), link, wish, pause }) = self.slots.remove(index) {
                let state = State::Retiring(attachment, Instant::now() + NOTICE);
                self.slots.insert(*index, Slot { state, link, wish, pause });
            }
        }
        retired
    }

    /// Detaches the retiring interfaces that are out of use or out of time, and returns their indices.
    pub fn detach_retired(&mut self, now: Instant, in_use: impl Fn(u32) -> bool) -> Vec<u32> {
        let is_over = |&index: &u32, slot: &mut Slot| match slot.state {
            State::Retiring(_, deadline) => deadline <= now || !in_use(index),
            _ => false,
        };
        let over: Vec<_> = self.slots.extract_if(is_over).collect();
        let detach = |(index, Slot { state, link, wish, pause })| {
            // If no thread can be had, it is dropped here.
            if let Ok(thread) = thread::Builder::new().name("sidelane-detach".into()).spawn(move || drop(state)) {
                self.slots.insert(index, Slot { state: State::Detaching(thread), link, wish, pause });
            }
            index
        };
        over.into_iter().map(detach).collect()
    }

    /// Detaches everything, and waits for that. No client may be left.
    pub fn clear(&mut self) {
        for (_, slot) in self.slots.drain() {
            if let State::Attaching(thread) | State::Detaching(thread) = slot.state {
                let _ = thread.join();
            }
        }
        drop(self.mailbox.collect());
    }
}
