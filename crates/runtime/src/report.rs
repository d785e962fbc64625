//! What the process shows of itself on its sheet.

use std::os::fd::{AsFd, RawFd};
use std::sync::OnceLock;

use sidelane_flow::{Profile, Protocol, Reason, Time};
use sidelane_sheet::{Mapped, Row, Sheet, SocketState, Tap, Taps};

use crate::os::lock::Mutex;
use crate::os::private::PrivateFd;

static SHEET: OnceLock<Mapped<Sheet>> = OnceLock::new();
pub(crate) static BOOK: Mutex<Book> = Mutex::new(Book { file: None, free: Vec::new(), end: 0 });
/// Takes the writes of the sockets that have no row.
static NOWHERE: Row = Row::new();

pub(crate) struct Book {
    file: Option<PrivateFd>,
    free: Vec<usize>,
    end: usize,
}

/// Makes the sheet. Without one the process works as well, unseen.
pub(crate) fn open(profile: Profile) {
    if crate::switch::link::has_files_to_spare()
        && let Ok(file) = sidelane_sheet::create()
        && let Ok(sheet) = Mapped::sheet(file.as_fd())
    {
        SHEET.get_or_init(|| sheet).open(profile);
        BOOK.lock().file = Some(PrivateFd::new(file));
    }
}

/// Gives the child of a fork a sheet of its own. Each socket then enters itself again. Returns its descriptor.
pub(crate) fn reopen() -> Option<RawFd> {
    let sheet = SHEET.get()?;
    let (profile, obstacle) = (sheet.profile(), sheet.obstacle());
    let mut book = BOOK.lock();
    book.file = None;
    book.file = sidelane_sheet::create().ok().map(PrivateFd::new);
    sidelane_sheet::map_fresh_over(sheet, book.file.as_ref().map(AsFd::as_fd));
    sheet.set_obstacle(obstacle);
    sheet.open(profile);
    book.file.as_ref().map(PrivateFd::number)
}

#[inline]
pub(crate) fn sheet() -> Option<&'static Sheet> {
    SHEET.get().map(|sheet| &**sheet)
}

/// Whether a reader wants the frames.
#[inline]
pub(crate) fn is_captured(now: Time) -> bool {
    sheet().is_some_and(|sheet| now < sheet.capture_until())
}

pub(crate) fn tap(lane: usize) -> Option<Mapped<Tap>> {
    Taps::map(BOOK.lock().file.as_ref()?.as_fd(), lane).ok()
}

/// A socket's place on the sheet.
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
        self.index.and_then(|index| sheet()?.claim(index)).unwrap_or(&NOWHERE)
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

    /// Takes a closed socket off the sheet.
    pub(crate) fn retire(&mut self) {
        let row = self.row();
        if let Some(index) = self.index.take() {
            sheet().filter(|_| index < sidelane_sheet::ROWS).inspect(|sheet| sheet.retire(row));
            BOOK.lock().free.push(index);
        }
    }
}
