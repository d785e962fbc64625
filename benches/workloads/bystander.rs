//! What attaching costs a plain program. That is less than the machine's noise, so two links take short turns.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use sidelane_benches::median;
use sidelane_flow::Mode;
use sidelane_testbed::{Network, patient};

use crate::rig::{KERNEL, Rig, Setup};
use crate::row::Turn;

const SLICE: Duration = Duration::from_millis(15);
const PAIRS: usize = 301;
const BULK: usize = 128 << 10;

/// The rates on a link whose server and client are attached in the `modes` given, as a share of those on a plain one.
pub fn turn(setup: &'static Setup, modes: &[Mode]) -> Turn {
    let [plain, attached] = [(); 2].map(|()| Rig::new(setup, KERNEL));
    let hosts = [&attached.network.server, &attached.network.client];
    let _holders: Vec<_> = hosts.into_iter().zip(modes).map(|(host, mode)| attached.attach(host, *mode)).collect();
    let links = [&plain.network, &attached.network];
    let figure = |(heading, len)| (heading, 100.0 * ratio(links, len));
    let (figures, bypassed) = attached.share_during(|| [("% of bulk", BULK), ("% of exchanges", 32)].map(figure));
    Turn { figures: figures.into(), bypassed }
}

/// The median ratio of the second link's rate to the first's, with messages of `len` bytes. All but bulk are echoed.
fn ratio(links: [&Network; 2], len: usize) -> f64 {
    thread::scope(|scope| {
        let streams = links.map(|link| connect(scope, link, len != BULK));
        let mut message = vec![0; len];
        let mut pair = |number: usize| {
            let mut rates = [0.0; 2];
            for index in [number % 2, 1 - number % 2] {
                rates[index] = rate(&streams[index], &mut message).expect("the server answers");
            }
            rates[1] / rates[0]
        };
        links[0].client.run_pinned(|| median((0..PAIRS).map(&mut pair))).expect("there are pairs")
    })
}

/// A connection to a server of its own, which ends with it.
fn connect<'a>(scope: &'a Scope<'a, '_>, link: &'a Network, echoes: bool) -> TcpStream {
    let listener = link.server.run(|| TcpListener::bind(link.server.address(0))).expect("listening");
    let stream = link.client.run(|| TcpStream::connect(listener.local_addr()?)).expect("connecting");
    let serve = move || -> io::Result<()> {
        let (mut accepted, mut buffer) = (patient(listener.accept()?.0), vec![0; BULK]);
        while let len @ 1.. = accepted.read(&mut buffer)? {
            if echoes {
                accepted.write_all(&buffer[..len])?;
            }
        }
        Ok(())
    };
    scope.spawn(|| link.server.run_pinned(serve).expect("serving"));
    patient(stream)
}

fn rate(mut stream: &TcpStream, message: &mut [u8]) -> io::Result<f64> {
    let (start, mut count) = (Instant::now(), 0.0);
    while start.elapsed() < SLICE {
        stream.write_all(message)?;
        if message.len() != BULK {
            stream.read_exact(message)?;
        }
        count += 1.0;
    }
    Ok(count / start.elapsed().as_secs_f64())
}
