//! What only our side of tokio and mio has to get right: spinning, sleeping, and sharing a thread.

use std::io::{Read, Write};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, thread};

use sidelane::net::{Datagram, SocketBuilder};
use sidelane::tokio::net::{TcpStream, UdpSocket};
use sidelane::{Config, Mode, Profile, Reason};
use sidelane_testbed::{PATIENCE, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};

use crate::Case;
use crate::native::reason;
use crate::peer::{ECHO, rounds};

pub const BYPASSED: &[Case] = cases! {
    an_endless_spin_starves_nothing
    an_idle_runtime_sleeps_and_a_frame_wakes_it
    a_runtime_sleeps_on_af_xdp_rings_too
    a_runtime_that_never_spins_misses_no_frame
    a_waiting_task_follows_its_socket_to_the_kernel_and_back
    a_blocked_worker_leaves_the_lanes_to_another
    a_socket_fails_once_its_runtime_has_gone
    mios_own_poll_keeps_a_socket_in_the_kernel
};

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn two_workers() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

async fn chatted() -> TcpStream {
    let mut stream = TcpStream::connect_with(&SocketBuilder::new().nodelay(true), ECHO).await.unwrap();
    stream.accelerate().unwrap();
    for round in rounds() {
        stream.write_u64(round).await.unwrap();
        assert_eq!(stream.read_u64().await.unwrap(), round);
    }
    stream
}

fn an_endless_spin_starves_nothing() {
    Config::new().spin(Duration::MAX).start().unwrap();
    let others = || async {
        tokio::time::sleep(Duration::from_millis(5)).await;
        tokio::task::spawn_blocking(|| thread::sleep(Duration::from_millis(5))).await.unwrap();
        let (mut near, mut far) = tokio::net::UnixStream::pair().unwrap();
        let heard = tokio::spawn(async move { far.read_u8().await.unwrap() });
        tokio::task::yield_now().await;
        near.write_u8(7).await.unwrap();
        heard.await.unwrap()
    };
    for runtime in [one_thread(), two_workers()] {
        runtime.block_on(async {
            let mut stream = chatted().await;
            let mut tick = std::pin::pin!(tokio::time::sleep(Duration::from_millis(5)));
            loop {
                tokio::select! {
                    biased;
                    () = &mut tick => break,
                    () = std::future::ready(()) => stream.write_u8(1).await.and(stream.read_u8().await).map(drop).unwrap(),
                }
            }
            // In the task that waits for the lane, beside that task, and beside one that always has something to read.
            tokio::select! {
                biased;
                read = stream.read_u8() => panic!("{read:?}"),
                heard = others() => assert_eq!(heard, 7),
            }
            let (mut reader, mut writer) = stream.into_split();
            tokio::spawn(async move { while reader.read_u8().await.is_ok() {} });
            assert_eq!(others().await, 7);
            tokio::spawn(async move { while writer.write_u8(0).await.is_ok() {} });
            assert_eq!(others().await, 7);
        });
    }
}

/// How long the threads of this process have run, in nanoseconds, but for the caller and sidelane's own.
fn time_run_by_others() -> u64 {
    let (own, threads) =
        (rustix::thread::gettid().as_raw_nonzero().to_string(), fs::read_dir("/proc/self/task").unwrap());
    let read = |thread: &fs::DirEntry, file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
    let others = threads.flatten().filter(|thread| thread.file_name() != *own && read(thread, "comm") != "sidelane\n");
    others.filter_map(|thread| read(&thread, "schedstat").split(' ').next()?.parse::<u64>().ok()).sum()
}

fn sleeps_and_wakes(runtime: Runtime, mode: Mode) {
    let stream = Arc::new(runtime.block_on(chatted()));
    let writer = stream.clone();
    let observer = thread::spawn(move || {
        let is_still = || {
            let before = time_run_by_others();
            thread::sleep(Duration::from_millis(100));
            before > 0 && time_run_by_others() == before
        };
        let has_slept = eventually(PATIENCE, is_still);
        writer.try_write(b"x").unwrap();
        has_slept
    });
    assert_eq!(runtime.block_on(stream.peek(&mut [0; 8])).unwrap(), 1);
    assert!(observer.join().unwrap(), "it never slept");
    assert_eq!(stream.acceleration().unwrap(), mode);
}

