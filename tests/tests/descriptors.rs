//! A program that takes the number of one of sidelane's descriptors at the worst moment.

use std::io::Write;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use sidelane_testbed::Process;
use sidelane_tests::{EAGER, LIMIT, PORT, Rig, Tracer};

#[test]
fn a_kick_that_is_under_way_never_reaches_the_programs_socket() {
    let rig = Rig::new().with_program("mirror");
    let mut command = rig.command(&rig.server, &format!("./sidelane run {EAGER} -- ./mirror {PORT} --epoll --trample"));
    let mut server = Process::spawn(command.stdin(Stdio::piped()), LIMIT);
    let mut orders = server.take_stdin();
    server.await_output("ready");
    let mut pair = rig.bypassing(PORT);

    let tracer = Tracer::seize(server.id());
    pair.udp.socket.send(b"answer this").unwrap();
    // A kick is a send of nothing. The kernel has yet to look its descriptor up.
    let is_kick = |(call, arguments): &(_, [u64; 6])| *call == libc::SYS_sendto && arguments[2] == 0;
    let (_, [number, ..]) = std::iter::repeat_with(|| tracer.step()).find(is_kick).unwrap();
    writeln!(orders, "{number}").unwrap();
    server.await_output("trampling");
    // Time for a `dup2` that does not wait.
    thread::sleep(Duration::from_millis(200));
    drop(tracer);

    assert_eq!(pair.udp.socket.recv(&mut [0; 16]).unwrap(), 11);
    pair.await_bypass(&rig.server);
    drop(orders);
    server.await_output("strays: ");
    assert!(server.stdout().contains("strays: 0"), "{}", server.stdout());
}
