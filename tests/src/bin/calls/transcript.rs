//! What a case prints, in forms that are the same from run to run.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::panic::Location;
use std::sync::Mutex;
use std::{fmt, io};

/// Evaluates each expression in turn, and prints it with its value.
macro_rules! see {
    ($($call:expr),+ $(,)?) => {{
        $($crate::transcript::note(format_args!("{} = {:?}", stringify!($call), $call));)+
    }};
}

/// Prints one line, led by the caller's place in the source.
#[track_caller]
pub fn note(text: fmt::Arguments<'_>) {
    let place = Location::caller();
    let file = place.file().rsplit('/').next().unwrap_or_default();
    let line = format!("{file}:{}: {}\n", place.line(), text.to_string().replace('\n', " "));
    // Without a buffer or a lock, so that a forked child may print too.
    rustix::io::write(rustix::stdio::stdout(), line.as_bytes()).expect("writing the transcript");
}

pub type Outcome<T> = Result<T, Errno>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub i32);

impl Errno {
    pub fn last() -> Self {
        Self(io::Error::last_os_error().raw_os_error().unwrap_or(0))
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(errno: rustix::io::Errno) -> Self {
        Self(errno.raw_os_error())
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", io::Error::from_raw_os_error(self.0))
    }
}

/// Shown as text if short, else by length and hash.
#[derive(PartialEq, Eq)]
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    /// The first `len` bytes of `buffer`, or all of it: with `MSG_TRUNC` a call may return more than it stored.
    pub fn first(mut buffer: Vec<u8>, len: usize) -> Self {
        buffer.truncate(len);
        Self(buffer)
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.len() <= 40 {
            return write!(f, "\"{}\"", self.0.escape_ascii());
        }
        let mut hasher = DefaultHasher::new();
        self.0.hash(&mut hasher);
        write!(f, "<{} bytes, hash {:x}>", self.0.len(), hasher.finish())
    }
}

static KNOWN: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());

/// Ephemeral ports differ between runs, so an address is shown with the order in which it was introduced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Address(pub SocketAddr);

impl Address {
    pub fn introduce(self) -> Self {
        KNOWN.lock().unwrap().push(self.canonical());
        self
    }

    /// Without the mapping of IPv4 into IPv6.
    pub fn canonical(self) -> SocketAddr {
        (self.0.ip().to_canonical(), self.0.port()).into()
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match KNOWN.lock().unwrap().iter().rposition(|known| *known == self.canonical()) {
            Some(number) => write!(f, "{} port #{number}", self.0.ip()),
            None => write!(f, "{} at an unknown port", self.0.ip()),
        }
    }
}

/// The bits of `poll` or `epoll`, which share their values.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ready(pub i32);

impl fmt::Debug for Ready {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = "IN PRI OUT ERR HUP NVAL RDNORM RDBAND WRNORM WRBAND MSG 0x800 0x1000 RDHUP".split(' ');
        let set: Vec<_> = names.enumerate().filter(|(bit, _)| self.0 & (1 << bit) != 0).map(|(_, name)| name).collect();
        write!(f, "{:#x}({})", self.0, set.join("|"))
    }
}
