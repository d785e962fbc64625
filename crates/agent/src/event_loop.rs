//! The agent's thread: waits for events, gives them to the service, and decides when to exit.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use sidelane_control::Channel;
use slotmap::KeyData;

use crate::config::Config;
use crate::error::{Doing, Error};
use crate::holders::Family;
use crate::host::Host;
use crate::listener::Listener;
use crate::news::Mailbox;
use crate::process::{Log, StopSignals};
use crate::service::{QUESTIONS, Service};
use crate::standby::Standby;

/// How long an on-demand agent waits for another client, which then need not wait for an attachment.
const IDLE_LIFE: Duration = Duration::from_millis(1500);

/// How long clients get to hand their flows back before the agent stops, and leaves the rest to its standby.
const STOP_PATIENCE: Duration = Duration::from_secs(5);

/// How long they get after the last flow, to re-inject what their rings caught and hang up.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// The pause before connections that had to wait are accepted.
const ACCEPT_PAUSE: Duration = Duration::from_millis(2);

// Tokens in the epoll set, beside `QUESTIONS`. Those of clients are above 2³².
const LISTENER: u64 = 0;
const SIGNALS: u64 = 1;
const NEWS: u64 = 2;
const ROUTING: u64 = 3;
const FIREWALL: u64 = 4;
const IPSEC: u64 = 5;

/// What ends an agent, beside a signal.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Life {
    /// Nothing.
    Service,
    /// A while without clients.
    OnDemand,
    /// The last client's hang-up.
    Private,
}

/// How clients come.
pub(crate) enum Entrance {
    /// By the namespace's address. Such an agent also heeds the signals to stop.
    Public(Listener, StopSignals),
    /// As sockets that this process passes. Each is told by one byte that it has been admitted.
    Private(Channel, u32),
}

pub(crate) struct EventLoop {
    service: Service,
    poller: Arc<OwnedFd>,
    mailbox: Mailbox,
    entrance: Entrance,
    life: Life,
    accept_at: Option<Instant>,
    idle_since: Option<Instant>,
    stop_at: Option<Instant>,
}

impl EventLoop {
    pub fn new(host: Host, config: Config, life: Life, entrance: Entrance, log: Log) -> Result<Self, Error> {
        const ACTION: &str = "set up the event loop";
        let poller = Arc::new(epoll::create(CreateFlags::CLOEXEC).doing(ACTION)?);
        let mailbox = Mailbox::new().doing(ACTION)?;
        let (clients, signals) = match &entrance {
            Entrance::Public(listener, signals) => (listener.as_fd(), Some(signals.as_fd())),
            Entrance::Private(channel, _) => (channel.as_fd(), None),
        };
        let sources: [(Option<BorrowedFd<'_>>, _); _] = [
            (Some(clients), LISTENER),
            (signals, SIGNALS),
            (Some(mailbox.as_fd()), NEWS),
            (Some(host.routing.as_fd()), ROUTING),
            (host.policy.events(), FIREWALL),
            (host.ipsec.events(), IPSEC),
        ];
        for (fd, token) in sources {
            // The listener stays readable while there is no descriptor to accept with.
            let events = if token == LISTENER { EventFlags::IN | EventFlags::ET } else { EventFlags::IN };
            fd.map_or(Ok(()), |fd| epoll::add(&poller, fd, EventData::new_u64(token), events)).doing(ACTION)?;
        }
        let standby = Standby::start(!matches!(life, Life::Service)).doing("start the standby")?;
        let service = Service::new(host, config, standby, poller.clone(), mailbox.clone(), log);
        Ok(Self { service, poller, mailbox, entrance, life, accept_at: None, idle_since: None, stop_at: None })
    }

    fn admit(&mut self, socket: OwnedFd, process: Option<u32>) {
        self.idle_since = None;
        self.service.admit(socket, process.and_then(Family::founded_by));
    }

    pub fn run(mut self) -> Result<(), Error> {
        // A program may be waiting for an answer while other threads here load programs for half a second.
        sidelane_linux::scheduler::take_short_turns();
        self.service.attach_named();
        let outcome = self.serve();
        self.service.close();
        outcome
    }

    fn serve(&mut self) -> Result<(), Error> {
        let mut events = Vec::with_capacity(256);
        loop {
            let now = Instant::now();
            if self.accept_at.is_some_and(|due| due <= now) {
                self.accept(now);
            }
            let chores = self.service.tend(now);
            if self.exit_time(now).is_some_and(|due| due <= now) && !self.has_latecomer(now) {
                return Ok(());
            }
            let refused =
                if let Entrance::Public(listener, _) = &mut self.entrance { listener.tend(now) } else { None };
            let next = [chores, refused, self.accept_at, self.exit_time(now)].into_iter().flatten().min();
            let timeout = next.and_then(|next| Timespec::try_from(next.saturating_duration_since(Instant::now())).ok());
            match epoll::wait(&self.poller, spare_capacity(&mut events), timeout.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno).doing("wait for events"),
            }
            // The host's changes come first, so that no request is answered from a stale cache.
            events.sort_unstable_by_key(|event: &Event| event.data.u64());
            events.drain(..).for_each(|event| self.dispatch(event));
        }
    }

