//! A child process with a time limit, whose output is kept.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::eventually;

/// A running program. It is killed at its time limit or when dropped; its descendants end with their host.
pub struct Process {
    child: Child,
    pidfd: Arc<OwnedFd>,
    name: String,
    limit: Duration,
    started: Instant,
    stdout: Capture,
    stderr: Capture,
    _timer: Sender<()>,
}

impl Process {
    /// Starts `command` with its output and errors captured. They are shown if a panic drops the process.
    #[track_caller]
    pub fn spawn(command: &mut Command, limit: Duration) -> Self {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let (stdout, stderr, started) = (Capture::new(), Capture::new(), Instant::now());
        let child = match command.stdout(stdout.writer()).stderr(stderr.writer()).spawn() {
            Ok(child) => child,
            Err(error) => panic!("cannot run `{name}`: {error}"),
        };
        // Unlike its pid, this cannot come to mean another process once the child is reaped.
        let pidfd = Arc::new(pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).expect("opening a pidfd"));
        let (timer, dropped) = mpsc::channel();
        let target = Arc::clone(&pidfd);
        thread::spawn(move || {
            if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                let _ = pidfd_send_signal(&target, Signal::KILL);
            }
        });
        Self { child, pidfd, name, limit, started, stdout, stderr, _timer: timer }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Takes its input, for a command that was given `Stdio::piped()`.
    #[track_caller]
    pub fn take_stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("the input is a pipe that has not been taken")
    }

    /// Sends it a signal.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        if let Err(error) = pidfd_send_signal(&self.pidfd, signal) {
            panic!("cannot signal `{}`: {error}", self.name);
        }
    }

    /// Whether it has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("waiting for a child").is_none()
    }

    /// Its output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Its errors so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until its output or its errors hold `text`.
    #[track_caller]
    pub fn await_output(&mut self, text: &str) {
        let printed = |process: &Self| process.stdout().contains(text) || process.stderr().contains(text);
        let _ = eventually(self.limit, || printed(self) || !self.is_running());
        assert!(printed(self), "`{}` ended without printing {text:?}", self.name);
    }

    /// Waits for it to end, which it must do before its time limit.
    #[track_caller]
    pub fn wait(mut self) -> Finished {
        let status = self.child.wait().expect("waiting for a child");
        let timed_out = status.signal() == Some(Signal::KILL.as_raw()) && self.started.elapsed() >= self.limit;
        assert!(!timed_out, "`{}` was still running after {:?}", self.name, self.limit);
        self.finished(status)
    }

    fn finished(&self, status: ExitStatus) -> Finished {
        Finished { name: self.name.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        if let Ok(status) = self.child.wait()
            && thread::panicking()
        {
            eprintln!("{}", self.finished(status));
        }
    }
}

/// What a program left. It displays as a report for a failed test.
#[derive(Debug)]
pub struct Finished {
    name: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its output.
    pub stdout: String,
    /// Its errors.
    pub stderr: String,
}

impl Finished {
    /// Asserts that it exited with 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4000;
        write!(f, "`{}` ended with {}", self.name, self.status)?;
        for (stream, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let tail = text[text.floor_char_boundary(text.len().saturating_sub(SHOWN))..].trim_end();
            if !tail.is_empty() {
                write!(f, "\n--- {stream}\n{tail}")?;
            }
        }
        Ok(())
    }
}

/// A file in memory. Unlike a pipe it never fills, and a daemon that keeps it open holds nobody up.
struct Capture(File);

impl Capture {
    fn new() -> Self {
        let file = memfd_create("output", MemfdFlags::CLOEXEC).expect("making a file in memory");
        fcntl_setfl(&file, OFlags::APPEND).expect("setting O_APPEND");
        Self(file.into())
    }

    fn writer(&self) -> File {
        self.0.try_clone().expect("duplicating a descriptor")
    }

    fn text(&self) -> String {
        let mut bytes = vec![0; self.0.metadata().map_or(0, |file| file.len() as usize)];
        let length = self.0.read_at(&mut bytes, 0).unwrap_or(0);
        String::from_utf8_lossy(&bytes[..length]).into_owned()
    }
}
