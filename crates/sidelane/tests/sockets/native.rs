//! What `std::net` has no counterpart of.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use rustix::net::sockopt;
use rustix::thread::sched_getaffinity;
use sidelane::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use sidelane::{Config, Events, Interest, Mode, Poller, Profile, Reason};

use crate::Case;
use crate::peer::{CALL_BACK, ECHO, GROUP, RELAY, chat, rounds};

pub const NOBODY: u32 = 65534;

/// Most of their traffic must bypass the kernel.
pub const BYPASSED: &[Case] = cases! {
    a_poller_reports_lanes_and_other_descriptors
    a_poller_follows_changes_from_another_thread
    a_waker_ends_a_wait_once
    std_sockets_convert_both_ways
    acceleration_is_demanded_under_auto
    a_variable_overrides_the_code
    a_source_specific_group_is_joined_and_left
    timestamps_tell_the_arrival_and_not_the_read
    pinning_leaves_the_other_threads_free
};

/// Most of theirs must not.
pub const IN_KERNEL: &[Case] = cases! {
    without_privilege_the_error_has_the_remedy
    a_senders_group_options_reach_the_kernel
    a_bad_variable_is_named
    a_misspelt_variable_is_named_at_every_level
    an_unknown_interface_is_named
    transmit_timestamps_are_the_kernels
    an_excluded_interface_is_refused_at_every_level
    sockets_that_others_can_reach_stay_in_the_kernel
    handing_all_back_lasts
};

/// These run beside an agent that admits [`NOBODY`].
pub const ADMITTED: &[Case] = cases!(a_running_agent_serves_a_user);

/// These run under `sidelane run`, which accelerates their std sockets.
pub const PRELOADED: &[Case] = cases! {
    both_runtimes_work_side_by_side_and_across_a_fork
    the_shims_sockets_can_be_converted_and_polled
};

const _: fn() = || {
    fn as_in_std<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
    as_in_std::<(TcpListener, TcpStream, UdpSocket, Poller)>();
};

pub fn reason(outcome: Result<Mode, sidelane::Error>) -> Option<Reason> {
    outcome.unwrap_err().reason()
}

fn set_variable(name: &str, value: &str) {
    // SAFETY: the case has not started a second thread yet.
    unsafe { env::set_var(name, value) };
}

fn become_nobody() {
    // SAFETY: the call takes no pointers.
    assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
}

pub fn ready(poller: &Poller, timeout: Duration) -> Vec<(usize, bool, bool)> {
    let mut events = Events::with_capacity(8);
    poller.wait(&mut events, Some(timeout)).unwrap();
    events.iter().map(|event| (event.key(), event.is_readable(), event.is_writable())).collect()
}

