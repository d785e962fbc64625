//! One end of the network, and the ways to act inside it.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, fs, io, panic, thread};

use aya::programs::{SchedClassifier, TcAttachType, TestRun, TestRunOptions};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::namespace::Namespace;
use crate::{Counters, PATIENCE, Process, eventually};

const LOOPBACK: &str = "lo";

/// A network namespace with one Ethernet interface. Dropping it kills every process inside.
#[derive(Clone)]
pub struct Host {
    namespace: Arc<Namespace>,
    number: u8,
    interface: &'static str,
    cpu: usize,
}

impl Host {
    pub(crate) fn new(number: u8, interface: &'static str) -> Self {
        let namespace = Namespace::new().unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => {
                panic!("making a network namespace needs root ({error}); `cargo xtask test` gets it through sudo")
            }
            _ => panic!("cannot make a network namespace: {error}"),
        });
        Self::within(Arc::new(namespace), number, interface)
    }

    /// The same host as seen on its loopback interface, with the CPU of the host of that `number`.
    pub(crate) fn local(&self, number: u8) -> Self {
        Self::within(self.namespace.clone(), number, LOOPBACK)
    }

    fn within(namespace: Arc<Namespace>, number: u8, interface: &'static str) -> Self {
        let allowed = sched_getaffinity(None).expect("reading the CPU affinity");
        let cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let host = Self { namespace, number, interface, cpu: cpus[usize::from(number - 1) % cpus.len()] };
        host.ip("link set lo up");
        host
    }

    /// The name of its end of the veth pair.
    pub fn interface(&self) -> &'static str {
        self.interface
    }

    /// Whether it is an end of a [local](crate::Network::local) network.
    pub fn is_local(&self) -> bool {
        self.interface == LOOPBACK
    }

    /// Its address in 198.18.0.0/24, unless it is local.
    pub fn ipv4(&self) -> Ipv4Addr {
        if self.is_local() { Ipv4Addr::LOCALHOST } else { Ipv4Addr::new(198, 18, 0, self.number) }
    }

    /// Its address in fd00:18::/64, unless it is local.
    pub fn ipv6(&self) -> Ipv6Addr {
        if self.is_local() {
            Ipv6Addr::LOCALHOST
        } else {
            Ipv6Addr::new(0xfd00, 0x18, 0, 0, 0, 0, 0, self.number.into())
        }
    }

    /// Its IPv4 address with `port`.
    pub fn address(&self, port: u16) -> SocketAddr {
        (self.ipv4(), port).into()
    }

    /// The CPU for its pinned work. The hosts of a network get different ones if the machine has two.
    pub fn cpu(&self) -> usize {
        self.cpu
    }

    /// A path that names the namespace to other programs, as in `ip link set NAME netns PATH`.
    pub fn namespace_path(&self) -> String {
        self.namespace.path()
    }

    /// Runs `work` on a new thread inside the host, and waits for it.
    ///
    /// The sockets, threads and processes that it makes stay inside, whoever uses them later. There
    /// `/proc/thread-self/net` describes the host, while `/proc/net` still follows the main thread.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = self.namespace.entrance();
        let inside = move || {
            enter().expect("entering the host");
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    /// [`run`](Self::run), on the host's [`cpu`](Self::cpu).
    pub fn run_pinned<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.run(|| {
            pin(self.cpu).expect("pinning a thread");
            work()
        })
    }

    /// A command that runs inside the host, with no input. Start it with [`Process`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // Servers and network tools live in sbin, which an ordinary user's PATH lacks.
        let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        path.push(":/usr/local/sbin:/usr/sbin:/sbin");
        command.env("PATH", path).stdin(Stdio::null());
        // SAFETY: the entrance only makes system calls.
        unsafe { command.pre_exec(self.namespace.entrance()) };
        command
    }

    /// [`command`](Self::command), on the host's [`cpu`](Self::cpu).
    pub fn pinned_command(&self, program: impl AsRef<OsStr>) -> Command {
        let (mut command, cpu) = (self.command(program), self.cpu);
        // SAFETY: pinning is one system call.
        unsafe { command.pre_exec(move || pin(cpu)) };
        command
    }

    /// Runs `program` with `words` split at white space, and returns its output. It must succeed.
    #[track_caller]
    pub fn tool(&self, program: &str, words: &str) -> String {
        Process::spawn(self.command(program).args(words.split_whitespace()), PATIENCE).wait().success().stdout
    }

    /// Runs `ip`, as in `host.ip("route show")`.
    #[track_caller]
    pub fn ip(&self, words: &str) -> String {
        self.tool("ip", words)
    }

    /// Runs `ethtool`.
    #[track_caller]
    pub fn ethtool(&self, words: &str) -> String {
        self.tool("ethtool", words)
    }

    /// Runs `nft` on a script, whose commands end at a semicolon or a line break.
    #[track_caller]
    pub fn nft(&self, script: &str) -> String {
        Process::spawn(self.command("nft").arg(script), PATIENCE).wait().success().stdout
    }

    /// Sets a parameter under `net.`, the only ones that belong to a namespace.
    pub fn sysctl(&self, name: &str, value: &str) {
        assert!(name.starts_with("net."), "{name} belongs to the whole machine");
        let written = self.run(|| fs::write(format!("/proc/sys/{}", name.replace('.', "/")), value));
        written.unwrap_or_else(|error| panic!("cannot set {name} to {value}: {error}"));
    }

    /// Whether a TCP socket listens on `port`, or a UDP socket is bound to it.
    pub fn has_port(&self, port: u16) -> bool {
        const TCP_LISTEN: &str = "0A";
        let suffix = format!(":{port:04X}");
        let holds = |table: &str| {
            let rows = fs::read_to_string(format!("/proc/thread-self/net/{table}")).expect("reading the socket table");
            rows.lines().skip(1).any(|row| {
                let fields: Vec<&str> = row.split_whitespace().collect();
                fields[1].ends_with(&suffix) && (table.starts_with("udp") || fields[3] == TCP_LISTEN)
            })
        };
        self.run(|| ["tcp", "tcp6", "udp", "udp6"].into_iter().any(holds))
    }

    /// Waits for [`has_port`](Self::has_port), which sends no packet.
    #[track_caller]
    pub fn await_port(&self, port: u16) {
        assert!(eventually(PATIENCE, || self.has_port(port)), "nothing came up on {}", self.address(port));
    }

    /// The kernel's counters, as they stand now.
    pub fn counters(&self) -> Counters {
        self.run(|| Counters::read(self.interface)).expect("reading the kernel's counters")
    }

    /// How many frames native XDP has redirected on its veth.
    pub fn redirected(&self) -> u64 {
        let counts = self.ethtool(&format!("-S {}", self.interface));
        counts.lines().filter_map(|line| line.split_once("xdp_redirect: ")?.1.parse::<u64>().ok()).sum()
    }

    /// Whether an XDP program is attached to the interface, in any mode.
    pub fn has_xdp(&self) -> bool {
        self.ip(&format!("link show {}", self.interface)).contains("prog/xdp")
    }

    /// The names of the interfaces that have a program at tcx egress, as each has that sidelane is attached to.
    pub fn attached(&self) -> Vec<String> {
        let links = self.ip("-brief link show");
        let names = links.lines().filter_map(|line| line.split(['@', ' ']).next());
        let has_program = |name: &&str| {
            // An interface may go while this looks.
            SchedClassifier::query_tcx(name, TcAttachType::Egress).is_ok_and(|(_, programs)| !programs.is_empty())
        };
        self.run(|| names.filter(has_program).map(Into::into).collect())
    }

    /// Whether sidelane has any program on the interface, in any mode.
    pub fn is_attached(&self) -> bool {
        let ingress = || SchedClassifier::query_tcx(self.interface, TcAttachType::Ingress).expect("listing programs").1;
        self.attached().iter().any(|name| name == self.interface)
            || self.run(|| !ingress().is_empty())
            || self.has_xdp()
    }

    /// Gives a frame to the programs at tcx ingress of the interface with this `index`, as one whose time the NIC has taken.
    /// The kernel never gets it.
    pub fn offer_stamped(&self, frame: &[u8], index: u32, nanoseconds: u64) {
        const DROP: u32 = 2;
        // An `__sk_buff`, with its `ifindex` and its `hwtstamp`.
        let context = [&[0; 40][..], &index.to_ne_bytes(), &[0; 140], &nanoseconds.to_ne_bytes()].concat();
        let takes = |info| {
            let options = TestRunOptions { data_in: Some(frame), ctx_in: Some(&context), ..TestRunOptions::new() };
            let program = SchedClassifier::from_program_info(info, "ingress".into()).expect("opening a program");
            program.test_run(options).expect("running a program").return_value == DROP
        };
        let programs =
            || SchedClassifier::query_tcx(self.interface, TcAttachType::Ingress).expect("listing programs").1;
        self.run(|| programs().into_iter().any(takes));
    }

    /// Whether an agent listens. Asking does not call on it.
    pub fn has_agent(&self) -> bool {
        let sockets = self.run(|| fs::read_to_string("/proc/thread-self/net/unix")).expect("reading the socket table");
        sockets.contains("@sidelane/agent")
    }

    /// The live processes inside, daemons included.
    pub fn pids(&self) -> Vec<u32> {
        self.namespace.pids().expect("listing /proc")
    }
}

fn pin(cpu: usize) -> io::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu);
    Ok(sched_setaffinity(None, &only)?)
}
