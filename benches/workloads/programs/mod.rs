//! Ordinary programs, for the work that no stock one does. They reach their sockets through the C library.

mod echo;
mod foreign;
pub mod load;
mod segments;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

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
}

impl Program {
    pub fn run(self) -> io::Result<()> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        match self {
            Self::Echo { port, threads: false } => echo::in_one_loop(port),
            Self::Echo { port, threads: true } => echo::in_threads(port),
            Self::Load(load) => load.run(),
            Self::CountDatagrams { port } => segments::count(port),
            Self::SendSegments { server, millis } => segments::send(server, Duration::from_millis(millis)),
            Self::TimeCalls { server, millis } => foreign::run(server, Duration::from_millis(millis)),
        }
    }
}
