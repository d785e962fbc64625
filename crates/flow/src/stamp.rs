//! Times of arrival.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

const SECOND: i64 = 1_000_000_000;

/// When something arrived, in nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(NonZeroU64);

impl Stamp {
    /// `None` for a time that is not after 1970.
    pub fn new(seconds: i64, nanoseconds: i64) -> Option<Self> {
        NonZeroU64::new(seconds.checked_mul(SECOND)?.checked_add(nanoseconds)?.try_into().ok()?).map(Self)
    }

    /// The time since 1970.
    pub fn since_epoch(self) -> Duration {
        Duration::from_nanos(self.0.get())
    }
}

impl From<Stamp> for SystemTime {
    fn from(stamp: Stamp) -> Self {
        Self::UNIX_EPOCH + stamp.since_epoch()
    }
}
