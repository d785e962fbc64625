//! When each of the service's recurring jobs is next due.

use std::time::Instant;

pub(crate) struct Chores {
    pub tick: Instant,
    pub sweep: Instant,
    pub paths: Instant,
    pub paths_in_doubt: bool,
    pub policy: Instant,
    pub policy_in_doubt: bool,
    pub census: Instant,
    pub census_is_owed: bool,
}

impl Chores {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            tick: now,
            sweep: now,
            paths: now,
            paths_in_doubt: false,
            policy: now,
            policy_in_doubt: false,
            census: now,
            census_is_owed: false,
        }
    }
}
