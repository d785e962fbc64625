//! Echoes bytes on one connection until it reads a full stop, and then dies: `last-words LEVEL PORT DEED DEATH`.
//!
//! | word | is one of |
//! |---|---|
//! | `LEVEL` | `std`, `net`, or an interface for the direct level to adopt the connection on |
//! | `DEED` | `messages`; `backlog`, or `trickle` for the same in small writes; `linger` for a linger of zero, or `nothing` |
//! | `DEATH` | `kill`, `interrupt`, `terminate`, `abort` or `exec`; or `stop`, to wait for one |

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, thread};

use rustix::net::sockopt;
use rustix::process::{DumpableBehavior, Signal, kill_current_process_group, set_dumpable_behavior, setpgid};
use sidelane::direct::{Event, Stack};

fn die(deed: &str, death: &str, mut write: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
    let words: Vec<u8> = (0..400_000).map(|at| (at % 251) as u8).collect();
    let (len, each) = match deed {
        "messages" => (500, 100),
        "trickle" => (words.len(), 100),
        "backlog" => (words.len(), words.len()),
        _ => (0, 1),
    };
    for message in words[..len].chunks(each) {
        assert_eq!(write(message)?, each);
    }
    // A terminal signals the whole group.
    kill_current_process_group(match death {
        "kill" => Signal::KILL,
        "stop" => Signal::STOP,
        "interrupt" => Signal::INT,
        "terminate" => Signal::TERM,
        "abort" => process::abort(),
        _ => return Err(Command::new("/bin/true").exec()),
    })?;
    loop {
        thread::park();
    }
}

fn converse(mut stream: impl Read + Write, deed: &str, death: &str) -> io::Result<()> {
    let mut byte = [0];
    while stream.read_exact(&mut byte).map(|()| byte != *b".")? {
        stream.write_all(&byte)?;
    }
    die(deed, death, |bytes| stream.write(bytes))
}

fn main() -> io::Result<()> {
    let [_, level, port, deed, death] = <[String; 5]>::try_from(Vec::from_iter(env::args())).expect("four arguments");
    setpgid(None, None)?;
    // SAFETY: the default action needs no handler. Whoever started the suite may have had the signal ignored.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
    if death == "abort" {
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port.parse().expect("a port")))?;
    sockopt::set_socket_send_buffer_size_force(&listener, 1 << 20)?;
    sockopt::set_socket_linger(&listener, (deed == "linger").then_some(Duration::ZERO))?;
    let stream = listener.accept()?.0;
    match level.as_str() {
        "std" => converse(stream, &deed, &death),
        "net" => converse(sidelane::net::TcpStream::from(stream), &deed, &death),
        interface => {
            let mut stack = Stack::open(interface)?;
            stack.adopt(stream)?;
            loop {
                stack.wait(Duration::from_secs(1));
                stack.poll(|sockets, event| match event {
                    Event::Data { stream, bytes: b"." } => die(&deed, &death, |bytes| sockets.send(stream, bytes)),
                    Event::Data { stream, bytes } => sockets.send(stream, bytes).map(drop),
                    event => Err(io::Error::other(format!("{event:?}"))),
                })?;
            }
        }
    }
}