    fn dispatch(&mut self, event: Event) {
        match event.data.u64() {
            LISTENER => self.accept(Instant::now()),
            SIGNALS => {
                if matches!(&self.entrance, Entrance::Public(_, signals) if signals.take()) && self.stop_at.is_none() {
                    self.stop_at = Some(Instant::now() + STOP_PATIENCE);
                    self.service.begin_to_stop();
                }
            }
            NEWS => self.mailbox.collect().into_iter().for_each(|news| self.service.hear(news)),
            ROUTING => self.service.follow_routing(),
            FIREWALL => self.service.follow_firewall(),
            QUESTIONS => self.service.answer_questions(),
            IPSEC => self.service.follow_ipsec(),
            token => {
                let hung_up = { event.flags }.intersects(EventFlags::HUP | EventFlags::ERR);
                self.service.serve(KeyData::from_ffi(token).into(), hung_up);
            }
        }
    }

    fn accept(&mut self, now: Instant) {
        let admitted = match &mut self.entrance {
            Entrance::Public(listener, _) => {
                let arrivals = listener.accept(now);
                self.accept_at = arrivals.more.then(|| now + ACCEPT_PAUSE);
                arrivals.admitted
            }
            Entrance::Private(channel, owner) => std::iter::from_fn(|| channel.receive::<()>().ok()?)
                .flat_map(|((), sockets)| sockets)
                .filter(|socket| send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).is_ok())
                .map(|socket| (socket, Some(*owner)))
                .collect(),
        };
        admitted.into_iter().for_each(|(socket, process)| self.admit(socket, process));
    }

    /// When the agent exits, as things stand.
    fn exit_time(&mut self, now: Instant) -> Option<Instant> {
        if let Some(stop_at) = &mut self.stop_at {
            if !self.service.has_flows() {
                *stop_at = (*stop_at).min(if self.service.has_lanes() { now + LAST_WORDS } else { now });
            }
            return self.stop_at;
        }
        match self.life {
            _ if self.service.has_clients() => None,
            Life::Service => None,
            Life::OnDemand => Some(*self.idle_since.get_or_insert(now) + IDLE_LIFE),
            Life::Private => Some(now),
        }
    }

    /// Whether a client keeps an idle agent from exiting. Detaching takes a while, so the last look comes after it:
    /// the next agent then finds the interfaces free.
    fn has_latecomer(&mut self, now: Instant) -> bool {
        if self.stop_at.is_some() {
            return false;
        }
        self.service.close();
        self.accept(now);
        self.service.has_clients()
    }
}
