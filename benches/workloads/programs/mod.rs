//! Ordinary programs, for the work that no stock one does. They reach their sockets through the C library.

mod echo;
mod foreign;
mod load;
mod segments;
pub mod stages;
mod ticks;
mod turns;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use stages::Terms;

#[derive(clap::Subcommand)]
pub enum Program {
    #[command(hide = true)]
    Echo {
        port: u16,
        /// Block in a thread for each connection, rather than in `epoll_wait`
        #[arg(long)]
        threads: bool,
    },
    #[command(hide = true)]
    Load(load::Load),
    #[command(hide = true)]
    TimeCalls { server: SocketAddr, millis: u64 },
    #[command(hide = true)]
    CountDatagrams { port: u16 },
    #[command(hide = true)]
    SendSegments { server: SocketAddr, millis: u64 },
    #[command(hide = true)]
    Peers {
        #[command(flatten)]
        terms: Terms,
        count: usize,
    },
    #[command(hide = true)]
    EchoDatagrams { port: u16 },
    #[command(hide = true)]
    Long {
        #[command(flatten)]
        terms: Terms,
        len: usize,
    },
    #[command(hide = true)]
    EchoLong { port: u16, len: usize },
    #[command(hide = true)]
    Publish(Terms),
    #[command(hide = true)]
    Resolve {
        #[command(flatten)]
        terms: Terms,
        burst: usize,
    },
    #[command(hide = true)]
    Tick {
        #[command(flatten)]
        terms: Terms,
        gap_millis: u64,
    },
    #[command(hide = true)]
    Trade {
        port: u16,
        #[arg(long)]
        warm: bool,
        #[arg(long, default_value_t = 0)]
        book: usize,
    },
}

impl Program {
    pub fn run(self) -> io::Result<()> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        match self {
            Self::Echo { port, threads: false } => echo::in_one_loop(port),
            Self::Echo { port, threads: true } => echo::in_threads(port),
            Self::Load(load) => load.run(),
            Self::Peers { terms, count } => turns::ask_as_peers(&terms, count),
            Self::EchoDatagrams { port } => turns::echo_datagrams(port),
            Self::Long { terms, len } => turns::ask_at_length(&terms, len),
            Self::EchoLong { port, len } => turns::echo_at_length(port, len),
            Self::Resolve { terms, burst } => turns::resolve(&terms, burst),
            Self::Publish(terms) => turns::publish(&terms),
            Self::Tick { terms, gap_millis } => ticks::send(&terms, Duration::from_millis(gap_millis)),
            Self::Trade { port, warm, book } => ticks::trade(port, warm, book),
            Self::CountDatagrams { port } => segments::count(port),
            Self::SendSegments { server, millis } => segments::send(server, Duration::from_millis(millis)),
            Self::TimeCalls { server, millis } => foreign::run(server, Duration::from_millis(millis)),
        }
    }
}
