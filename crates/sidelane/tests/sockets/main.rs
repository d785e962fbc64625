//! The crate's sockets against a plain Linux peer, with the bypass proved by the kernel's counters.
//!
//! The runtime belongs to a process, so each case runs in a copy of this program inside the client's namespace.

mod native;
mod peer;

/// Declares a module in which `cases.rs` runs on `$net`. `$in_lane` says why a socket is not accelerated.
macro_rules! cases_on {
    ($module:ident, $($net:ident)::+, |$socket:ident| $in_lane:expr) => {
        mod $module {
            use $($net)::+::*;

            macro_rules! in_lane {
                ($target:expr) => {{
                    let $socket = &$target;
                    $in_lane
                }};
            }

            include!("cases.rs");
        }
    };
}

cases_on!(on_std, std::net, |_socket| Ok::<(), sidelane::Error>(()));
cases_on!(on_sidelane, sidelane::net, |socket| socket.acceleration());

use std::env;
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use sidelane_testbed::{Bypass, Network, Process, eventually};

type Case = (&'static str, fn());

const ROLE: &str = "SOCKETS_TEST_ROLE";
const LIMIT: Duration = Duration::from_secs(60);
/// A case's exchanges in the lane outweigh what it leaves to the kernel by at least this much.
const BYPASSED: f64 = 0.8;

fn main() {
    match env::var(ROLE).as_deref().map(|role| role.split_once(' ').unwrap()) {
        Ok(("agent", _)) => {
            let config = sidelane_agent::Config { allowed_users: vec![native::NOBODY], ..Default::default() };
            let agent = sidelane_agent::Agent::bind(config).unwrap();
            println!("listening");
            agent.run().unwrap();
        }
        Ok((suite, name)) => {
            let suites = [
                on_std::CASES,
                on_sidelane::CASES,
                native::BYPASSED,
                native::IN_KERNEL,
                native::ADMITTED,
                native::PRELOADED,
            ];
            let cases = match suite {
                "std" => &suites[..1],
                _ => &suites[1..],
            };
            cases.concat().into_iter().find(|(case, _)| *case == name).unwrap().1();
        }
        Err(_) => libtest_mimic::run(&Arguments::from_args(), trials()).exit(),
    }
}

fn trials() -> Vec<Trial> {
    let each = |cases: &'static [Case], check: fn(&str)| {
        cases.iter().map(move |(name, _)| {
            Trial::test(*name, move || {
                check(name);
                Ok(())
            })
        })
    };
    each(on_std::CASES, agrees_with_std)
        .chain(each(native::BYPASSED, |name| _ = bypassed(&Network::new(), name)))
        .chain(each(native::IN_KERNEL, |name| _ = in_kernel("sidelane", name)))
        .chain(each(native::ADMITTED, with_running_agent))
        .chain(each(native::PRELOADED, under_the_launcher))
        .collect()
}

fn spawn(network: &Network, suite: &str, name: &str) -> Process {
    let variables = [(ROLE, format!("{suite} {name}")), ("SIDELANE_KEEP_BULK", "1".into())];
    Process::spawn(network.client.command(env::current_exe().unwrap()).envs(variables), LIMIT)
}

/// Returns what the case printed and the peer saw, and the share of the peer's frames that bypassed the kernel.
fn run(network: &Network, suite: &str, name: &str) -> (String, f64) {
    let seen = network.server.run(peer::start);
    let bypass = Bypass::start(&network.client, &network.server);
    let mut transcript = spawn(network, suite, name).wait().success().stdout;
    if transcript.contains(peer::SENT_TO_SINK) {
        transcript += &seen.recv_timeout(LIMIT).expect("the sink's connection ends");
    }
    (transcript, bypass.share())
}

fn bypassed(network: &Network, name: &str) -> String {
    let (transcript, share) = run(network, "sidelane", name);
    assert!(share > BYPASSED, "only {share:.2} was bypassed");
    transcript
}

fn in_kernel(suite: &str, name: &str) -> String {
    let (transcript, share) = run(&Network::new(), suite, name);
    assert!(share < 1.0 - BYPASSED, "{share:.2} was bypassed");
    transcript
}

fn agrees_with_std(name: &str) {
    let (network, expected) = (Network::new(), in_kernel("std", name));
    assert_ne!(expected, "");
    let transcript = bypassed(&network, name);
    assert!(transcript == expected, "--- on std\n{expected}--- on sidelane\n{transcript}");
    assert!(eventually(Duration::from_secs(5), || !network.client.is_attached()), "the XDP program was left behind");
}

fn with_running_agent(name: &str) {
    let network = Network::new();
    let mut agent = spawn(&network, "agent", "");
    agent.await_output("listening");
    bypassed(&network, name);
}

fn under_the_launcher(name: &str) {
    let (network, program) = (Network::new(), env::current_exe().unwrap());
    let release = program.ancestors().nth(3).unwrap().join("release");
    let product = env::var_os("PRODUCT_DIR").map_or(release, Into::into);
    assert!(product.join("libsidelane_preload.so").exists(), "sidelane is not built; run `cargo xtask test`");
    network.server.run(peer::start);
    let bypass = Bypass::start(&network.client, &network.server);
    let mut command = network.client.command(product.join("sidelane"));
    command.args(["run", "--profile", "latency", "--"]).arg(program).env(ROLE, format!("sidelane {name}"));
    Process::spawn(&mut command, LIMIT).wait().success();
    assert!(bypass.share() > BYPASSED, "only {:.2} was bypassed", bypass.share());
}
