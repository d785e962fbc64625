//! Tells when a socket is left in one process.
//!
//! The kernel has no event for that, and a census of `/proc` is dear. So a census notes two holders of each socket as
//! witnesses, and the next is taken only when one of those has let go.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use crate::client::ClientId;
use crate::holders::{Census, Family, Holder};
use crate::news::{Mailbox, News};

/// How often witnesses are looked at.
const PERIOD: Duration = Duration::from_millis(35);

/// The most watches looked at in one period. An exit or an exec shows in any of them.
const SAMPLE: usize = 32;

/// After a census the thread rests this many times as long, which bounds its share of a core.
const REST: u32 = 4;

/// The pause before a census that could not decide is repeated.
const UNDECIDED: Duration = Duration::from_secs(1);

pub(crate) struct Watch {
    pub client: ClientId,
    pub family: Family,
    pub ticket: u64,
    pub inode: u64,
    pub was_passed: bool,
}

enum Order {
    Watch(Watch),
    Forget(ClientId),
}

/// A thread that starts with the first watch, and ends when this is dropped.
pub(crate) struct Watcher {
    orders: Option<Sender<Order>>,
    mailbox: Mailbox,
}

impl Watcher {
    pub fn new(mailbox: Mailbox) -> Self {
        Self { orders: None, mailbox }
    }

    pub fn watch(&mut self, watch: Watch) -> std::io::Result<()> {
        if self.orders.is_none() {
            let (orders, received) = mpsc::channel();
            let work = Work { watches: Vec::new(), cursor: 0, mailbox: self.mailbox.clone() };
            thread::Builder::new().name("sidelane-watch".into()).spawn(move || work.run(&received))?;
            self.orders = Some(orders);
        }
        self.order(Order::Watch(watch));
        Ok(())
    }

    pub fn forget(&self, client: ClientId) {
        self.order(Order::Forget(client));
    }

    fn order(&self, order: Order) {
        let _ = self.orders.as_ref().map(|orders| orders.send(order));
    }
}

#[derive(Clone, Copy)]
enum Finding {
    Shared([Holder; 2]),
    /// A census is due at this time.
    Unknown(Instant),
    /// One census found it alone. It takes two, since a descriptor that is being renumbered can slip through one.
    Alone,
}

struct Work {
    watches: Vec<(Watch, Finding)>,
    cursor: usize,
    mailbox: Mailbox,
}

impl Work {
    fn run(mut self, orders: &Receiver<Order>) {
        let mut due = Instant::now();
        loop {
            let order = match due.checked_duration_since(Instant::now()) {
                _ if self.watches.is_empty() => orders.recv().map_err(|_| RecvTimeoutError::Disconnected),
                Some(left) => orders.recv_timeout(left),
                None => Err(RecvTimeoutError::Timeout),
            };
            match order {
                Ok(Order::Watch(watch)) => self.watches.push((watch, Finding::Unknown(Instant::now()))),
                Ok(Order::Forget(client)) => self.watches.retain(|(watch, _)| watch.client != client),
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    let start = Instant::now();
                    if self.is_in_doubt(start) && self.count() {
                        self.count();
                    }
                    due = Instant::now() + PERIOD.max(REST * start.elapsed());
                }
            }
        }
    }

    fn is_in_doubt(&mut self, now: Instant) -> bool {
        let count = self.watches.len();
        self.cursor = (self.cursor + SAMPLE) % count;
        let mut sample = (0..SAMPLE.min(count)).map(|step| &self.watches[(self.cursor + step) % count]);
        let has_lost_a_witness = |(watch, finding): &(Watch, Finding)| match finding {
            Finding::Shared(witnesses) => !witnesses.iter().all(|witness| witness.still_holds(watch.inode)),
            _ => false,
        };
        let is_due = |(_, finding): &(Watch, Finding)| match finding {
            Finding::Shared(_) => false,
            Finding::Unknown(due) => *due <= now,
            Finding::Alone => true,
        };
        self.watches.iter().any(is_due) || sample.any(has_lost_a_witness)
    }

    /// Takes a census. Returns whether a finding waits for another.
    fn count(&mut self) -> bool {
        let any_passed = self.watches.iter().any(|(watch, _)| watch.was_passed);
        let inodes = self.watches.iter().map(|(watch, _)| watch.inode);
        let Some(census) = Census::take(inodes, any_passed) else { return false };
        self.watches.retain_mut(|(watch, finding)| {
            *finding = match (census.holders(watch.inode), *finding) {
                (&[first, .., last], _) => Finding::Shared([first, last]),
                _ if census.may_miss(watch.family) => Finding::Unknown(Instant::now() + UNDECIDED),
                _ if census.has_in_flight && watch.was_passed => Finding::Unknown(Instant::now() + UNDECIDED / 4),
                (_, Finding::Alone) => {
                    self.mailbox.post(News::Alone(watch.client, watch.ticket));
                    return false;
                }
                _ => Finding::Alone,
            };
            true
        });
        self.watches.iter().any(|(_, finding)| matches!(finding, Finding::Alone))
    }
}
