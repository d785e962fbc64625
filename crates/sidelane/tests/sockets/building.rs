//! The builder, the options, batches, and lending the descriptor. socket2 tells what the kernel has.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use sidelane::net::{Datagram, SocketBuilder, TcpStream, UdpSocket};
use sidelane::{Events, Interest, Poller, Reason};
use sidelane_testbed::{PATIENCE, eventually};
use socket2::SockRef;

use crate::Case;
use crate::native::{ready, reason};
use crate::peer::{CALL_BACK, CLOSED, ECHO, ECHO_V6, chat, pattern, rounds};

pub const BYPASSED: &[Case] = cases! {
    a_builder_sets_binds_and_connects_without_blocking
    listeners_share_a_port_and_pass_their_options_on
    batches_keep_order_bounds_and_senders
    a_descriptor_is_lent_and_taken_back
};

const SECOND: Duration = Duration::from_secs(1);

fn any(port: u16) -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, port).into()
}

fn a_builder_sets_binds_and_connects_without_blocking() {
    let options = SocketBuilder::new().nodelay(true).ttl(9).tos(0x20).recv_buffer_size(50_000).linger(3 * SECOND);
    let options = options.keepalive(20 * SECOND, 5 * SECOND, 4).user_timeout(7 * SECOND).only_v6(true);
    let poller = Poller::new().unwrap();
    let [stream, refused] = [(4000, ECHO), (4001, CLOSED)].map(|(port, remote)| {
        let stream = options.clone().local_addr(any(port)).nonblocking(true).connect(remote).unwrap();
        poller.add(&stream, 0, Interest::Write).unwrap();
        assert!(ready(&poller, PATIENCE)[0].2);
        poller.remove(&stream).map(|()| stream).unwrap()
    });
    assert_eq!(refused.take_error().unwrap().unwrap().kind(), ErrorKind::ConnectionRefused);
    stream.acceleration().unwrap();
    assert_eq!((&stream).read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    stream.set_nonblocking(false).unwrap();
    chat(&stream);
    assert_eq!((stream.local_addr().unwrap().port(), stream.linger().unwrap()), (4000, Some(3 * SECOND)));
    assert_eq!([stream.ttl(), stream.tos_v4(), stream.recv_buffer_size()].map(Result::unwrap), [9, 0x20, 100_000]);
    assert_eq!([stream.nodelay(), stream.keepalive(), stream.reuseport()].map(Result::unwrap), [true, true, false]);
    assert_eq!(stream.option(libc::IPPROTO_TCP, libc::TCP_KEEPCNT).unwrap(), 4);
    stream.acceleration().unwrap();
    stream.with_fd(|fd| {
        let kernels = SockRef::from(&fd);
        assert_eq!(kernels.tcp_keepalive_time().unwrap(), 20 * SECOND);
        assert_eq!(kernels.tcp_keepalive_interval().unwrap(), 5 * SECOND);
        assert_eq!(kernels.tcp_user_timeout().unwrap(), Some(7 * SECOND));
    });

    let stream = options.clone().connect_timeout(PATIENCE).connect(ECHO_V6).unwrap();
    chat(&stream);
    stream.acceleration().unwrap();
    assert_eq!([stream.unicast_hops_v6(), stream.tclass_v6()].map(Result::unwrap), [9, 0x20]);
    assert_eq!((stream.only_v6().unwrap(), stream.device().unwrap()), (true, None));
    let kept = SocketBuilder::new().device("client0").connect(ECHO).unwrap();
    assert_eq!(kept.device().unwrap(), Some(b"client0".into()));

    let errors = [
        options.bind_udp(any(0)).map(drop),
        SocketBuilder::new().device("eth9").connect(ECHO).map(drop),
        SocketBuilder::new().keepalive(Duration::ZERO, SECOND, 1).connect(ECHO).map(drop),
        SocketBuilder::new().local_addr(any(0)).connect(ECHO_V6).map(drop),
        SocketBuilder::new().connect_timeout(Duration::ZERO).connect(ECHO).map(drop),
    ];
    for (error, word) in errors.into_iter().zip(["TCP_NODELAY", "SO_BINDTODEVICE", "TCP_KEEPIDLE", "family", "timeout"])
    {
        assert!(error.as_ref().unwrap_err().to_string().contains(word), "{error:?}");
    }
}

fn listeners_share_a_port_and_pass_their_options_on() {
    let options = SocketBuilder::new().reuseport(true).nodelay(true).backlog(8);
    let listeners = [(); 2].map(|()| options.listen(any(4000)).unwrap());
    assert_eq!(SocketBuilder::new().listen(any(4000)).unwrap_err().kind(), ErrorKind::AddrInUse);
    let unusual =
        SocketBuilder::new().option(libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, 9000).listen(any(4001)).unwrap();
    let (poller, mut events) = (Poller::new().unwrap(), Events::with_capacity(1));
    (0..2).for_each(|key| poller.add(&listeners[key], key, Interest::Read).unwrap());
    let call_back =
        |port: u16| std::net::TcpStream::connect(CALL_BACK).unwrap().write_all(&port.to_be_bytes()).unwrap();
    call_back(4000);
    poller.wait(&mut events, Some(PATIENCE)).unwrap();
    let (stream, _) = listeners[events.iter().next().unwrap().key()].accept().unwrap();
    chat(&stream);
    assert!(stream.nodelay().unwrap() && stream.acceleration().is_ok());
    call_back(4001);
    assert_eq!(reason(unusual.accept().unwrap().0.accelerate()), Some(Reason::UnusualOption));
}

fn batches_keep_order_bounds_and_senders() {
    let socket = SocketBuilder::new().timestamps(true).bind_udp(any(0)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let (payloads, mut room) = ([0, 1, 100, 101, 7].map(pattern), vec![Datagram::with_capacity(100); 8]);
    let batch = payloads.each_ref().map(|payload| (&payload[..], Some(ECHO)));
    // The first rounds are the kernel's.
    for _ in rounds().take(200) {
        let mut count = 0;
        assert_eq!(socket.send_batch(&batch).unwrap(), 5);
        while count < 5 {
            count += socket.recv_batch(&mut room[count..]).unwrap();
        }
        for (datagram, sent) in room.iter().zip(&payloads) {
            assert_eq!((datagram.payload(), datagram.is_truncated()), (&sent[..sent.len().min(100)], sent.len() > 100));
            assert!(count == 5 && datagram.sender() == ECHO && datagram.timestamp().is_some());
        }
    }
    socket.acceleration().unwrap();
    assert_eq!([socket.send_batch(&[]), socket.recv_batch(&mut [])].map(Result::unwrap), [0, 0]);
    // What precedes a failure is sent, and the failure is the next call's.
    let faulty = [batch[1], (b"to whom?", None), batch[2]];
    assert_eq!([socket.send_batch(&faulty), socket.recv_batch(&mut room)].map(Result::unwrap), [1, 1]);
    assert_eq!(socket.send_batch(&faulty[1..]).unwrap_err().raw_os_error(), Some(libc::EDESTADDRREQ));
    socket.set_nonblocking(true).unwrap();
    assert_eq!(socket.recv_batch(&mut room).unwrap_err().kind(), ErrorKind::WouldBlock);
}

fn a_descriptor_is_lent_and_taken_back() {
    let (mut stream, mut word) = (TcpStream::connect(ECHO).unwrap(), [0; 6]);
    let clone = stream.try_clone().unwrap();
    stream.accelerate().unwrap();
    stream.write_all(b"before").and_then(|()| stream.peek(&mut word)).unwrap();
    stream.with_fd(|fd| {
        SockRef::from(&fd).set_tos_v4(0x20).and(SockRef::from(&fd).set_nonblocking(true)).unwrap();
        assert_eq!(rustix::io::read(fd, &mut word[..2]), Ok(2));
    });
    assert!(stream.acceleration().is_ok() && stream.tos_v4().unwrap() == 0x20);
    assert_eq!((stream.read(&mut word[2..]).unwrap(), &word), (4, b"before"));
    assert_eq!(stream.read(&mut word).unwrap_err().kind(), ErrorKind::WouldBlock);
    stream.set_nonblocking(false).unwrap();
    chat(&stream);

    let duplicate = stream.with_fd(|fd| fd.try_clone_to_owned().unwrap());
    assert_eq!([stream.acceleration(), clone.accelerate()].map(reason), [Some(Reason::DescriptorTaken); 2]);
    drop(duplicate);
    stream.accelerate().unwrap();
    rustix::io::write(stream.as_fd(), b"unseen").unwrap();
    assert!(stream.acceleration().unwrap_err().to_string().contains("with_fd"));
    stream.accelerate().unwrap();
    stream.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"unseen");
    chat(&clone);

    for (name, value) in [(libc::TCP_CONGESTION, *b"reno"), (libc::TCP_THIN_LINEAR_TIMEOUTS, 1i32.to_ne_bytes())] {
        let stream = TcpStream::connect(ECHO).unwrap();
        stream.accelerate().unwrap();
        // SAFETY: the kernel reads four bytes.
        let set = |fd: RawFd| unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, name, value.as_ptr().cast(), 4) };
        assert_eq!(stream.with_fd(|fd| set(fd.as_raw_fd())), 0);
        assert_eq!(reason(stream.accelerate()), Some(Reason::UnusualOption));
    }

    let socket = UdpSocket::bind(any(0)).unwrap();
    let exchange = || socket.send(b"x").and_then(|_| socket.recv(&mut [0])).is_ok();
    let comes_back = || eventually(PATIENCE, || exchange() && socket.acceleration().is_ok());
    socket.with_fd(|fd| rustix::net::connect(fd, &ECHO)).unwrap();
    assert!(comes_back() && socket.with_fd(|_| exchange()) && comes_back());
    socket.as_raw_fd();
    assert!(exchange() && reason(socket.acceleration()) == Some(Reason::DescriptorTaken));
    assert!(socket.accelerate().is_ok() && comes_back() && rounds().all(|_| exchange()));
}
