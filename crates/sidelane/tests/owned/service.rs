//! A public agent in a process of its own, as a real one is. On a thread of the tests, every fork that they make
//! would hold copies of its sockets.

use std::mem::offset_of;
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior};
use sidelane::Mode;
use sidelane_agent::{Agent, Config};
use sidelane_testbed::{Host, PATIENCE, Process, eventually};

const USERS: &str = "OWNED_AGENT_USERS";
const MODE: &str = "OWNED_AGENT_MODE";
const FATAL_OPTION: &str = "OWNED_AGENT_FATAL_OPTION";
const READY: &str = "the agent is bound";

/// Dropping it stops it.
pub struct Service {
    process: Option<Process>,
    is_doomed: bool,
}

impl Service {
    /// Of `config`, the users and the mode apply.
    pub fn start(host: &Host, config: Config) -> Self {
        Self::spawn(host, config, None)
    }

    /// One that is killed as it is about to set this TCP option.
    pub fn dying_at(host: &Host, option: i32) -> Self {
        Self::spawn(host, Config::default(), Some(option))
    }

    fn spawn(host: &Host, config: Config, fatal_option: Option<i32>) -> Self {
        let mut command = host.command(env::current_exe().unwrap());
        command.env(USERS, config.allowed_users.iter().map(|user| format!("{user} ")).collect::<String>());
        command.envs(config.mode.map(|mode| (MODE, mode.name())));
        command.envs(fatal_option.map(|option| (FATAL_OPTION, option.to_string())));
        let mut process = Process::spawn(&mut command, Duration::from_secs(300));
        process.await_output(READY);
        Self { process: Some(process), is_doomed: fatal_option.is_some() }
    }

    fn process(&self) -> &Process {
        self.process.as_ref().unwrap()
    }

    pub fn terminate(&self) {
        self.process().signal(Signal::TERM);
    }

    /// Keeps it from answering while `work` runs.
    pub fn stalling<T>(&self, work: impl FnOnce() -> T) -> T {
        self.process().signal(Signal::STOP);
        let status = format!("/proc/{}/status", self.process().id());
        assert!(eventually(PATIENCE, || fs::read_to_string(&status).unwrap().contains("(stopped)")));
        let outcome = work();
        self.process().signal(Signal::CONT);
        outcome
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.terminate();
            let finished = self.process.take().unwrap().wait();
            assert_eq!(finished.status.success(), !self.is_doomed, "{finished}");
        }
    }
}

/// Runs before `main`, so that the test program can be the agent.
#[used]
#[unsafe(link_section = ".init_array")]
static SERVE_IF_ASKED: extern "C" fn() = serve_if_asked;

extern "C" fn serve_if_asked() {
    let Ok(users) = env::var(USERS) else { return };
    let allowed_users = users.split_whitespace().map(|user| user.parse().unwrap()).collect();
    let mode = Mode::ALL.into_iter().find(|mode| env::var(MODE).is_ok_and(|name| name == mode.name()));
    let agent = Agent::bind(Config { allowed_users, mode, ..Config::default() }).unwrap();
    if let Ok(option) = env::var(FATAL_OPTION) {
        die_at(option.parse().unwrap());
    }
    eprintln!("{READY}");
    agent.run().unwrap();
    std::process::exit(0);
}

/// Has the kernel kill this process when it sets the TCP option.
fn die_at(option: u32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let require = |offset: usize, value, to_end| {
        [step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0), step(BPF_JMP | BPF_JEQ, value, to_end)]
    };
    let mut steps = [
        require(offset_of!(seccomp_data, nr), libc::SYS_setsockopt as u32, 5),
        require(offset_of!(seccomp_data, args) + 8, libc::IPPROTO_TCP as u32, 3),
        require(offset_of!(seccomp_data, args) + 16, option, 1),
        [step(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0), step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0)],
    ];
    let program = libc::sock_fprog { len: 8, filter: steps.as_flattened_mut().as_mut_ptr() };
    set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    // SAFETY: the kernel only reads `program` and the steps, which outlive the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) }, 0);
}
