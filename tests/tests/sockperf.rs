//! Stock sockperf under the `latency` profile, against itself and against the plain kernel.

use sidelane_testbed::sockperf::PingPong;
use sidelane_testbed::{Link, Network};
use sidelane_tests::{LATENCY, Rig};

#[derive(Clone, Copy, PartialEq)]
enum Accelerated {
    Both,
    Client,
    Server,
}

const TCP: PingPong = PingPong {
    tcp: true,
    spin: false,
    group: None,
    client_launcher: &[],
    server_launcher: &[],
    options: &["--msg-size", "200", "--data-integrity"],
};
const UDP: PingPong = PingPong { tcp: false, ..TCP };

/// Without `queues` there is no link, and both ends are on one host.
fn ping_pong(run: PingPong, accelerated: Accelerated, queues: u32) {
    let rig = if queues == 0 { Rig::on(Network::local) } else { Rig::with(Link { queues, ..Link::default() }) };
    let launcher = rig.launcher(LATENCY);
    let client_launcher = if accelerated == Accelerated::Server { &[] } else { &launcher[..] };
    let server_launcher = if accelerated == Accelerated::Client { &[] } else { &launcher[..] };
    let report = PingPong { client_launcher, server_launcher, ..run }.run(&rig);

    assert_eq!(report.client_stderr(), "");
    // The kernel carries a group while the agent starts.
    let least = if run.group.is_some() { 0.9 } else { 0.99 };
    for (end, launcher, share) in
        [("client", client_launcher, report.client_bypass), ("server", server_launcher, report.server_bypass)]
    {
        match launcher {
            [] => assert!(share < 0.01, "not in the kernel: {share:.3} of the frames to the plain {end} missed it"),
            _ => assert!(share > least, "not bypassed: {share:.3} of the frames to the {end} missed the kernel"),
        }
    }
}

macro_rules! cases {
    ($($name:ident: $run:expr, $accelerated:ident, $queues:literal;)*) => {$(
        #[test]
        fn $name() {
            ping_pong($run, Accelerated::$accelerated, $queues);
        }
    )*};
}

cases! {
    tcp_to_sidelane: TCP, Both, 1;
    udp_to_sidelane: UDP, Both, 1;
    tcp_to_a_plain_server: TCP, Client, 1;
    udp_to_a_plain_server: UDP, Client, 1;
    tcp_from_a_plain_client: TCP, Server, 1;
    udp_from_a_plain_client: UDP, Server, 1;
    tcp_on_non_blocking_sockets: PingPong { spin: true, ..TCP }, Both, 1;
    udp_on_non_blocking_sockets: PingPong { spin: true, ..UDP }, Both, 1;
    tcp_on_one_host: TCP, Both, 0;
    tcp_to_sidelane_on_four_queues: TCP, Both, 4;
    udp_to_sidelane_on_four_queues: UDP, Both, 4;
    tcp_from_a_plain_client_on_four_queues: TCP, Server, 4;
    udp_from_a_plain_client_on_four_queues: UDP, Server, 4;
}

/// Both ends join the group and send to it.
#[test]
fn multicast_to_sidelane() {
    let options = &[UDP.options, &["--time", "4"]].concat();
    ping_pong(PingPong { options, group: Some([239, 18, 0, 1].into()), ..UDP }, Accelerated::Both, 1);
}
