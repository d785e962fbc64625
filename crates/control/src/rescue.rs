//! Finding a standby, for the connections of an agent that has gone.
//!
//! The agent's own comes with each lane, so that reaching it takes no new descriptor. If that has been killed too, the
//! next agent has one. A process that may start an agent does so, once a service manager has had its chance.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::channel::Channel;
use crate::launch;
use crate::message::{Hello, LaneId, Reply, Request};

const RETRY: Duration = Duration::from_millis(100);
/// The packaged unit restarts its agent after 2 s, and would fail if another held the address by then.
const OWN_START_AFTER: Duration = Duration::from_secs(3);
const ANSWER_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Search<F> {
    /// The conversations, each with the lane that it came with. When one ends, the standby finishes that lane's connections.
    pub standbys: Vec<(Option<LaneId>, Channel<F>)>,
    next_try: Option<Instant>,
    next_start: Option<Instant>,
}

impl<F: AsFd> Search<F> {
    pub fn new() -> Self {
        Self { standbys: Vec::new(), next_try: None, next_start: None }
    }

    /// The standby, if one is to be had now.
    pub fn find(&mut self, keep: fn(OwnedFd) -> F) -> Option<&mut Channel<F>> {
        let now = Instant::now();
        self.standbys.truncate(self.standbys.iter().rposition(|(_, it)| !it.has_hung_up()).map_or(0, |last| last + 1));
        if self.standbys.is_empty() && self.next_try.is_none_or(|due| now >= due) {
            self.standbys = Vec::from_iter(self.ask_next_agent(now).map(|fd| (None, Channel::new(keep(fd)))));
            self.next_try = Some(now + RETRY);
        }
        self.standbys.last_mut().map(|(_, standby)| standby)
    }

    fn ask_next_agent(&mut self, now: Instant) -> Option<OwnedFd> {
        self.next_start.get_or_insert(now + OWN_START_AFTER);
        let may_start = self.next_start.take_if(|due| now >= *due).is_some();
        let mut agent = Channel::new(if may_start { launch::connect_or_start(None) } else { launch::connect() }.ok()?);
        agent.send(&Hello::default(), &[]).and_then(|()| agent.send(&Request::Standby, &[])).ok()?;
        let [_welcome, answer] = [(); 2].map(|()| agent.wait::<Reply>(ANSWER_PATIENCE));
        answer.ok()?.1.pop()
    }
}
