//! Programs that an accelerated one starts. They put off what only a socket needs.

use rustix::process::{Pid, Signal, kill_process};
use sidelane_testbed::eventually;
use sidelane_tests::{LATENCY, PATIENCE, PORT, Rig, agent_pid};

use crate::rig::{assert_accelerated, compile, launched, session, shell};

/// Asserts that a Python `child` is accelerated. It inherits the `fds` that its parent has made `before`.
#[track_caller]
fn assert_heir_accelerated(before: &str, child: &str, after: &str) {
    let (rig, imports) = (Rig::new(), "import os, socket, subprocess, sys");
    let start = "child = subprocess.Popen([sys.executable, 'child.py', *map(str, fds)], pass_fds=fds)";
    rig.write("parent.py", [imports, before, start, after, "sys.exit(child.wait())"].join("\n"));
    rig.write("child.py", [imports, "fds = list(map(int, sys.argv[1:]))", child].join("\n"));
    assert_accelerated(&rig, &launched("python3 parent.py"));
}

#[test]
fn one_without_sockets_waits_for_no_agent_and_loads_no_unwinder() {
    let rig = Rig::new();
    rig.write("parent.sh", "echo ready; until test -e go; do sleep 0.01; done; cat /proc/self/maps; echo finished");
    let mut parent = rig.launch(&rig.server, "", "sh parent.sh");
    parent.await_output("ready");
    let agent = Pid::from_raw(agent_pid(&rig.server).unwrap() as i32).unwrap();
    kill_process(agent, Signal::STOP).unwrap();
    rig.write("go", "");
    let has_ended = eventually(PATIENCE, || parent.stdout().contains("finished"));
    kill_process(agent, Signal::CONT).unwrap();
    let run = parent.wait().success();
    assert!(has_ended && run.stdout.contains("libsidelane") && !run.stdout.contains("libgcc_s"), "{run}");
}

#[test]
fn one_with_other_settings_or_another_network_is_told_at_once_what_stands_in_its_way() {
    let rig = Rig::new();
    for prefix in ["SIDELANE_INTERFACE=eth9", "unshare --net", "SIDELANE_STRICT=1 SIDELANE_INTERFACE=eth9"] {
        let run = shell(&rig, &format!("./sidelane run sh -c '{prefix} /bin/true; exit 0'")).success();
        assert!(run.stderr.starts_with("sidelane: ") && run.stderr.lines().count() == 1, "{prefix}: {run}");
    }
}

#[test]
fn one_that_makes_a_socket_is_accelerated_although_its_starter_has_gone() {
    let rig = Rig::new();
    compile(&rig, "echo.c");
    rig.write("starter.sh", "exec ./a.out $1");
    assert_accelerated(&rig, &launched("sh starter.sh"));
    assert_accelerated(&rig, &format!("./sidelane run {LATENCY} --interface server0 sh starter.sh"));
}

#[test]
fn two_inherited_descriptors_of_a_connection_stay_one_socket() {
    assert_heir_accelerated(
        &format!("s = socket.create_server(('', {PORT})).accept()[0].detach(); fds = [s, os.dup(s)]"),
        "while data := os.read(fds[1], 65536): os.write(fds[0], data)",
        "list(map(os.close, fds))",
    );
}

#[test]
fn a_connection_that_comes_by_an_inherited_unix_socket_is_accelerated() {
    assert_heir_accelerated(
        "ours, theirs = socket.socketpair(); fds = [theirs.fileno()]",
        "import _socket
s = int.from_bytes(_socket.socket(1, 1, 0, fds[0]).recvmsg(1, 64)[1][0][2], 'little')
while data := os.read(s, 65536): os.write(s, data)",
        &format!(
            "with socket.create_server(('', {PORT})).accept()[0] as s: socket.send_fds(ours, [b'!'], [s.fileno()])"
        ),
    );
}

#[test]
fn one_whose_agent_has_gone_before_its_first_socket_finds_another() {
    let rig = Rig::new();
    let child = format!(
        "import os, socket, time
print('ready', flush=True)
while not os.path.exists('go'): time.sleep(0.01)
s = socket.create_server(('', {PORT})).accept()[0]
while data := s.recv(65536): s.sendall(data)"
    );
    rig.write("child.py", child);
    let mut server = rig.launch(&rig.server, LATENCY, "env /usr/bin/python3 child.py");
    server.await_output("ready");
    kill_process(Pid::from_raw(agent_pid(&rig.server).unwrap() as i32).unwrap(), Signal::KILL).unwrap();
    assert!(eventually(PATIENCE, || !rig.server.has_agent()));
    rig.write("go", "");
    rig.echo_session(PORT).assert_bypassed();
    assert_eq!(server.wait().success().stderr, "");
}

#[test]
fn one_that_uses_what_it_inherits_by_inline_calls_alone_is_accelerated() {
    let (rig, echo) = (Rig::new(), "for (long n; (n = read(9, bytes, sizeof bytes)) > 0;) write(9, bytes, n);");
    rig.write("heir.h", format!("#include <unistd.h>\nchar bytes[9999]; int main(void) {{ {echo} }}"));
    compile(&rig, "-include heir.h inline.c");
    let parent = format!("import os, socket; os.dup2(socket.create_server(('', {PORT})).accept()[0].detach(), 9)");
    rig.write("parent.py", format!("{parent}; os.execl('a.out', 'a.out')"));
    assert_accelerated(&rig, &launched("python3 parent.py"));
}

#[test]
fn a_socket_that_comes_in_an_epoll_set_stays_where_that_reports_it() {
    let parent = format!(
        "import os, select, socket
s, poller = socket.create_server(('', {PORT})).accept()[0], select.epoll()
poller.register(s, select.EPOLLIN)
os.dup2(s.fileno(), 8), os.dup2(poller.fileno(), 9)"
    );
    let echo = "
poller = select.epoll.fromfd(9)
while poller.poll() and (data := os.read(8, 65536)): os.write(8, data)";
    let by_exec = "os.execl('/usr/bin/python3', 'python3', '-c', 'import os, select' + ECHO)";
    let by_message = "ours, theirs = socket.socketpair()
socket.send_fds(ours, [b'!'], [8]), socket.send_fds(ours, [b'!'], [9]), os.close(8), os.close(9), os.dup2(theirs.fileno(), 7)
receive = 'u = socket.socket(fileno=7); [os.dup2(socket.recv_fds(u, 1, 1)[1][0], fd) for fd in (8, 9)]'
os.execl('/usr/bin/python3', 'python3', '-c', 'import os, select, socket;' + receive + ECHO)";
    let rig = Rig::new();
    for way in [by_exec, by_message] {
        rig.write("parent.py", [&parent, &format!("ECHO = {echo:?}"), way].join("\n"));
        session(&rig, &launched("python3 parent.py")).0.assert_in_kernel();
    }
}