fn a_source_specific_group_is_joined_and_left() {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    let interface = rustix::net::netdevice::name_to_index(std::net::UdpSocket::bind("0.0.0.0:0").unwrap(), "client0");
    socket.join_multicast_source(GROUP.into(), RELAY.ip(), interface.unwrap()).unwrap();
    assert!(sidelane_testbed::eventually(sidelane_testbed::PATIENCE, || socket.acceleration().is_ok()));
    for round in rounds() {
        let mut answer = [0; 8];
        socket.send_to(&round.to_be_bytes(), RELAY).unwrap();
        assert_eq!((socket.recv_from(&mut answer).unwrap(), u64::from_be_bytes(answer)), ((8, RELAY), round));
    }
    socket.leave_multicast_source(GROUP.into(), RELAY.ip(), interface.unwrap()).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    socket.send_to(b"unheard", RELAY).unwrap();
    assert_eq!(socket.recv(&mut [0; 8]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

fn a_senders_group_options_reach_the_kernel() {
    let stream = std::net::TcpStream::connect(ECHO).unwrap();
    let IpAddr::V4(address) = stream.local_addr().unwrap().ip() else { panic!("the echo server has IPv4") };
    let interface = rustix::net::netdevice::name_to_index(&stream, "client0").unwrap();
    let (v4, v6) = (UdpSocket::bind("0.0.0.0:0").unwrap(), UdpSocket::bind("[::]:0").unwrap());
    v4.set_multicast_if_v4(&address).and(v6.set_multicast_if_v6(interface)).and(v6.set_multicast_hops_v6(9)).unwrap();
    assert_eq!(sockopt::ip_multicast_if(&v4), Ok(address));
    assert_eq!(sockopt::ipv6_multicast_if(&v6), Ok(interface));
    assert_eq!(sockopt::ipv6_multicast_hops(&v6), Ok(9));
    chat(stream);
}

fn timestamps_tell_the_arrival_and_not_the_read() {
    const LATE: Duration = Duration::from_millis(300);
    let (mut stream, udp) = (TcpStream::connect(ECHO).unwrap(), UdpSocket::bind("0.0.0.0:0").unwrap());
    stream.set_timestamps(true).and(udp.set_timestamps(true)).and(udp.connect(ECHO)).unwrap();
    chat(&stream);
    assert!(udp.send(b"u").is_ok() && udp.recv_from_timestamped(&mut [0]).unwrap().2.is_some());

    let sent = SystemTime::now();
    stream.write_all(b"t").and(udp.send(b"u")).unwrap();
    thread::sleep(LATE);
    for time in [stream.read_timestamped(&mut [0]).unwrap().1, udp.recv_from_timestamped(&mut [0]).unwrap().2] {
        assert!(time.unwrap().duration_since(sent).unwrap() < LATE / 2);
    }
    assert!(stream.acceleration().is_ok() && udp.acceleration().is_ok());
}

fn transmit_timestamps_are_the_kernels() {
    let (stream, udp) = (TcpStream::connect(ECHO).unwrap(), UdpSocket::bind("0.0.0.0:0").unwrap());
    let flags = (libc::SOF_TIMESTAMPING_TX_HARDWARE | libc::SOF_TIMESTAMPING_RAW_HARDWARE) as i32;
    stream.set_option(libc::SOL_SOCKET, libc::SO_TIMESTAMPING, flags).unwrap();
    udp.set_option(libc::SOL_SOCKET, libc::SO_TIMESTAMPING, flags).unwrap();
    chat(&stream);
    udp.send_to(b"u", ECHO).unwrap();
    assert_eq!([stream.acceleration(), udp.acceleration()].map(reason), [Some(Reason::HardwareTimestamps); 2]);
}

fn an_excluded_interface_is_refused_at_every_level() {
    set_variable("SIDELANE_EXCLUDE_INTERFACE", "client0");
    let stream = TcpStream::connect(ECHO).unwrap();
    chat(&stream);
    assert_eq!(reason(stream.acceleration()), Some(Reason::InterfaceExcluded));
    let direct = sidelane::direct::Stack::open("client0").map(drop).unwrap_err();
    assert!(direct.to_string().contains(Reason::InterfaceExcluded.cause()), "{direct}");
}

fn a_poller_reports_lanes_and_other_descriptors() {
    let (poller, patience) = (Poller::new().unwrap(), Duration::from_secs(10));
    let streams: Vec<_> = (0..20).map(|_| TcpStream::connect(ECHO).unwrap()).collect();
    let (udp, listener) = (UdpSocket::bind("0.0.0.0:0").unwrap(), TcpListener::bind("0.0.0.0:4000").unwrap());
    let (mut pipe, mut pipe_end) = io::pipe().unwrap();
    streams.iter().enumerate().for_each(|(key, stream)| poller.add(stream, key, Interest::Read).unwrap());
    poller.add(&udp, 100, Interest::Read).unwrap();
    poller.add(&pipe.as_fd(), 101, Interest::Read).unwrap();
    poller.add(&listener, 102, Interest::Read).unwrap();
    assert_eq!(poller.add(&streams[0], 0, Interest::Read).unwrap_err().kind(), ErrorKind::AlreadyExists);
    for (_, (key, mut stream)) in rounds().zip(streams.iter().enumerate().cycle()) {
        stream.write_all(b"t").unwrap();
        assert_eq!([ready(&poller, patience), ready(&poller, Duration::ZERO)], [[(key, true, false)]; 2]);
        stream.read_exact(&mut [0]).unwrap();
        udp.send_to(b"u", ECHO).unwrap();
        assert_eq!(ready(&poller, patience), [(100, true, false)]);
        udp.recv(&mut [0]).unwrap();
    }
    pipe_end.write_all(b"p").unwrap();
    assert_eq!(ready(&poller, patience), [(101, true, false)]);
    pipe.read_exact(&mut [0]).unwrap();
    let started = Instant::now();
    assert_eq!(ready(&poller, Duration::from_millis(50)), []);
    assert!(started.elapsed() >= Duration::from_millis(50));
    TcpStream::connect(CALL_BACK).unwrap().write_all(&4000_u16.to_be_bytes()).unwrap();
    assert_eq!(ready(&poller, patience), [(102, true, false)]);
    assert!(streams.iter().all(|stream| stream.acceleration().is_ok()) && udp.acceleration().is_ok());
}

fn a_poller_follows_changes_from_another_thread() {
    let (poller, stream) = (Poller::new().unwrap(), TcpStream::connect(ECHO).unwrap());
    chat(&stream);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| ready(&poller, Duration::from_secs(10)));
        thread::sleep(Duration::from_millis(100));
        poller.add(&stream, 1, Interest::ReadOrWrite).unwrap();
        assert_eq!(waiter.join().unwrap(), [(1, false, true)]);
    });
    poller.modify(&stream, 2, Interest::Read).unwrap();
    assert_eq!(ready(&poller, Duration::ZERO), []);
    poller.remove(&stream).unwrap();
    assert_eq!(poller.remove(&stream).unwrap_err().kind(), ErrorKind::NotFound);
    poller.add(&stream, 3, Interest::Write).unwrap();
    assert_eq!(ready(&poller, Duration::ZERO), [(3, false, true)]);
    drop(stream);
    assert_eq!(ready(&poller, Duration::ZERO), []);
}

