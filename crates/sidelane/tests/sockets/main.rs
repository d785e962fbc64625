//! The crate's sockets against a plain Linux peer, with the bypass proved by the kernel's counters.
//!
//! The runtime belongs to a process, so each case runs in a copy of this program inside the client's namespace.

macro_rules! cases {
    ($($name:ident)*) => {
        &[$((stringify!($name), $name)),*]
    };
}

/// Adds results to a case's transcript.
macro_rules! show {
    ($($value:expr),* $(,)?) => {{
        $(println!("{} = {:?}", stringify!($value), $value.map_err(|error| (error.kind(), error.raw_os_error())));)*
    }};
}

/// Declares a module in which `$body` runs on what `$net` has. `$in_lane` says why a socket is not accelerated.
macro_rules! cases_on {
    ($module:ident, $body:literal, $($net:ident)::+, |$socket:ident| $in_lane:expr) => {
        mod $module {
            use $($net)::+::*;

            macro_rules! in_lane {
                ($target:expr) => {{
                    let $socket = &$target;
                    $in_lane
                }};
            }

            include!($body);
        }
    };
}

mod building;
mod event_loops;
mod native;
mod peer;

cases_on!(on_std, "cases.rs", std::net, |_socket| Ok::<(), sidelane::Error>(()));
cases_on!(on_sidelane, "cases.rs", sidelane::net, |socket| socket.acceleration());
cases_on!(on_tokio, "tokio_cases.rs", tokio::net, |_socket| Ok::<(), sidelane::Error>(()));
cases_on!(on_our_tokio, "tokio_cases.rs", sidelane::tokio::net, |socket| socket.acceleration());
cases_on!(on_mio, "mio_cases.rs", mio, |_socket| Ok::<(), sidelane::Error>(()));
cases_on!(on_our_mio, "mio_cases.rs", sidelane::mio, |socket| socket.acceleration());

use std::env;
use std::time::Duration;

use libtest_mimic::{Arguments, Trial};
use sidelane_testbed::{Bypass, Network, Process, eventually};

type Case = (&'static str, fn());

const ROLE: &str = "SOCKETS_TEST_ROLE";
const LIMIT: Duration = Duration::from_secs(60);
/// A case's exchanges in the lane outweigh what it leaves to the kernel by at least this much.
const BYPASSED: f64 = 0.8;

/// The bodies that also run on our types, as they run on the types that those mirror.
const MODELS: [&[Case]; 3] = [on_std::CASES, on_tokio::CASES, on_mio::CASES];
/// The cases without a model that must bypass the kernel.
const NATIVE: [&[Case]; 3] = [native::BYPASSED, building::BYPASSED, event_loops::BYPASSED];

fn main() {
    match env::var(ROLE).as_deref().map(|role| role.split_once(' ').unwrap()) {
        Ok(("agent", _)) => {
            let config = sidelane_agent::Config { allowed_users: vec![native::NOBODY], ..Default::default() };
            let agent = sidelane_agent::Agent::bind(config).unwrap();
            println!("listening");
            agent.run().unwrap();
        }
        Ok((suite, name)) => {
            let ours = [on_sidelane::CASES, on_our_tokio::CASES, on_our_mio::CASES];
            let others = [native::IN_KERNEL, native::ADMITTED, native::PRELOADED];
            let cases = if suite == "model" { MODELS.concat() } else { [ours, NATIVE, others].concat().concat() };
            cases.into_iter().find(|(case, _)| *case == name).unwrap().1();
        }
        Err(_) => libtest_mimic::run(&Arguments::from_args(), trials()).exit(),
    }
}

/// For results whose error is the kernel's or the library's, as chance or the build has it.
fn kind_alone<T>(result: std::io::Result<T>) -> std::io::Result<T> {
    result.map_err(|error| error.kind().into())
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
    (MODELS.into_iter().flat_map(|cases| each(cases, agrees_with_its_model)))
        .chain(NATIVE.into_iter().flat_map(|cases| each(cases, |name| _ = bypassed(&Network::new(), name))))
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

fn agrees_with_its_model(name: &str) {
    let (network, expected) = (Network::new(), in_kernel("model", name));
    assert_ne!(expected, "");
    let transcript = bypassed(&network, name);
    assert!(transcript == expected, "--- on the model\n{expected}--- on sidelane\n{transcript}");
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
