//! What a subscriber's process does beside reading: forking, starting programs and locking its memory.

use std::io::Write;
use std::process::{ChildStdin, Stdio};
use std::thread::sleep;
use std::time::Duration;

use sidelane_testbed::{Process, eventually};
use sidelane_tests::{Footprint, LIMIT, PORT, Rig};

use crate::feed::{FIRST, Feed, PATIENCE, await_members, groups, rig};

/// Runs each line of its input. Its sockets stay open across an exec, as a C program's do.
const PROGRAM: &str = "
import ctypes, fcntl, os, socket, sys, termios
def join(group='239.18.1.1', room=1 << 20):
    s = socket.socket(type=socket.SOCK_DGRAM)
    s.set_inheritable(True)
    s.setsockopt(socket.SOL_SOCKET, 33, room)  # SO_RCVBUFFORCE
    s.bind((group, PORT))
    s.setsockopt(0, socket.IP_ADD_MEMBERSHIP, socket.inet_aton(group) + socket.inet_aton('198.18.0.2'))
    return s
for number, line in enumerate(sys.stdin):
    exec(line)
    print(f'line {number} is done', flush=True)
";

struct Python {
    process: Process,
    input: ChildStdin,
    lines: usize,
}

impl Python {
    fn start(rig: &Rig) -> Self {
        rig.write("lines.py", PROGRAM.replace("PORT", &PORT.to_string()));
        let mut command = rig.command(&rig.server, "./sidelane run python3 lines.py");
        let mut process = Process::spawn(command.stdin(Stdio::piped()), LIMIT);
        Self { input: process.take_stdin(), process, lines: 0 }
    }

    fn run(&mut self, line: &str) {
        writeln!(self.input, "{line}").unwrap();
        self.process.await_output(&format!("line {} is done", self.lines));
        self.lines += 1;
    }

    /// Sends it one datagram, and returns whether that was read from a lane.
    fn bypasses_next(&mut self, rig: &Rig, feed: &mut Feed) -> bool {
        let [_, before] = feed.counted(rig);
        feed.send();
        self.run(&format!("assert int.from_bytes(s.recv(9), 'big') == {}", feed.sent - 1));
        feed.counted(rig)[1] == before
    }
}

/// A program whose socket `s` has been read from its lane.
fn subscribed(rig: &Rig) -> (Python, Feed) {
    let (mut python, mut feed) = (Python::start(rig), Feed::new(rig, 0, groups(1)[0], FIRST));
    python.run("s = join()");
    assert!(eventually(PATIENCE, || python.bypasses_next(rig, &mut feed)));
    (python, feed)
}

#[test]
fn a_quiet_groups_next_datagram_is_bypassed_after_a_fork() {
    let rig = rig();
    let (mut python, mut feed) = subscribed(&rig);
    // The child holds the socket until its parent ends.
    python.run("out, into = os.pipe(); os.fork() or (os.close(into), os.read(out, 1), os._exit(0))");
    sleep(Duration::from_secs(2));
    assert!(python.bypasses_next(&rig, &mut feed));
}

#[test]
fn a_member_that_is_made_to_close_on_exec_stays_bypassed_through_a_spawn() {
    for way in ["fcntl.fcntl(s, fcntl.F_SETFD, fcntl.FD_CLOEXEC)", "fcntl.ioctl(s, termios.FIOCLEX)"] {
        let rig = rig();
        let (mut python, mut feed) = subscribed(&rig);
        let [_, before] = feed.counted(&rig);
        // One that was taken for inherited would be handed back with this.
        feed.send();
        python.run(&format!("{way}; assert os.system('true') == 0; s.recv(9)"));
        assert!(feed.counted(&rig)[1] == before && python.bypasses_next(&rig, &mut feed), "after {way}");
    }
}

#[test]
fn large_buffers_cost_no_memory_in_a_program_that_locks_its_own() {
    let rig = rig();
    let (mut python, _) = subscribed(&rig);
    python.run("assert ctypes.CDLL(None).mlockall(3) == 0");
    let before = Footprint::of(python.process.id()).anonymous;
    python.run("more = [join(f'239.18.2.{n + 1}', 8 << 20) for n in range(10)]");
    await_members(&rig, 11);
    let added = Footprint::of(python.process.id()).anonymous - before;
    assert!(added < 4 << 10, "ten members have taken {added} KiB");
}
