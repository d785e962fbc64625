//! What sidelane prints neither harms the program nor lands among its data.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use sidelane_tests::{PORT, Rig, assert_explained};

use crate::rig::shell;

/// Two ways to a notice: the launcher's and the library's.
const EXPLAINED: [&str; 2] = ["./sidelane run --disable true", "./sidelane run --interface absent0 true"];

/// Runs `line` with its errors going to `stderr`, and asserts that it succeeds.
#[track_caller]
fn run(rig: &Rig, line: &str, stderr: impl Into<OwnedFd>) {
    let status = rig.command(&rig.server, &format!("timeout 30 env {line}")).stderr(stderr.into()).status().unwrap();
    assert!(status.success(), "`{line}` ended with {status}");
}

#[test]
fn sshd_lets_a_user_in_while_it_logs_to_a_file() {
    let rig = Rig::new();
    rig.write("passwd", "root:*:0:0::/:/bin/sh\nsshd:*:999:999::/:/bin/false\n");
    rig.write("config", format!("Port {PORT}\nStrictModes no\nAuthorizedKeysFile {}\n", rig.path("key.pub").display()));
    let server = "mount --bind passwd /etc/passwd && mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd &&
        exec ./sidelane run --summary $(command -v sshd) -D -e -f config -h $PWD/key 2>log";
    rig.write("server.sh", server);
    shell(&rig, "ssh-keygen -q -t ed25519 -N '' -f key").success();
    let _server = rig.start(&rig.server, "unshare --mount sh server.sh");
    rig.server.await_port(PORT);
    let options =
        "-F none -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o IdentitiesOnly=yes";
    let login =
        rig.start(&rig.client, &format!("ssh {options} -i key -p {PORT} root@{} echo in", rig.server.ipv4())).wait();
    assert_eq!(login.stdout, "in\n", "{login}\n{}", fs::read_to_string(rig.path("log")).unwrap());
}

#[test]
fn no_signal_comes_of_a_notice_and_none_blocks() {
    let rig = Rig::new();
    for line in EXPLAINED {
        run(&rig, &format!("prlimit --fsize=0 {line}"), File::create(rig.path("log")).unwrap());
        run(&rig, &format!("--default-signal {line}"), io::pipe().unwrap().1);

        let (_reader, mut full) = io::pipe().unwrap();
        full.write_all(&vec![0; rustix::pipe::fcntl_getpipe_size(&full).unwrap()]).unwrap();
        run(&rig, line, full);
    }
}

#[test]
fn no_socket_gets_a_notice_but_the_journal() {
    let rig = Rig::new();
    for (line, is_journal) in EXPLAINED.into_iter().flat_map(|line| [(line, false), (line, true)]) {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let theirs = File::from(OwnedFd::from(theirs));
        let (status, mut text) = (theirs.metadata().unwrap(), String::new());
        run(&rig, &format!("JOURNAL_STREAM={}:{} {line}", status.dev(), status.ino() + u64::from(!is_journal)), theirs);
        ours.read_to_string(&mut text).unwrap();
        if is_journal { assert_explained(&text, &[]) } else { assert_eq!(text, "") }
    }
}

#[test]
fn a_file_that_takes_descriptor_2_gets_no_notice() {
    let rig = Rig::new();
    // The new file is likely to get the old one's inode.
    let script = "exec 2>&-; sleep 0.05; rm log; exec 2>data";
    shell(&rig, &format!("exec ./sidelane run --summary bash -c '{script}' 2>log")).success();
    assert_eq!(fs::read_to_string(rig.path("data")).unwrap(), "");
}