fn an_idle_runtime_sleeps_and_a_frame_wakes_it() {
    sleeps_and_wakes(one_thread(), Mode::Tc);
    sleeps_and_wakes(two_workers(), Mode::Tc);
}

fn a_runtime_sleeps_on_af_xdp_rings_too() {
    Config::new().mode(Mode::Copy).interface("client0").start().unwrap();
    sleeps_and_wakes(one_thread(), Mode::Copy);
}

fn a_runtime_that_never_spins_misses_no_frame() {
    Config::new().profile(Profile::Latency).spin(Duration::ZERO).start().unwrap();
    for runtime in [one_thread(), two_workers()] {
        runtime.block_on(async {
            let socket = UdpSocket::try_from(SocketBuilder::new().bind_udp("0.0.0.0:0").unwrap()).unwrap();
            let streams = [(); 3].map(|()| tokio::spawn(chatted()));
            let mut room = vec![Datagram::with_capacity(1); 4];
            for round in rounds() {
                let (mark, mut count) = ([round as u8], 0);
                assert_eq!(socket.send_batch(&[(&mark[..], Some(ECHO)); 3]).await.unwrap(), 3);
                while count < 3 {
                    count += socket.recv_batch(&mut room[count..]).await.unwrap();
                }
                assert!(count == 3 && room[..3].iter().all(|datagram| datagram.payload() == mark));
            }
            for stream in streams {
                stream.await.unwrap().acceleration().unwrap();
            }
        });
    }
}

fn a_waiting_task_follows_its_socket_to_the_kernel_and_back() {
    let runtime = one_thread();
    let (mut reader, writer) = runtime.block_on(chatted()).into_split();
    let (tell, told) = mpsc::channel();
    let switcher = thread::spawn(move || {
        for round in 0..100 {
            let stream = writer.as_ref();
            match round % 2 {
                0 => stream.with_fd(|fd| rustix::io::write(fd, &[round]).unwrap()),
                _ => stream.try_write(&[round]).unwrap(),
            };
            assert_eq!(told.recv_timeout(PATIENCE), Ok(round));
        }
        writer.as_ref().accelerate().unwrap();
    });
    runtime.block_on(async {
        while let Ok(round) = reader.read_u8().await {
            tell.send(round).unwrap();
        }
        switcher.join().unwrap();
        chatted().await;
    });
}

fn a_blocked_worker_leaves_the_lanes_to_another() {
    let (runtime, (blocks, is_blocked), (release, is_released)) = (two_workers(), mpsc::channel(), mpsc::channel());
    let blocker = runtime.spawn(async move {
        let _stream = chatted().await;
        blocks.send(()).unwrap();
        is_released.recv().unwrap()
    });
    is_blocked.recv().unwrap();
    let other = runtime.spawn(chatted());
    // Tokio itself looks at no descriptor until the worker that is left has been woken once.
    let has_chatted = eventually(PATIENCE, || runtime.block_on(runtime.spawn(async {})).is_ok() && other.is_finished());
    release.send(has_chatted).unwrap();
    assert!(runtime.block_on(blocker).unwrap() && runtime.block_on(other).is_ok());
}

fn a_socket_fails_once_its_runtime_has_gone() {
    let (first, second) = (one_thread(), one_thread());
    let mut stream = first.block_on(chatted());
    let waiter = thread::spawn(move || second.block_on(stream.read_u8()).unwrap_err());
    thread::sleep(Duration::from_millis(50));
    drop(first);
    assert!(waiter.join().unwrap().to_string().contains("has shut down"));
}

fn mios_own_poll_keeps_a_socket_in_the_kernel() {
    let (mut poll, mut events) = (mio::Poll::new().unwrap(), mio::Events::with_capacity(1));
    let stream = sidelane::net::TcpStream::connect(ECHO).unwrap();
    crate::peer::chat(&stream);
    let mut stream = sidelane::mio::net::TcpStream::from(stream);
    poll.registry().register(&mut stream, mio::Token(1), mio::Interest::READABLE).unwrap();
    stream.write_all(b"x").and_then(|()| poll.poll(&mut events, Some(PATIENCE))).unwrap();
    assert!(!events.is_empty() && stream.read(&mut [0; 8]).unwrap() == 1);
    assert_eq!(reason(stream.acceleration()), Some(Reason::DescriptorTaken));
}