fn a_waker_ends_a_wait_once() {
    let (poller, stream) = (Poller::new().unwrap(), TcpStream::connect(ECHO).unwrap());
    let waker = poller.waker(7).unwrap();
    chat(&stream);
    // First the wait sleeps in the kernel, and then it spins on a lane.
    for _ in 0..2 {
        thread::scope(|scope| {
            let waiter = scope.spawn(|| ready(&poller, Duration::from_secs(30)));
            thread::sleep(Duration::from_millis(50));
            waker.clone().wake().unwrap();
            assert_eq!(waiter.join().unwrap(), [(7, true, false)]);
        });
        waker.wake().and(waker.wake()).unwrap();
        assert_eq!([(); 2].map(|()| ready(&poller, Duration::ZERO)), [vec![(7, true, false)], vec![]]);
        let _ = poller.add(&stream, 1, Interest::Read);
    }
    drop(poller);
    waker.wake().unwrap();
}

fn std_sockets_convert_both_ways() {
    let mut plain = std::net::TcpStream::connect(ECHO).unwrap();
    plain.write_all(b"before").unwrap();
    let (mut stream, mut word) = (TcpStream::from(plain), [0; 6]);
    assert_eq!(stream.accelerate().unwrap(), Mode::Tc);
    stream.read_exact(&mut word).unwrap();
    assert_eq!(&word, b"before");
    chat(&stream);
    stream.write_all(b"behind").unwrap();
    stream.peek(&mut word).unwrap();
    std::net::TcpStream::from(stream).read_exact(&mut word).unwrap();
    assert_eq!(&word, b"behind");

    let socket = UdpSocket::from(std::net::UdpSocket::bind("0.0.0.0:0").unwrap());
    let exchange = || socket.send_to(b"x", ECHO).and_then(|_| socket.recv(&mut [0])).is_ok();
    assert!(sidelane_testbed::eventually(Duration::from_secs(5), || exchange() && socket.acceleration().is_ok()));
    assert!(rounds().all(|_| exchange()));
    socket.send_to(b"behind", ECHO).and_then(|_| socket.peek(&mut word)).unwrap();
    let plain = std::net::UdpSocket::from(socket);
    plain.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
    assert_eq!(plain.recv_from(&mut word).unwrap(), (6, ECHO));
}

fn acceleration_is_demanded_under_auto() {
    // A spin that is set keeps a busy machine from sending the connection back.
    Config::new().profile(Profile::Auto).spin(Duration::from_micros(100)).interface("client0").start().unwrap();
    assert!(Config::new().start().unwrap_err().to_string().contains("already started"));
    let stream = TcpStream::connect(ECHO).unwrap();
    assert!(stream.acceleration().is_err());
    assert_eq!(stream.accelerate().unwrap(), Mode::Tc);
    stream.set_option(libc::SOL_SOCKET, libc::SO_KEEPALIVE, 1).unwrap();
    assert!(stream.acceleration().is_ok());
    chat(&stream);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let local = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    assert_eq!(reason(local.accelerate()), Some(Reason::PlainPeer));
}

fn a_variable_overrides_the_code() {
    set_variable("SIDELANE_PROFILE", "latency");
    Config::new().profile(Profile::Auto).spin(Duration::ZERO).start().unwrap();
    let stream = TcpStream::connect(ECHO).unwrap();
    stream.acceleration().unwrap();
    chat(&stream);
}

fn pinning_leaves_the_other_threads_free() {
    let before = sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|cpu| before.is_set(*cpu)).unwrap();
    assert!(sidelane::pin_thread(usize::MAX).unwrap_err().to_string().contains("sidelane doctor"));
    sidelane::pin_thread(cpu).unwrap();
    chat(TcpStream::connect(ECHO).unwrap());
    let now = sched_getaffinity(None).unwrap();
    assert!(now.is_set(cpu) && now.count() == 1);
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let threads = threads.filter_map(|entry| rustix::process::Pid::from_raw(entry.file_name().to_str()?.parse().ok()?));
    let others = threads.filter(|thread| *thread != rustix::thread::gettid());
    let others: Vec<_> = others.filter_map(|thread| sched_getaffinity(Some(thread)).ok()).collect();
    assert!(!others.is_empty() && others.iter().all(|cpus| *cpus == before), "{others:?}");
}

