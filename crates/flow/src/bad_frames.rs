//! When a flow's frames count as failing.

/// TCP sends a segment three times within a second.
const IN_A_ROW: u32 = 3;

/// The frames of one flow that failed a check. Good frames cost it nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct BadFrames {
    /// All of them.
    pub total: u64,
    /// The count of good frames at the last bad one, and how many bad ones have come at that count.
    run: (u64, u32),
}

impl BadFrames {
    /// Counts one that came after `good` sound frames in all. Returns whether the flow should go to the kernel.
    pub fn count(&mut self, good: u64) -> bool {
        self.total += 1;
        self.run = (good, if good == self.run.0 { self.run.1.saturating_add(1) } else { 1 });
        self.run.1 >= IN_A_ROW
    }
}
