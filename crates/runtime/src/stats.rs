//! What the process shows of itself in its stats file.

use std::os::fd::{AsFd, RawFd};
use std::sync::OnceLock;

use sidelane_control::Refusal;
use sidelane_flow::{Profile, Protocol, Reason, Time};
use sidelane_stats::{Mapped, Row, SocketState, Stats, Tap, Taps, Totals};

use crate::os::lock::Mutex;
use crate::os::private::{self, PrivateFd};

static STATS: OnceLock<Mapped<Stats>> = OnceLock::new();
pub(crate) static BOOK: Mutex<Book> = Mutex::new(Book { file: None, free: Vec::new(), end: 0 });
/// Takes the writes of the sockets that have no row.
static NOWHERE: Row = Row::new();

pub(crate) struct Book {
    file: Option<PrivateFd>,
    free: Vec<usize>,
    end: usize,
}

/// Makes the stats file. Without one the process works as well, unseen.
pub(crate) fn open(profile: Profile) {
    if private::has_files_to_spare()
        && let Ok(file) = sidelane_stats::create()
        && let Ok(stats) = Mapped::stats(file.as_fd())
    {
        STATS.get_or_init(|| stats).open(profile);
        BOOK.lock().file = Some(PrivateFd::new(file));
    }
}

/// Gives the child of a fork a stats file of its own. Each socket then enters itself again. Returns its descriptor.
pub(crate) fn reopen() -> Option<RawFd> {
    let stats = STATS.get()?;
    let (profile, obstacle) = (stats.profile(), stats.obstacle());
    let details: Vec<_> = Reason::ALL.iter().map(|reason| (*reason, stats.detail(*reason))).collect();
    let mut book = BOOK.lock();
    book.file = None;
    book.file = sidelane_stats::create().ok().map(PrivateFd::new);
    sidelane_stats::map_fresh_over(stats, book.file.as_ref().map(AsFd::as_fd));
    stats.set_obstacle(obstacle);
    details.iter().filter(|(_, text)| !text.is_empty()).for_each(|(reason, text)| stats.note_detail(*reason, text));
    stats.open(profile);
    book.file.as_ref().map(PrivateFd::number)
}

#[inline]
pub(crate) fn stats() -> Option<&'static Stats> {
    STATS.get().map(|stats| &**stats)
}

/// Whether a reader wants the frames.
#[inline]
pub(crate) fn is_captured(now: Time) -> bool {
    stats().is_some_and(|stats| now < stats.capture_until())
}

pub(crate) fn tap(lane: usize) -> Option<Mapped<Tap>> {
    Taps::map(BOOK.lock().file.as_ref()?.as_fd(), lane).ok()
}

/// A socket's place in the stats file.
pub(crate) struct Listing {
    index: Option<usize>,
    state: SocketState,
}

impl Listing {
    pub(crate) fn new(fd: RawFd, protocol: Protocol, reason: Reason) -> Self {
        let mut book = BOOK.lock();
        let index = book.free.pop().unwrap_or(book.end);
        book.end = book.end.max(index + 1);
        drop(book);
        let listing = Self {
            index: Some(index),
            state: SocketState { fd, protocol: Some(protocol), lane: None, reason, cause: reason },
        };
        listing.publish();
        listing
    }

    pub(crate) fn row(&self) -> &'static Row {
        self.index.and_then(|index| stats()?.claim(index)).unwrap_or(&NOWHERE)
    }

    pub(crate) fn publish(&self) {
        self.row().set_state(self.state);
    }

    pub(crate) fn reason(&self) -> Reason {
        self.state.reason
    }

    pub(crate) fn set_reason(&mut self, reason: Reason) {
        self.state.reason = reason;
        if !matches!(reason, Reason::Closing | Reason::Exiting) || self.state.cause == Reason::NotConnected {
            self.state.cause = reason;
        }
        self.publish();
    }

    pub(crate) fn set_lane(&mut self, lane: Option<usize>) {
        self.state.lane = lane;
        self.publish();
    }

    pub(crate) fn set_fd(&mut self, fd: RawFd) {
        self.state.fd = fd;
        self.publish();
    }

    /// Takes a closed socket out of the stats file.
    pub(crate) fn retire(&mut self) {
        let row = self.row();
        if let Some(index) = self.index.take() {
            stats().filter(|_| index < sidelane_stats::ROWS).inspect(|stats| stats.retire(row));
            BOOK.lock().free.push(index);
        }
    }
}

/// Shows the operator why the process accelerates nothing. The next promotion takes it back.
pub fn show_obstacle(reason: Reason) {
    stats().inspect(|stats| stats.set_obstacle(Some(reason)));
}

/// The same, with its detail.
pub fn show_refusal(refusal: &Refusal) {
    note_detail(refusal.reason, &refusal.detail);
    show_obstacle(refusal.reason);
}

/// Shows the operator which option, call or rule is behind a reason.
pub fn note_detail(reason: Reason, detail: &str) {
    if let Some(stats) = stats().filter(|_| !detail.is_empty()) {
        let _writer = BOOK.lock();
        stats.note_detail(reason, detail);
    }
}

/// What the process has bypassed so far, and why the rest was not.
pub fn totals() -> Option<Totals> {
    stats().map(Stats::totals)
}
