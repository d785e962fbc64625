//! The flows that a client lately had, whose stray packets it may still give to the kernel. It reads no clock.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use sidelane_flow::Flow;

/// A generation ends once it is this old and has a few flows, or else once it is full. A flow lasts for all of the next.
const LIFE: Duration = Duration::from_secs(10);
const FEW: usize = 64;
const FULL: usize = 65_536;

/// Flows with their interfaces, in two generations.
#[derive(Default)]
pub(crate) struct Recent {
    young: HashMap<Flow, u32>,
    old: HashMap<Flow, u32>,
    since: Option<Instant>,
}

impl Recent {
    pub fn insert(&mut self, flow: Flow, interface: u32, now: Instant) {
        let is_old = now - *self.since.get_or_insert(now) > LIFE;
        if self.young.len() >= if is_old { FEW } else { FULL } {
            (self.old, self.since) = (std::mem::take(&mut self.young), Some(now));
        }
        self.young.insert(flow, interface);
    }

    pub fn interface(&self, flow: &Flow) -> Option<u32> {
        self.young.get(flow).or_else(|| self.old.get(flow)).copied()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use sidelane_flow::Protocol;

    use super::*;

    fn flow(number: u32) -> Flow {
        Flow::new(Protocol::Tcp, (Ipv4Addr::LOCALHOST, 1).into(), (Ipv4Addr::from(number), 1).into())
    }

    #[test]
    fn it_holds_the_last_ten_seconds_and_little_more() {
        for per_second in [1, 10, 1000] {
            let (mut recent, start) = (Recent::default(), Instant::now());
            for number in 0..100_000 {
                recent.insert(flow(number), 7, start + Duration::from_secs(1) * number / per_second);
                assert_eq!(recent.interface(&flow(number.saturating_sub(10 * per_second))), Some(7));
                assert!(recent.young.len() + recent.old.len() <= (21 * per_second as usize).max(128));
            }
        }
    }
}
