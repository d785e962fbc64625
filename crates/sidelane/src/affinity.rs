//! Pinning threads, without pinning the runtime's own to the cores that spin.

use std::sync::OnceLock;

use core_affinity::CoreId;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::error::{Cause, Error};

static BEFORE_PINNING: OnceLock<Option<CpuSet>> = OnceLock::new();

/// Keeps the calling thread on the CPU with this number. Threads that it starts afterwards inherit that.
///
/// `sidelane doctor IFACE` names a good one.
///
/// ```no_run
/// sidelane::pin_thread(3)?;
/// # Ok::<(), sidelane::Error>(())
/// ```
pub fn pin_thread(cpu: usize) -> Result<(), Error> {
    BEFORE_PINNING.get_or_init(|| sched_getaffinity(None).ok());
    let pinned = cpu < CpuSet::MAX_CPU && core_affinity::set_for_current(CoreId { id: cpu });
    if pinned { Ok(()) } else { Err(Cause::Cpu(cpu).into()) }
}

/// Runs `work` on the CPUs that the process had before [`pin_thread`], which the threads that it starts inherit.
pub(crate) fn unpinned<R>(work: impl FnOnce() -> R) -> R {
    let (Some(Some(before)), Ok(now)) = (BEFORE_PINNING.get(), sched_getaffinity(None)) else { return work() };
    // These fail only if all of a set's CPUs have gone, and then the kernel has moved the thread already.
    let _ = sched_setaffinity(None, before);
    let outcome = work();
    let _ = sched_setaffinity(None, &now);
    outcome
}
