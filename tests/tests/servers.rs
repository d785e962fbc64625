//! Stock servers under the default profile lose no request, and are bypassed on small keep-alive requests.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fs, thread};

use sidelane_testbed::{Signal, eventually};
use sidelane_tests::{AUTO, NOBODY, PORT, Rig, Share, Stat, connect, http, random_bytes};

const CONNECTIONS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(30);

fn repeat_for(length: Duration, rig: &Rig, mut round: impl FnMut()) -> Share {
    Share::during(&rig.server, &rig.client, || {
        let start = Instant::now();
        while start.elapsed() < length {
            round();
        }
    })
}

/// Repeats `round` until it is bypassed. A server may start on its client's core, and then waits in the kernel.
fn warm_up(rig: &Rig, mut round: impl FnMut()) {
    let is_bypassed = || repeat_for(Duration::from_millis(250), rig, &mut round).is_bypassed();
    assert!(eventually(PATIENCE, is_bypassed), "{}", rig.status(""));
}

/// Repeats `round` for long enough that a promotion takes a small part of the time.
fn keep_busy(rig: &Rig, round: impl FnMut()) -> Share {
    repeat_for(Duration::from_secs(5), rig, round)
}

/// Repeats `round` before, during and after `event`. Returns the shares of the whole, and of the time after.
fn keep_busy_across(rig: &Rig, mut round: impl FnMut(), event: impl FnOnce() + Send) -> [Share; 2] {
    warm_up(rig, &mut round);
    let mut after = None;
    let whole = Share::during(&rig.server, &rig.client, || {
        let _ = keep_busy(rig, &mut round);
        thread::scope(|scope| {
            let event = scope.spawn(event);
            while !event.is_finished() {
                round();
            }
        });
        after = Some(keep_busy(rig, round));
    });
    [whole, after.unwrap()]
}

fn connections(rig: &Rig) -> [TcpStream; CONNECTIONS] {
    std::array::from_fn(|_| connect(&rig.client, rig.server.address(PORT)))
}

fn http_clients(rig: &Rig) -> [http::Client<'_>; CONNECTIONS] {
    std::array::from_fn(|_| http::Client::new(&rig.client, rig.server.address(PORT)))
}

#[track_caller]
fn assert_reply(stream: &mut TcpStream, request: &str, expected: &str) {
    stream.write_all(request.as_bytes()).unwrap();
    let mut reply = vec![0; expected.len()];
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(String::from_utf8_lossy(&reply), expected);
}

#[test]
fn redis_across_bgsave() {
    let rig = Rig::new();
    rig.write("redis.conf", format!("port {PORT}\nbind {}\nprotected-mode no\nsave \"\"\n", rig.server.ipv4()));
    let redis = rig.serve(AUTO, "redis-server ./redis.conf");

    // One counter for all connections shows any request that is lost or repeated.
    let (mut streams, mut count) = (connections(&rig), 0);
    let round = || {
        for stream in &mut streams {
            count += 1;
            assert_reply(stream, "INCR count\r\n", &format!(":{count}\r\n"));
        }
    };
    let shares = keep_busy_across(&rig, round, || {
        assert_reply(
            &mut connect(&rig.client, rig.server.address(PORT)),
            "BGSAVE\r\n",
            "+Background saving started\r\n",
        );
        assert!(eventually(PATIENCE, || redis.stdout().contains("Background saving terminated with success")));
    });
    Share::assert_all_bypassed(&shares);
}

