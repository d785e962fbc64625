//! The proof of a bypass, or of its absence.

use std::slice;

use sidelane_testbed::{Bypass, Host};

/// With fewer frames, handshakes and ARP would decide the share.
const LEAST_FRAMES: u64 = 200;

/// How much of the traffic to one host bypassed its kernel during some work.
#[derive(Debug)]
#[must_use = "a test asserts the bypass"]
pub struct Share {
    interface: &'static str,
    frames: u64,
    bypassed: f64,
}

impl Share {
    /// Measures what `peer` sends to `host` during `work`.
    pub fn during(host: &Host, peer: &Host, work: impl FnOnce()) -> Self {
        let bypass = Bypass::start(host, peer);
        work();
        Self::of(host, &bypass)
    }

    /// Measures what each host sends to the other during `work`.
    pub fn both_ways(first: &Host, second: &Host, work: impl FnOnce()) -> [Self; 2] {
        let bypass = Bypass::start(second, first);
        [Self::during(first, second, work), Self::of(second, &bypass)]
    }

    fn of(host: &Host, bypass: &Bypass) -> Self {
        Self { interface: host.interface(), frames: bypass.frames(), bypassed: bypass.share() }
    }

    /// Whether over 90% was bypassed.
    pub fn is_bypassed(&self) -> bool {
        self.frames >= LEAST_FRAMES && self.bypassed > 0.9
    }

    pub(crate) fn is_in_kernel(&self) -> bool {
        self.frames >= LEAST_FRAMES && self.bypassed < 0.1
    }

    /// Asserts that over 90% was bypassed.
    #[track_caller]
    pub fn assert_bypassed(&self) {
        Self::assert_all_bypassed(slice::from_ref(self));
    }

    /// Asserts that over 90% of each was bypassed.
    #[track_caller]
    pub fn assert_all_bypassed(shares: &[Self]) {
        let passed = shares.iter().all(Self::is_bypassed);
        assert!(passed, "not bypassed: {}", shares.iter().map(Self::account).collect::<Vec<_>>().join("; "));
    }

    /// Asserts that the kernel carried over 90%.
    #[track_caller]
    pub fn assert_in_kernel(&self) {
        assert!(self.is_in_kernel(), "not in the kernel: {}", self.account());
    }

    fn account(&self) -> String {
        format!("{:.1}% of {} frames to {} missed the kernel", self.bypassed * 100.0, self.frames, self.interface)
    }
}
