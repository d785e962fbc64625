//! Two hosts joined by a veth pair, for tests, benches and the demo. It knows nothing of the rest of sidelane.
//!
//! Each host is a network namespace without a name, so any number of networks exist side by side and none touches the
//! machine's interfaces. A host and all that runs in it end with its owner, even one that is killed.
//!
//! It needs root and iproute2. Like an assertion, a step that fails panics with its cause.
//!
//! ```
//! use std::net::UdpSocket;
//! use sidelane_testbed::{Bypass, Network};
//!
//! let network = Network::new();
//! let receiver = network.server.run(|| UdpSocket::bind("0.0.0.0:7").unwrap());
//! let sender = network.client.run(|| UdpSocket::bind("0.0.0.0:0").unwrap());
//!
//! let bypass = Bypass::start(&network.server, &network.client);
//! for _ in 0..1000 {
//!     sender.send_to(b"ping", network.server.address(7)).unwrap();
//!     receiver.recv(&mut [0; 4]).unwrap();
//! }
//! assert!(bypass.share() < 0.05, "the kernel carried these");
//! ```

mod bypass;
mod counters;
mod host;
pub mod market;
mod middle;
mod namespace;
mod network;
mod process;
pub mod sockperf;

use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use bypass::Bypass;
pub use counters::Counters;
pub use host::Host;
pub use middle::{Fate, Middle};
pub use network::{Link, Network};
pub use process::{Finished, Process};
pub use rustix::process::Signal;

/// How long to wait for what must happen. It is generous, since tests share the machine with the compiler.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Makes a connection send at once, and fail rather than hang if its peer is silent.
#[track_caller]
pub fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE)).expect("setting a timeout");
    stream.set_write_timeout(Some(PATIENCE)).expect("setting a timeout");
    stream.set_nodelay(true).expect("setting TCP_NODELAY");
    stream
}

/// Whether `condition` comes true within `limit`.
#[must_use]
pub fn eventually(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    true
}

/// Raises the limit on open files to at least `count`, for the test and what it starts.
pub fn allow_files(count: usize) {
    let enough = getrlimit(Resource::Nofile).maximum.map(|most| most.max(count as u64));
    setrlimit(Resource::Nofile, Rlimit { current: enough, maximum: enough }).expect("raising the limit on open files");
}
