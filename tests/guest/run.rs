//! An accelerated server from its attach to its exit, and what the host's own traffic sees of that.

use std::panic::{self, AssertUnwindSafe};
use std::time::Instant;
use std::{fs, thread};

use serde_json::Value;
use sidelane_testbed::{PATIENCE, Process, eventually};
use sidelane_tests::{EAGER, PORT, Rig, agent_pid};

use crate::agent::{self, Agent};
use crate::bystander::Bystander;
use crate::flows::Flows;
use crate::machine;
use crate::pings::Pings;

/// IPv4's and UDP's.
const HEADERS: usize = 28;

/// How the server's interface comes to be attached.
#[derive(Clone, Copy)]
pub enum Attach<'a> {
    /// At its first flow, by an agent that the program starts.
    OnDemand,
    /// By `sidelane agent --interface`, with these further flags.
    Named(&'a str),
}

/// The host's own traffic and links.
struct Witness<'a> {
    rig: &'a Rig,
    pings: Pings,
    bystander: Bystander,
    carrier_changes: Vec<(String, usize)>,
    /// Attaching and detaching native XDP may reset the link.
    is_native: bool,
    started: Instant,
}

impl<'a> Witness<'a> {
    fn new(rig: &'a Rig, is_native: bool) -> Self {
        let (pings, bystander) = (Pings::start(rig), Bystander::connect(rig));
        Self { rig, pings, bystander, carrier_changes: carrier_changes(rig), is_native, started: Instant::now() }
    }

    /// Runs `work`, which attaches or detaches, under traffic.
    #[track_caller]
    fn across<T>(&mut self, when: &str, work: impl FnOnce() -> T) -> T {
        let outcome = self.bystander.during(work);
        if self.is_native {
            self.resume(when);
        }
        self.assert_unharmed(when);
        outcome
    }

    #[track_caller]
    fn resume(&mut self, when: &str) {
        self.pings.resume(when);
        self.carrier_changes = carrier_changes(self.rig);
    }

    #[track_caller]
    fn assert_unharmed(&self, when: &str) {
        self.pings.assert_none_lost(when);
        assert_eq!(carrier_changes(self.rig), self.carrier_changes, "a carrier changed {when}");
        println!("{:4.1} s: the host is unharmed {when}", self.started.elapsed().as_secs_f64());
    }
}

/// Of each of the server's devices.
fn carrier_changes(rig: &Rig) -> Vec<(String, usize)> {
    let devices = rig.server.run(|| fs::read_dir("/sys/class/net")).unwrap().map(Result::unwrap);
    let names =
        devices.filter(|it| it.file_type().unwrap().is_symlink()).map(|it| it.file_name().into_string().unwrap());
    names.map(|name| (name.clone(), machine::attribute(&rig.server, &name, "carrier_changes"))).collect()
}

pub struct Run<'a> {
    rig: &'a Rig,
    witness: Witness<'a>,
    flows: Flows,
    mirror: Process,
    agent: Option<Agent>,
}

impl<'a> Run<'a> {
    /// Starts the server, and asserts that its interface gets `mode`.
    #[track_caller]
    pub fn start(rig: &'a Rig, attach: Attach, mode: &str) -> Self {
        let mut witness = Witness::new(rig, mode != "tc");
        let (agent, mirror, flows) = witness.across("at the attach", || {
            let agent = match attach {
                Attach::OnDemand => None,
                Attach::Named(flags) => Some(Agent::start(rig, &rig.server, flags, &[])),
            };
            let mut mirror = rig.launch(&rig.server, EAGER, &format!("mirror {PORT} --epoll"));
            mirror.await_output("ready");
            let mut flows = Flows::new(&rig.client, rig.server.address(PORT));
            let has_lane = eventually(PATIENCE, || {
                flows.echo_tcp(1);
                status(rig)["lanes"].as_u64() > Some(0)
            });
            assert!(has_lane, "the server got no lane:\n{}", rig.status(""));
            (agent, mirror, flows)
        });
        let status = status(rig);
        agent::report(status["mode"].as_str().unwrap_or("none"));
        assert_eq!(status["mode"], mode, "{status}");
        assert!(agent.iter().all(|agent| agent.mode(&rig.server) == mode), "the log and the status disagree");
        assert!(rig.server.is_attached());
        assert_eq!(rig.server.has_xdp(), mode != "tc", "whether the kernel shows an XDP program");
        Self { rig, witness, flows, mirror, agent }
    }

    /// Asserts that `sidelane status` says why the mode is not a faster one.
    #[track_caller]
    pub fn assert_explained(&self) {
        let status = status(self.rig);
        assert!(status["why"].as_str().is_some_and(|why| !why.is_empty()), "{status}");
        println!("{} mode, because {}", status["mode"], status["why"]);
    }

    /// Asserts that the flows bypass the kernel, and that the host's traffic goes on beside them.
    #[track_caller]
    pub fn check(&mut self) {
        let Self { rig, witness, flows, .. } = self;
        if let Err(cause) = panic::catch_unwind(AssertUnwindSafe(|| flows.await_bypass(&rig.server))) {
            eprintln!("{}", rig.status(""));
            panic::resume_unwind(cause);
        }
        let longest = machine::attribute(&rig.server, rig.server.interface(), "mtu") - HEADERS;
        witness.bystander.during(|| (0..10).for_each(|_| flows.echo(longest)));
        witness.bystander.copy();
        flows.echo(longest);
        witness.assert_unharmed("during the run");
    }

    /// Runs `outage`, which may lose frames, while the connections are busy. They must all survive it.
    #[track_caller]
    pub fn survive(&mut self, outage: impl FnOnce() + Send) {
        let Self { witness, flows, .. } = self;
        witness.bystander.during(|| {
            thread::scope(|scope| {
                let outage = scope.spawn(outage);
                while !outage.is_finished() {
                    flows.echo_tcp(1400);
                }
            });
        });
        witness.resume("after the outage");
    }

    /// Ends the server and its agent, and asserts that they leave the host as it was.
    #[track_caller]
    pub fn finish(self) {
        let Self { rig, mut witness, flows, mirror, agent } = self;
        witness.across("at the exit", || {
            drop((flows, mirror, agent));
            let has_left = || agent_pid(&rig.server).is_none() && !rig.server.is_attached();
            assert!(eventually(PATIENCE, has_left), "the interface is still attached");
        });
        witness.bystander.copy();
        witness.assert_unharmed("after the exit");
    }
}

/// What `sidelane status` says of the server's interface, or null.
fn status(rig: &Rig) -> Value {
    let all: Value = serde_json::from_str(&rig.status("--json")).unwrap();
    let mut interfaces = all["interfaces"].as_array().unwrap().iter();
    interfaces.find(|interface| interface["name"] == rig.server.interface()).cloned().unwrap_or_default()
}
