//! Every way for a process to end with data still queued. The peer must get all of it, and then the end of the stream.

use super::prelude::*;
use process::Child;

cases![
    by_exit,
    by_underscore_exit,
    by_capital_exit,
    by_quick_exit,
    by_syscall,
    from_another_thread,
    by_the_last_thread,
    by_exec,
    by_abort,
    by_a_fatal_signal,
    by_daemonising,
];

const PING: &[u8] = b"ping";
const DONE: &[u8] = b"done";

/// `start` forks a child that does the given work, which leaves a backlog on a promoted connection, and then ends.
fn delivers(start: impl FnOnce(&(dyn Fn() + Sync)) -> Child) {
    let listener = Peer::listener().narrow();
    let child = start(&|| {
        let s = roomy_socket();
        s.fcntl(F_SETFD, FD_CLOEXEC).unwrap();
        s.connect(listener.address()).unwrap();
        promoted_by(|| (0..8).for_each(|_| assert_eq!(s.write(PING).and_then(|len| s.read(len)).unwrap().0, PING)));
        see!(s.write(DONE), s.write(&noise(BACKLOG)));
        process::forgo_core_dump();
    });
    let peer = listener.accept();
    while peer.recv(PING.len()).unwrap().0 == PING {
        peer.send(PING);
    }
    see!(child.wait(), peer.rest());
}

fn ending_with(end: impl FnOnce()) {
    delivers(|work| {
        fork(|| {
            work();
            end();
        })
    });
}

fn by_exit() {
    ending_with(|| exit(Exit::Plain, 3));
}

fn by_underscore_exit() {
    ending_with(|| exit(Exit::Underscore, 3));
}

fn by_capital_exit() {
    ending_with(|| exit(Exit::Capital, 3));
}

fn by_quick_exit() {
    ending_with(|| exit(Exit::Quick, 3));
}

fn by_syscall() {
    ending_with(|| exit(Exit::Syscall, 3));
}

fn from_another_thread() {
    ending_with(|| std::thread::spawn(|| exit(Exit::Plain, 3)).join().unwrap());
}

/// No thread of sidelane's may keep the process alive.
fn by_the_last_thread() {
    delivers(unsound::fork_until_thread_exit);
}

fn by_exec() {
    ending_with(|| see!(exec(Exec::V, SHELL, "exit 3")));
}

fn by_abort() {
    ending_with(|| std::process::abort());
}

fn by_a_fatal_signal() {
    for fatal in [SIGTERM, SIGINT, SIGHUP] {
        // Whoever started the suite may have had it ignored.
        if signal::disposition(fatal).0 == "ignored" {
            signal::restore_default(fatal);
        }
        ending_with(|| {
            signal::kill(fatal);
            std::thread::sleep(std::time::Duration::from_secs(5));
        });
    }
}

fn by_daemonising() {
    ending_with(process::daemonise);
}
