//! A client that keeps one request in flight on each busy connection, and checks every reply.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fs, thread};

use hdrhistogram::Histogram;
use mio::{Events, Interest, Poll, Token};

use super::echo::unless_empty;
use super::stages::{self, Outcome, READY, SWEPT, Terms, histogram, pause};

const MESSAGE: &str = "a message of thirty-two bytes...";

#[derive(clap::Args)]
pub struct Load {
    #[command(flatten)]
    terms: Terms,
    #[arg(long, default_value_t = 1)]
    connections: usize,
    /// Further connections, which carry a few messages and then stay registered
    #[arg(long, default_value_t = 0)]
    idle: usize,
    /// Stop after this many, however long they take, and do not warm up
    #[arg(long)]
    exchanges: Option<u64>,
    /// Block in a thread for each connection, rather than in `epoll_wait`
    #[arg(long)]
    threads: bool,
    /// Get a key, rather than expect an echo
    #[arg(long)]
    memcached: bool,
}

struct Exchange {
    request: String,
    reply: String,
}

impl Exchange {
    fn make(&self, mut stream: &TcpStream) -> io::Result<()> {
        let reply = &mut [0; 256][..self.reply.len()];
        stream.write_all(self.request.as_bytes())?;
        stream.read_exact(reply)?;
        assert_eq!(reply, self.reply.as_bytes());
        Ok(())
    }
}

impl Load {
    pub fn run(self) -> io::Result<()> {
        let mut exchange = Exchange { request: MESSAGE.into(), reply: MESSAGE.into() };
        if self.memcached {
            let value = format!("{}\r\n{MESSAGE}\r\n", MESSAGE.len());
            Exchange { request: format!("set key 0 0 {value}"), reply: "STORED\r\n".into() }
                .make(&TcpStream::connect(self.terms.server)?)?;
            exchange = Exchange { request: "get key\r\n".into(), reply: format!("VALUE key 0 {value}END\r\n") };
        }
        let open = |count: usize, exchanges: u32| -> io::Result<Vec<TcpStream>> {
            let one = |_| {
                let stream = TcpStream::connect(self.terms.server)?;
                stream.set_nodelay(true)?;
                (0..exchanges).try_for_each(|_| exchange.make(&stream))?;
                Ok(stream)
            };
            (0..count).map(one).collect()
        };
        let busy = open(self.connections, 0)?;
        let resident = resident_kb()?;
        let idle = open(self.idle, 3)?;
        let idle_resident_kb = resident_kb()? - resident;

        let mut poll = Poll::new()?;
        if !self.threads {
            for (index, stream) in busy.iter().chain(&idle).enumerate() {
                let fd = std::os::fd::AsRawFd::as_raw_fd(stream);
                poll.registry().register(&mut mio::unix::SourceFd(&fd), Token(index), Interest::READABLE)?;
            }
            busy.iter().try_for_each(|stream| stream.set_nonblocking(true))?;
        }
        let mut turn = || match self.threads {
            true => self.in_threads(&busy, &exchange),
            false => self.in_one_loop(&mut poll, &busy, &exchange),
        };
        self.exchanges.is_none().then(&mut turn).transpose()?;
        pause(READY)?;
        let start = Instant::now();
        Outcome { idle_resident_kb, ..Outcome::of(&turn()?, start) }.report()?;
        idle.iter().try_for_each(|stream| exchange.make(stream))?;
        pause(SWEPT)
    }

    fn goes_on(&self, elapsed: Duration, done: u64) -> bool {
        self.exchanges.map_or(elapsed < self.terms.span(), |exchanges| done < exchanges)
    }

    fn in_one_loop(&self, poll: &mut Poll, busy: &[TcpStream], exchange: &Exchange) -> io::Result<Histogram<u64>> {
        let (mut latencies, mut events, mut buffer) = (histogram(), Events::with_capacity(256), [0; 256]);
        let start = Instant::now();
        // When each request was sent, and how much of its reply has come.
        let mut flights = vec![(start, 0); busy.len()];
        busy.iter().try_for_each(|mut stream| stream.write_all(exchange.request.as_bytes()))?;
        let mut flying = busy.len();
        while flying > 0 {
            poll.poll(&mut events, None)?;
            for Token(index) in events.iter().map(|event| event.token()) {
                let (mut stream, (sent, received)) = (busy.get(index).expect("an idle one woke"), &mut flights[index]);
                let Some(len) = unless_empty(stream.read(&mut buffer))? else { continue };
                let now = Instant::now();
                assert!(len > 0 && exchange.reply.as_bytes()[*received..].starts_with(&buffer[..len]), "a wrong reply");
                *received += len;
                if *received < exchange.reply.len() {
                    continue;
                }
                latencies.saturating_record((now - *sent).as_nanos() as u64);
                if self.goes_on(now - start, latencies.len()) {
                    (*sent, *received) = (Instant::now(), 0);
                    stream.write_all(exchange.request.as_bytes())?;
                } else {
                    flying -= 1;
                }
            }
        }
        Ok(latencies)
    }

    fn in_threads(&self, busy: &[TcpStream], exchange: &Exchange) -> io::Result<Histogram<u64>> {
        let ask = |stream| stages::time(|elapsed, done| self.goes_on(elapsed, done), || exchange.make(stream));
        if let [only] = busy {
            return ask(only);
        }
        thread::scope(|scope| {
            let threads: Vec<_> = busy.iter().map(|stream| scope.spawn(|| ask(stream))).collect();
            threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).sum()
        })
    }
}

fn resident_kb() -> io::Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim_end_matches("kB").trim().parse().ok());
    value.ok_or_else(|| io::Error::other("/proc/self/status has no VmRSS"))
}
