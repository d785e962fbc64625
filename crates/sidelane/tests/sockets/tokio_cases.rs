// The body that runs on both `tokio::net` and `sidelane::tokio::net`. What it prints must be the same.

use std::future::poll_fn;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::kind_alone;
use crate::peer::{CALL_BACK, CLOSED, ECHO, ECHO_V6, RESET, pattern, rounds};

const MOMENT: Duration = Duration::from_millis(30);

/// Each case runs as the main future of one thread, as a task there, and as a task of two workers.
macro_rules! on_each_runtime {
    ($($name:ident)*) => {
        &[$((concat!("tokio_", stringify!($name)), || {
            let [alone, workers] = runtimes();
            alone.block_on($name());
            alone.block_on(alone.spawn($name())).unwrap();
            workers.block_on(workers.spawn($name())).unwrap();
        })),*]
    };
}

pub const CASES: &[crate::Case] = on_each_runtime! {
    streams_have_readiness_options_and_halves
    cancelled_reads_and_full_buffers_lose_nothing
    connections_are_made_accepted_and_refused
    datagrams_reach_each_of_many_waiters
};

fn runtimes() -> [Runtime; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.worker_threads(2).enable_all().build().unwrap())
}

async fn chat(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    for round in rounds() {
        stream.write_u64(round).await.unwrap();
        assert_eq!(stream.read_u64().await.unwrap(), round);
    }
}

async fn chatted(address: SocketAddr) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    chat(&mut stream).await;
    in_lane!(stream).unwrap();
    stream
}

async fn briefly<T>(wait: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(MOMENT, wait).await?
}

async fn streams_have_readiness_options_and_halves() {
    let (mut stream, mut buffer) = (chatted(ECHO).await, [0; 16]);
    // An event of the chat may still be on its way.
    sleep(MOMENT).await;
    show!(kind_alone(stream.try_read(&mut buffer)), briefly(stream.readable()).await);
    show!(briefly(stream.peek(&mut buffer)).await);
    show!(stream.ready(Interest::READABLE | Interest::WRITABLE).await, stream.peer_addr(), stream.take_error());
    show!(stream.try_write_vectored(&[IoSlice::new(b"one "), IoSlice::new(b"two")]), stream.readable().await);
    show!(stream.peek(&mut buffer).await, poll_fn(|cx| stream.poll_peek(cx, &mut ReadBuf::new(&mut [0; 2]))).await);
    let ((first, second), mut rest) = (buffer.split_at_mut(2), b"kept ".to_vec());
    show!(stream.try_read_vectored(&mut [IoSliceMut::new(first), IoSliceMut::new(&mut second[..2])]));
    show!(stream.try_read_buf(&mut rest), stream.try_io(Interest::READABLE, || Ok(1)));
    sleep(MOMENT).await;
    show!(kind_alone(stream.try_read(&mut [0])));
    show!(stream.try_io(Interest::READABLE, || Ok(2)), stream.async_io(Interest::WRITABLE, || Ok(3)).await);
    println!("{:?} {rest:?}", &buffer[..4]);
    show!(stream.nodelay(), stream.set_ttl(9), stream.ttl(), stream.linger(), stream.set_quickack(true));

    let (reader, writer) = stream.split();
    chat(tokio::io::join(reader, writer)).await;
    in_lane!(stream).unwrap();
    let ((reader, writer), (other, stranger)) = (stream.into_split(), chatted(ECHO_V6).await.into_split());
    let tcp::ReuniteError(reader, stranger) = reader.reunite(stranger).unwrap_err();
    let (mut reader, mut writer) = writer.reunite(reader).unwrap().into_split();
    writer.write_all(b"last").await.unwrap();
    drop(writer);
    show!(reader.read_to_end(&mut rest).await, reader.read(&mut buffer).await);
    while !reader.ready(Interest::READABLE).await.unwrap().is_read_closed() {}

    let mut stream = other.reunite(stranger).unwrap();
    show!(stream.write(b"for std").await, stream.peek(&mut buffer).await);
    let mut plain = stream.into_std().unwrap();
    show!(plain.read(&mut buffer[..4]));
    let mut stream = TcpStream::from_std(plain).unwrap();
    show!(stream.read(&mut buffer).await, stream.shutdown().await, stream.read(&mut buffer).await);
    show!(stream.write(b"late").await);
}

async fn cancelled_reads_and_full_buffers_lose_nothing() {
    let (mut reader, mut writer) = chatted(ECHO).await.into_split();
    let (sent, mut echoed) = (pattern(12_000_000), Vec::new());
    // With nobody reading, the echo stops and every buffer fills.
    let mut written = 0;
    while let Ok(len) = briefly(writer.write(&sent[written..written + 1000])).await {
        written += len;
        if written + 1000 > sent.len() {
            break;
        }
    }
    let rest = sent[written..].to_vec();
    let writing = tokio::spawn(async move { writer.write_all(&rest).await.map(|()| writer.forget()) });
    let (mut room, mut cancelled) = (vec![0; 30_000], 0);
    while echoed.len() < sent.len() || cancelled == 0 {
        tokio::select! {
            len = reader.read(&mut room) => echoed.extend_from_slice(&room[..len.unwrap()]),
            () = tokio::task::yield_now() => cancelled += 1,
        }
    }
    show!(writing.await.unwrap(), briefly(reader.read(&mut room)).await);
    assert!(echoed == sent, "the echo differs");
}