fn without_privilege_the_error_has_the_remedy() {
    become_nobody();
    assert_eq!(Config::new().start().unwrap_err().reason(), Some(Reason::NoPrivilege));
    let stream = TcpStream::connect(ECHO).unwrap();
    chat(&stream);
    assert_eq!(reason(stream.acceleration()), Some(Reason::NoPrivilege));
    let error = io::Error::from(stream.accelerate().unwrap_err());
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    assert!(["CAP_NET_ADMIN", "--allow-user"].iter().all(|text| error.to_string().contains(text)), "{error}");
}

fn a_bad_variable_is_named() {
    set_variable("SIDELANE_SPIN", "forever");
    let error = TcpStream::connect(ECHO).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("SIDELANE_SPIN"), "{error}");
    let stream = TcpStream::from(std::net::TcpStream::connect(ECHO).unwrap());
    assert!(stream.set_nodelay(true).and_then(|()| stream.nodelay()).unwrap());
    chat(&stream);
    assert!(stream.accelerate().unwrap_err().to_string().contains("SIDELANE_SPIN"));
}

fn a_misspelt_variable_is_named_at_every_level() {
    set_variable("SIDELANE_PROFIEL", "auto");
    let errors = [
        Config::new().start().map_err(io::Error::from).err(),
        TcpStream::connect(ECHO).err(),
        sidelane::direct::Stack::open("client0").err(),
        sidelane::frames::Port::open("client0").err(),
    ];
    for error in errors.map(Option::unwrap) {
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_eq!(error.to_string(), "SIDELANE_PROFIEL is not a setting; the nearest is SIDELANE_PROFILE");
    }
    chat(std::net::TcpStream::connect(ECHO).unwrap());
}

fn an_unknown_interface_is_named() {
    let error = Config::new().interface("eth9").start().unwrap_err();
    assert!(error.reason() == Some(Reason::UnknownInterface) && error.to_string().contains("eth9"), "{error}");
    chat(TcpStream::connect(ECHO).unwrap());
}

fn sockets_that_others_can_reach_stay_in_the_kernel() {
    let plain = std::net::TcpStream::connect(ECHO).unwrap();
    let twin = TcpStream::from(plain.try_clone().unwrap());
    chat(&twin);
    chat(&plain);
    assert_eq!(reason(twin.accelerate()), Some(Reason::DescriptorTaken));
    let lent = TcpStream::connect(ECHO).unwrap();
    assert!(format!("{lent:?}").contains("fd") && lent.acceleration().is_ok());
    lent.as_raw_fd();
    chat(&lent);
    assert_eq!(reason(lent.acceleration()), Some(Reason::DescriptorTaken));
}

fn handing_all_back_lasts() {
    let stream = TcpStream::connect(ECHO).unwrap();
    stream.acceleration().unwrap();
    sidelane::hand_back_all();
    chat(&stream);
    assert_eq!(reason(TcpStream::connect(ECHO).unwrap().accelerate()), Some(Reason::Exiting));
}

fn a_running_agent_serves_a_user() {
    become_nobody();
    let stream = TcpStream::connect(ECHO).unwrap();
    stream.acceleration().unwrap();
    chat(&stream);
}

fn both_runtimes_work_side_by_side_and_across_a_fork() {
    let (mut plain, native) = (std::net::TcpStream::connect(ECHO).unwrap(), TcpStream::connect(ECHO).unwrap());
    chat(&plain);
    chat(&native);
    let mut command = Command::new("true");
    // SAFETY: the closure does nothing. It is there to make std fork.
    assert!(unsafe { command.pre_exec(|| Ok(())) }.status().unwrap().success());
    // A socket's first use after a fork has the agent watch for it to be alone again.
    plain.write_all(b"x").and_then(|()| plain.read_exact(&mut [0])).unwrap();
    assert!(sidelane_testbed::eventually(Duration::from_secs(10), || native.accelerate().is_ok()));
    thread::sleep(Duration::from_millis(500));
    chat(&native);
    chat(&plain);
}

fn the_shims_sockets_can_be_converted_and_polled() {
    let [mut converted, mut polled] = [(); 2].map(|()| std::net::TcpStream::connect(ECHO).unwrap());
    chat(&converted);
    chat(&polled);
    converted.write_all(b"c").unwrap();
    converted.peek(&mut [0]).unwrap();
    let mut converted = TcpStream::from(converted);
    converted.accelerate().unwrap();
    converted.read_exact(&mut [0]).unwrap();
    chat(&converted);
    let poller = Poller::new().unwrap();
    poller.add(&polled.as_fd(), 1, Interest::Read).unwrap();
    polled.write_all(b"p").unwrap();
    assert_eq!(ready(&poller, Duration::from_secs(10)), [(1, true, false)]);
}
