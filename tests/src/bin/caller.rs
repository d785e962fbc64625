//! A client of an echo server that does as each line of its input says: `caller ADDRESS`.
//!
//! It answers each with its number and the outcome.
//!
//! | line | it |
//! |---|---|
//! | `chat` | exchanges 200 single bytes |
//! | `stream` | has 3 MB echoed, both ways at once, and checks them |
//! | `flood` | does so until the connection ends |
//! | `send`, `check` | writes 60,000 bytes; reads them back |
//! | `fill` | writes until the connection stays full, and tells how much that was |
//! | `dot`, `finish` | writes a full stop; ends its half |
//! | `rest` | reads to the end, and tells how many of the bytes were those of `last-words`, and how it ended |
//! | `spawn` | runs a program that inherits the socket |

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;
use std::time::Duration;

use sidelane_tests::{duplex, random_bytes};
use socket2::SockRef;

fn obey(mut stream: &TcpStream, order: &str) -> io::Result<usize> {
    let (batch, mut bytes) = (random_bytes(60_000), Vec::new());
    match order {
        "chat" => (0..200).try_for_each(|_| stream.write_all(b"x").and_then(|()| stream.read_exact(&mut [0])))?,
        "stream" => drop(duplex(stream, 30_000, |read| read < 3_000_000)?),
        "flood" => drop(duplex(stream, 30_000, |_| true)?),
        "send" => stream.write_all(&batch)?,
        "check" => {
            stream.take(batch.len() as u64).read_to_end(&mut bytes)?;
            assert!(bytes == batch, "{} other bytes came back", bytes.len());
        }
        "fill" => {
            let (whole, mut written) = (Vec::from_iter((0..32 << 20).map(|at| (at % 251) as u8)), 0);
            stream.set_write_timeout(Some(Duration::from_millis(100)))?;
            while let Ok(len) = stream.write(&whole[written..]) {
                written += len;
            }
            return Ok(written);
        }
        "finish" => stream.shutdown(Shutdown::Write)?,
        "dot" => stream.write_all(b".")?,
        "rest" => {
            stream.read_to_end(&mut bytes)?;
            assert!(bytes.iter().enumerate().all(|(at, byte)| usize::from(*byte) == at % 251), "wrong bytes came");
        }
        "spawn" => {
            SockRef::from(stream).set_cloexec(false)?;
            Command::new("/bin/true").status()?;
        }
        _ => panic!("no such order: {order}"),
    }
    Ok(bytes.len())
}

fn main() -> io::Result<()> {
    let stream = TcpStream::connect(std::env::args().nth(1).expect("an address"))?;
    stream.set_nodelay(true)?;
    for (number, order) in io::stdin().lines().enumerate() {
        println!("{number}: {:?}.", obey(&stream, &order?).map_err(|error| error.kind()));
    }
    Ok(())
}
