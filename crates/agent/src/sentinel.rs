//! Notices a socket that has begun to miss a group's datagrams, and diverts them to the kernel.
//!
//! It has its own thread. The event loop's calls can wait for the RTNL lock or an RCU grace period, which on a crowded
//! machine take longer than a subscriber may be kept waiting. Nothing that this thread does needs either.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use sidelane_flow::Flow;
use sidelane_linux::subscribers::{Census, Subscribers};
use sidelane_xdp::Diverter;

use crate::news::{Mailbox, News};

/// How often the host's sockets are listed. A new subscriber misses datagrams for this long at most.
const PERIOD: Duration = Duration::from_millis(25);

/// Where this host's sockets would get a flow's datagrams from the kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stake {
    pub group: SocketAddr,
    pub interface: u32,
    /// The inode of the socket that the lane receives for. A sender has none: it is owed its own looped-back copy.
    pub member: Option<u64>,
}

impl Stake {
    pub fn is_shared(&self, census: &Census) -> bool {
        census.has_receiver(self.group, self.interface, self.member)
            || (self.member.is_some() && census.is_joined_above(self.group.ip(), self.interface))
    }
}

#[derive(Default)]
struct Post {
    flows: HashMap<Flow, (Stake, Diverter)>,
    is_over: bool,
}

#[derive(Default)]
struct Shared(Mutex<Post>, Condvar);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Post> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A thread that starts with the first group, and ends when this is dropped.
pub(crate) struct Sentinel {
    shared: Arc<Shared>,
    /// Until the thread has it.
    mailbox: Option<Mailbox>,
}

impl Sentinel {
    pub fn new(mailbox: Mailbox) -> Self {
        Self { shared: Arc::default(), mailbox: Some(mailbox) }
    }

    /// Starts the thread, unless it runs.
    pub fn start(&mut self) -> io::Result<()> {
        if let Some(mailbox) = self.mailbox.clone() {
            let shared = self.shared.clone();
            thread::Builder::new().name("sidelane-groups".into()).spawn(move || run(&shared, &mailbox))?;
            self.mailbox = None;
        }
        Ok(())
    }

    /// Watches a flow that is steered, until it is shared or forgotten.
    pub fn watch(&self, flow: Flow, stake: Stake, diverter: Diverter) {
        self.shared.lock().flows.insert(flow, (stake, diverter));
        self.shared.1.notify_one();
    }

    /// Once this returns, the flow's steering is left alone.
    pub fn forget(&self, flow: &Flow) {
        self.shared.lock().flows.remove(flow);
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        self.shared.lock().is_over = true;
        self.shared.1.notify_one();
    }
}

fn run(shared: &Shared, mailbox: &Mailbox) {
    let is_idle = |post: &mut Post| post.flows.is_empty() && !post.is_over;
    while !shared.1.wait_while(shared.lock(), is_idle).unwrap_or_else(PoisonError::into_inner).is_over {
        let mut subscribers = Subscribers::open();
        while !matches!(&*shared.lock(), Post { flows, is_over } if flows.is_empty() || *is_over) {
            thread::sleep(PERIOD);
            let flows = patrol(shared, &mut subscribers);
            if !flows.is_empty() {
                mailbox.post(News::Shared(flows));
            }
        }
    }
}

/// Diverts the flows that are shared, or may be, and returns them.
fn patrol(shared: &Shared, subscribers: &mut Subscribers) -> Vec<Flow> {
    let mut stakes: Vec<_> = shared.lock().flows.iter().map(|(flow, (stake, _))| (*flow, *stake)).collect();
    if let Ok(census) = subscribers.census(&stakes.iter().map(|(_, stake)| stake.group.port()).collect()) {
        stakes.retain(|(_, stake)| stake.is_shared(&census));
    }
    let divert = |(flow, stake): (Flow, Stake)| {
        // The flow may have gone to another socket during the census.
        let mut post = shared.lock();
        post.flows.get(&flow).filter(|(now, _)| *now == stake)?.1.divert(&flow);
        post.flows.remove(&flow).map(|_| flow)
    };
    stakes.into_iter().filter_map(divert).collect()
}
