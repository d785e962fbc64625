// The body that runs on both `mio` and `sidelane::mio`. What it prints must be the same.

use std::io::{self, Read, Write};
use std::time::Duration;

use crate::kind_alone;
use crate::peer::{CALL_BACK, CLOSED, ECHO, rounds};

pub const CASES: &[crate::Case] = cases!(mio_reports_edges_of_sockets_and_other_sources);

const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// The next events, each as its token and its flags.
fn next(poll: &mut Poll, timeout: Duration) -> io::Result<Vec<(usize, String)>> {
    let mut events = Events::with_capacity(8);
    poll.poll(&mut events, Some(timeout))?;
    let describe = |event: &event::Event| {
        let flags = [event.is_readable(), event.is_writable(), event.is_error(), event.is_read_closed()];
        let names = flags.into_iter().zip("rwec".chars()).filter_map(|(is_set, name)| is_set.then_some(name));
        (event.token().0, names.collect())
    };
    Ok(events.iter().map(describe).collect())
}

/// Polls until `call` no longer would block.
fn finish<T>(poll: &mut Poll, mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                assert!(!next(poll, sidelane_testbed::PATIENCE)?.is_empty(), "no event came");
            }
            outcome => return outcome,
        }
    }
}

fn chat(poll: &mut Poll, mut stream: &net::TcpStream) {
    for round in rounds() {
        let mut answer = [0; 8];
        stream.write_all(&round.to_be_bytes()).unwrap();
        assert_eq!((finish(poll, || stream.read(&mut answer)).unwrap(), u64::from_be_bytes(answer)), (8, round));
    }
    in_lane!(stream).unwrap();
    next(poll, Duration::ZERO).unwrap();
}

fn mio_reports_edges_of_sockets_and_other_sources() {
    let (poll, long, none) = (&mut Poll::new().unwrap(), sidelane_testbed::PATIENCE, Duration::ZERO);
    let registry = poll.registry().try_clone().unwrap();
    let mut refused = net::TcpStream::connect(CLOSED).unwrap();
    show!(registry.register(&mut refused, Token(0), BOTH), next(poll, long));
    println!("{:?}", refused.take_error().unwrap().map(|error| error.kind()));

    let mut stream = net::TcpStream::connect(ECHO).unwrap();
    show!(registry.register(&mut stream, Token(1), BOTH), next(poll, long), stream.peer_addr());
    show!(kind_alone(registry.register(&mut stream, Token(1), BOTH)));
    show!(registry.reregister(&mut stream, Token(2), Interest::READABLE));
    chat(poll, &stream);
    show!(stream.write(b"a"), next(poll, long), next(poll, none), stream.write(b"b"), next(poll, long));
    show!(registry.reregister(&mut stream, Token(3), BOTH), next(poll, none), stream.read(&mut [0; 8]));
    show!(registry.deregister(&mut stream), kind_alone(registry.deregister(&mut stream)), next(poll, none));
    show!(poll.registry().register(&mut stream, Token(4), Interest::READABLE));

    let (waker, (mut sender, mut receiver)) = (Waker::new(&registry, Token(5)).unwrap(), unix::pipe::new().unwrap());
    show!(std::thread::spawn(move || waker.wake().map(|()| std::mem::forget(waker))).join().unwrap(), next(poll, long));
    show!(registry.register(&mut receiver, Token(6), Interest::READABLE), sender.write(b"p"), next(poll, long));

    let mut listener = net::TcpListener::bind("0.0.0.0:4000".parse().unwrap()).unwrap();
    show!(registry.register(&mut listener, Token(7), Interest::READABLE), listener.accept().map(drop));
    std::net::TcpStream::connect(CALL_BACK).unwrap().write_all(&4000_u16.to_be_bytes()).unwrap();
    show!(next(poll, long));
    let (mut accepted, _) = listener.accept().unwrap();
    show!(accepted.read(&mut [0]), registry.register(&mut accepted, Token(8), Interest::READABLE));
    chat(poll, &accepted);

    let mut socket = net::UdpSocket::bind("0.0.0.0:0".parse().unwrap()).unwrap();
    show!(registry.register(&mut socket, Token(9), Interest::READABLE), socket.recv(&mut [0]));
    for round in rounds() {
        socket.send_to(&[round as u8], ECHO).unwrap();
        let mut mark = [0];
        assert_eq!((finish(poll, || socket.recv_from(&mut mark)).unwrap(), mark), ((1, ECHO), [round as u8]));
    }
    in_lane!(socket).and(in_lane!(stream)).unwrap();
    show!(registry.deregister(&mut socket), stream.shutdown(std::net::Shutdown::Write), next(poll, long));
}