#[test]
fn memcached_as_nobody_with_threads() {
    let rig = Rig::new();
    let memcached = rig.serve(AUTO, &format!("memcached -u nobody -t 4 -l {} -p {PORT}", rig.server.ipv4()));

    // Connections are dealt to the threads in turn.
    let (mut streams, mut count) = (connections(&rig), 0);
    assert_reply(&mut streams[0], "set count 0 0 1\r\n0\r\n", "STORED\r\n");
    let mut round = || {
        for stream in &mut streams {
            count += 1;
            assert_reply(stream, "incr count 1\r\n", &format!("{count}\r\n"));
        }
    };
    warm_up(&rig, &mut round);
    let share = keep_busy(&rig, round);
    let status = fs::read_to_string(format!("/proc/{}/status", memcached.id())).unwrap();
    assert!(status.contains(&format!("Uid:\t{NOBODY}\t")), "{status}");
    share.assert_bypassed();
}

#[test]
fn nginx_with_two_workers_and_sendfile_across_a_reload() {
    let rig = Rig::new();
    let page = random_bytes(600);
    rig.write("page", &page);
    let nginx = rig.serve(AUTO, &http::nginx(&rig));
    let workers = || -> HashSet<u32> {
        rig.server.pids().into_iter().filter(|&pid| Stat::of(pid).is_some_and(|it| it.parent == nginx.id())).collect()
    };
    assert!(eventually(PATIENCE, || workers().len() == 2));
    let old_workers = workers();

    let (mut clients, mut responses) = (http_clients(&rig), 0);
    let round = || {
        for client in &mut clients {
            assert_eq!(client.get("page"), page);
            responses += 1;
        }
    };
    let shares = keep_busy_across(&rig, round, || {
        nginx.signal(Signal::HUP);
        assert!(eventually(PATIENCE, || old_workers.iter().all(|&pid| Stat::of(pid).is_none())));
    });

    // Each connection ends once, with its old worker, and nginx has answered exactly what was received.
    assert_eq!(clients.each_ref().map(|client| client.reconnections), [1; CONNECTIONS]);
    let logged = || fs::read_to_string(rig.path("access.log")).unwrap().lines().count();
    assert!(eventually(PATIENCE, || logged() == responses), "{} requests logged, {responses} answered", logged());
    assert_eq!((workers().len(), nginx.stderr().as_str()), (2, ""));
    Share::assert_all_bypassed(&shares);
}

#[test]
fn haproxy_in_a_chroot_with_splice() {
    let rig = Rig::new();
    let (page, large) = (random_bytes(600), random_bytes(2_000_000));
    rig.write("page", &page);
    rig.write("large", &large);
    // The backend is on the client's host, so that both of haproxy's sides cross the link.
    let _backend = rig.start(&rig.client, &http::nginx(&rig));
    rig.client.await_port(PORT);
    fs::create_dir(rig.path("empty")).unwrap();
    let config = format!(
        "global\n chroot empty\n uid {NOBODY}\n gid {NOBODY}\n maxconn 100\n stats socket {}\n\
         listen web\n mode http\n option splice-response\n retries 0\n\
          timeout connect 30s\n timeout client 30s\n timeout server 30s\n bind {}\n server backend {}\n",
        rig.path("stats").display(),
        rig.server.address(PORT),
        rig.client.address(PORT),
    );
    rig.write("haproxy.cfg", config);
    let _haproxy = rig.serve(AUTO, "haproxy -db -f haproxy.cfg");

    let mut clients = http_clients(&rig);
    let mut round = |name, content: &[u8]| {
        clients.iter_mut().for_each(|client| assert!(client.get(name) == content, "{name} arrived changed"));
    };
    warm_up(&rig, || round("page", &page));
    let before = keep_busy(&rig, || round("page", &page));
    round("large", &large);
    let after = keep_busy(&rig, || round("page", &page));
    assert_eq!(clients.map(|client| client.reconnections), [0; CONNECTIONS]);

    let (mut stats, mut info) = (UnixStream::connect(rig.path("stats")).unwrap(), String::new());
    stats.write_all(b"show info\n").and_then(|()| stats.read_to_string(&mut info)).unwrap();
    assert!(info.lines().any(|line| line.starts_with("TotalSplic") && !line.ends_with(": 0")), "no splice: {info}");
    Share::assert_all_bypassed(&[before, after]);
}
