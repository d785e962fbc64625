//! The task that waits for all of a runtime's sockets.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use sidelane_runtime::hosted::Hosted;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id, RuntimeFlavor, RuntimeMetrics};

use super::reactor::{Reactor, come_back, lock};
use crate::set::Reports;

const MOST_EVENTS: usize = 256;
/// A worker keeps a task that has yielded to itself. If it then blocks, this is how soon another takes the driver over.
const RELIEF: Duration = Duration::from_millis(4);

static REACTORS: Mutex<Vec<(Id, Arc<Reactor>)>> = Mutex::new(Vec::new());

/// The reactor of the calling thread's runtime. Like tokio's sockets, it panics without one that has I/O enabled.
#[track_caller]
pub(super) fn current_reactor() -> io::Result<Arc<Reactor>> {
    let (runtime, mut reactors) = (Handle::current(), lock(&REACTORS));
    if let Some((_, reactor)) = reactors.iter().find(|(id, _)| *id == runtime.id()) {
        return Ok(reactor.clone());
    }
    let reactor = Arc::new(Reactor::new()?);
    let mut driver = Driver::new(reactor.clone(), &runtime)?;
    reactors.push((runtime.id(), reactor.clone()));
    // A runtime that is shutting down drops the driver here.
    drop(reactors);
    runtime.spawn(poll_fn(move |cx| if driver.turn(cx).is_ok() { Poll::Pending } else { Poll::Ready(()) }));
    Ok(reactor)
}

struct Driver {
    /// These two come before the owners of their descriptors.
    kernel: AsyncFd<RawFd>,
    alarms: AsyncFd<RawFd>,
    hosted: Hosted,
    reactor: Arc<Reactor>,
    reports: Reports,
    woken: Vec<Waker>,
    metrics: RuntimeMetrics,
    has_one_thread: bool,
    is_asleep: bool,
    /// The key of the lanes' last event, and whether the one before had it too.
    latest: (u64, bool),
}

impl Driver {
    #[track_caller]
    fn new(reactor: Arc<Reactor>, runtime: &Handle) -> io::Result<Self> {
        let hosted = Hosted::new(reactor.set.epoll.clone())?;
        let watch = |fd| {
            // SAFETY: the driver holds the owners of both descriptors, and drops them later.
            unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }
        };
        Ok(Self {
            kernel: watch(reactor.fd.as_raw_fd())?,
            alarms: watch(hosted.alarms().as_raw_fd())?,
            hosted,
            reactor,
            reports: Reports::with_capacity(MOST_EVENTS),
            woken: Vec::new(),
            metrics: runtime.metrics(),
            has_one_thread: runtime.runtime_flavor() == RuntimeFlavor::CurrentThread,
            is_asleep: false,
            latest: (0, false),
        })
    }

    /// It fails only once the runtime is shutting down.
    fn turn(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        self.serve_kernel(cx)?;
        let (has_rung, has_traffic) = (self.heed_alarms(cx)?, self.reactor.take_traffic());
        if self.is_asleep && !has_rung && !has_traffic {
            self.reactor.set_sleeper(Some(cx.waker()));
            return Ok(());
        }
        if std::mem::take(&mut self.is_asleep) {
            self.reactor.set_sleeper(None);
            self.hosted.disarm();
        }
        if has_traffic {
            self.hosted.note_traffic();
        }
        let spins = self.hosted.spins();
        let slice = if spins { self.reactor.slice() } else { Duration::ZERO };
        let has_events = self.serve_lanes((!(self.reactor.take_relief() && spins)).then_some(slice));
        let (key, is_alone) = self.latest;
        self.reactor.favourite.store(if spins && is_alone && self.has_one_thread { key } else { 0 }, Relaxed);
        self.reactor.has_tasks.store(self.metrics.num_alive_tasks() > 1, Relaxed);
        self.is_asleep = !(has_events || spins) && self.hosted.arm();
        if self.is_asleep {
            self.reactor.set_sleeper(Some(cx.waker()));
            return Ok(());
        }
        if !self.has_one_thread {
            self.hosted.remind(RELIEF);
        }
        come_back(cx);
        Ok(())
    }

    fn serve_kernel(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while let Poll::Ready(guard) = self.kernel.poll_read_ready(cx) {
            let mut guard = guard?;
            // SAFETY: it writes as many events as it says.
            unsafe { self.reports.fill(|room| self.hosted.ask_kernel(room)) }?;
            if self.reports.as_slice().len() < MOST_EVENTS {
                guard.clear_ready();
            }
            self.reactor.dispatch(self.reports.as_slice(), &mut self.woken);
        }
        Ok(())
    }

    /// Returns whether they have rung.
    fn heed_alarms(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let mut has_rung = false;
        while let Poll::Ready(guard) = self.alarms.poll_read_ready(cx) {
            guard?.clear_ready();
            self.hosted.silence();
            has_rung = true;
        }
        Ok(has_rung)
    }

    /// Spins for up to `slice`, or leaves that to the favourite's reader. Returns whether there were events.
    fn serve_lanes(&mut self, slice: Option<Duration>) -> bool {
        let ask = |room: &mut _| match slice {
            Some(slice) => Ok::<_, Infallible>(self.hosted.ask_lanes(room, slice)),
            None => Ok(self.hosted.ask_beside_reader(room)),
        };
        // SAFETY: it writes as many events as it says.
        let Ok(()) = unsafe { self.reports.fill(ask) };
        let events = self.reports.as_slice();
        self.reactor.note_turn(!events.is_empty());
        let Some(&last) = events.last() else { return false };
        self.reactor.dispatch(events, &mut self.woken);
        self.latest = (last.data, events.len() == 1 && { last.data } == self.latest.0);
        self.hosted.note_traffic();
        true
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        lock(&REACTORS).retain(|(_, reactor)| !Arc::ptr_eq(reactor, &self.reactor));
        self.reactor.set_sleeper(None);
        self.reactor.abandon();
    }
}