async fn connections_are_made_accepted_and_refused() {
    let nowhere: &[SocketAddr] = &[];
    show!(TcpStream::connect(CLOSED).await.map(drop), TcpStream::connect(nowhere).await.map(drop));
    show!(TcpStream::connect(&[CLOSED, ECHO][..]).await.unwrap().peer_addr());
    let listener = TcpListener::bind("0.0.0.0:4000").await.unwrap();
    show!(listener.local_addr(), TcpListener::bind("0.0.0.0:4000").await.map(drop), listener.ttl());
    show!(briefly(listener.accept()).await.map(drop));
    let mut chats = JoinSet::new();
    for is_polled in [false, true, false] {
        TcpStream::connect(CALL_BACK).await.unwrap().write_u16(4000).await.unwrap();
        let accepted = if is_polled { poll_fn(|cx| listener.poll_accept(cx)).await } else { listener.accept().await };
        let (mut stream, peer) = accepted.unwrap();
        println!("{}", peer.ip());
        chats.spawn(async move {
            chat(&mut stream).await;
            in_lane!(stream).unwrap();
        });
    }
    // This one stays in the kernel, beside those in the lane.
    let (local, accepted) = tokio::join!(TcpStream::connect("localhost:4000"), listener.accept());
    let (mut reader, mut writer) = accepted.unwrap().0.into_split();
    chats.spawn(async move { _ = tokio::io::copy(&mut reader, &mut writer).await.unwrap() });
    let mut local = local.unwrap();
    for round in 0..10 {
        show!(local.write_u8(round).await, local.read_u8().await);
    }
    drop(local);
    chats.join_all().await;

    let socket = TcpSocket::new_v4().unwrap();
    show!(socket.set_reuseaddr(true), socket.set_reuseport(true), socket.reuseport(), socket.set_keepalive(true));
    show!(socket.set_recv_buffer_size(50_000), socket.recv_buffer_size(), socket.set_tos_v4(8), socket.tos_v4());
    show!(socket.device(), socket.bind((Ipv4Addr::UNSPECIFIED, 4001).into()), socket.local_addr());
    let mut stream = socket.connect(RESET).await.unwrap();
    chat(&mut stream).await;
    in_lane!(stream).unwrap();
    show!(stream.local_addr(), stream.write(b"!").await, stream.read(&mut [0]).await, stream.read(&mut [0]).await);
    show!(stream.write(b"!").await, stream.shutdown().await);
}

async fn datagrams_reach_each_of_many_waiters() {
    let (socket, mut buffer) = (Arc::new(UdpSocket::bind("0.0.0.0:0").await.unwrap()), [0; 8]);
    for round in rounds() {
        socket.send_to(&round.to_be_bytes(), ECHO).await.unwrap();
        assert_eq!((socket.recv_from(&mut buffer).await.unwrap(), u64::from_be_bytes(buffer)), ((8, ECHO), round));
    }
    in_lane!(socket).unwrap();
    show!(kind_alone(socket.try_recv_from(&mut buffer)), briefly(socket.peek_sender()).await);
    show!(socket.send(b"to whom?").await);
    show!(socket.try_send_to(b"longer than the room", ECHO), socket.peek_sender().await, socket.try_peek(&mut [0; 4]));
    show!(socket.recv(&mut buffer).await, poll_fn(|cx| socket.poll_send_to(cx, b"", ECHO)).await);
    show!(poll_fn(|cx| socket.poll_recv_from(cx, &mut ReadBuf::new(&mut buffer))).await);
    let mut grown = Vec::with_capacity(8000);
    show!(socket.send_to(&pattern(5000), ECHO).await, socket.recv_buf_from(&mut grown).await);
    assert_eq!(grown, pattern(5000));

    let mut waiters = JoinSet::new();
    for socket in std::iter::repeat_n(socket.clone(), 8) {
        waiters.spawn(async move {
            let mut mark = [0];
            socket.recv(&mut mark).await.map(|_| mark[0]).unwrap()
        });
    }
    sleep(MOMENT).await;
    for mark in 0..8 {
        socket.send_to(&[mark], ECHO).await.unwrap();
    }
    let mut marks = waiters.join_all().await;
    marks.sort();
    println!("{marks:?}");
    show!(socket.set_broadcast(true), socket.broadcast(), socket.set_multicast_ttl_v4(3), socket.multicast_ttl_v4());
    show!(socket.connect(CLOSED).await, socket.peer_addr(), socket.send(b"anyone?").await, socket.recv(&mut [0]).await);
}
