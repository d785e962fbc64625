//! A UDP socket that does as each line of its input says, and answers as `caller` does: `talker PORT [shared]`.
//!
//! | line | it |
//! |---|---|
//! | `send ADDRESS COUNT` | sends so many datagrams, which it numbers for each address |
//! | `take COUNT` | reads so many, and tells their senders' ports, each with the length of its run |
//! | `rest` | the same for all that wait |
//! | `leave` | sets an option that only the kernel serves |

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use socket2::{Domain, SockRef, Socket, Type};

struct Talker {
    socket: UdpSocket,
    /// The next number to and from each peer. A newcomer may start anywhere.
    sent: HashMap<SocketAddr, u32>,
    taken: HashMap<SocketAddr, u32>,
}

impl Talker {
    fn obey(&mut self, order: &str) -> io::Result<Vec<(u16, usize)>> {
        match order.split(' ').collect::<Vec<_>>()[..] {
            ["send", to, count] => {
                let (to, count) = (to.parse().unwrap(), count.parse::<u32>().unwrap());
                let next = self.sent.entry(to).or_default();
                (*next..*next + count).try_for_each(|it| self.socket.send_to(&it.to_be_bytes(), to).map(drop))?;
                *next += count;
            }
            ["take", count] => return self.take(count.parse().unwrap(), false),
            ["rest"] => return self.take(usize::MAX, true),
            ["leave"] => SockRef::from(&self.socket).set_freebind_v4(true)?,
            _ => panic!("no such order: {order}"),
        }
        Ok(Vec::new())
    }

    fn take(&mut self, count: usize, stops_when_empty: bool) -> io::Result<Vec<(u16, usize)>> {
        self.socket.set_nonblocking(stops_when_empty)?;
        let (mut ports, mut number) = (Vec::new(), [0; 4]);
        while ports.len() < count {
            let from = match self.socket.recv_from(&mut number) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                outcome => outcome?.1,
            };
            let number = u32::from_be_bytes(number);
            assert_eq!(self.taken.insert(from, number + 1).unwrap_or(number), number, "from {from}");
            ports.push(from.port());
        }
        Ok(ports.chunk_by(u16::eq).map(|run| (run[0], run.len())).collect())
    }
}

fn main() -> io::Result<()> {
    let port: u16 = std::env::args().nth(1).and_then(|port| port.parse().ok()).expect("a port");
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.set_reuse_address(std::env::args().nth(2).is_some())?;
    socket.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into())?;
    let mut talker = Talker { socket: socket.into(), sent: HashMap::new(), taken: HashMap::new() };
    for (number, order) in io::stdin().lines().enumerate() {
        println!("{number}: {:?}.", talker.obey(&order?).map_err(|error| error.kind()));
    }
    Ok(())
}
