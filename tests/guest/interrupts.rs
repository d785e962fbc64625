//! `poll` on a zero-copy socket wakes the driver, and igb does that by raising the queue's interrupt.

use std::time::Duration;
use std::{array, fs, thread};

use sidelane_testbed::Host;
use sidelane_tests::{EAGER, Echoes, PORT, UdpClient};

use crate::agent::{Agent, ZERO_COPY};
use crate::machine::{self, IGB_QUEUES};

const SLEEPS: u64 = 200;
/// Far longer than the server spins.
const PAUSE: Duration = Duration::from_millis(10);

/// The interrupts of each of the host's queues, over all CPUs. A queue has a vector for each direction, or one for both.
fn interrupts(host: &Host) -> [u64; IGB_QUEUES] {
    let (table, name) = (fs::read_to_string("/proc/interrupts").unwrap(), format!(" {}-", host.interface()));
    let total = |row: &str| row.split_whitespace().skip(1).map_while(|count| count.parse::<u64>().ok()).sum::<u64>();
    array::from_fn(|queue| {
        table.lines().filter(|row| row.contains(&name) && row.ends_with(&format!("-{queue}"))).map(total).sum()
    })
}

/// How many each queue raised during `work`, in rising order.
fn raised(host: &Host, work: impl FnOnce()) -> [u64; IGB_QUEUES] {
    let before = interrupts(host);
    work();
    let after = interrupts(host);
    let mut raised = array::from_fn(|queue| after[queue] - before[queue]);
    raised.sort_unstable();
    raised
}

#[test]
fn a_program_that_sleeps_leaves_the_idle_queues_alone() {
    let rig = &machine::rig();
    let _agent = Agent::start(rig, &rig.server, "", &[ZERO_COPY]);
    for (port, waits) in [(PORT, ""), (PORT + 1, "--epoll")] {
        let mut mirror = rig.launch(&rig.server, EAGER, &format!("mirror {port} {waits}"));
        mirror.await_output("ready");
        let mut flow = UdpClient::new(&rig.client, rig.server.address(port));
        // The attach has reset the link.
        flow.recover();
        flow.await_bypass(&rig.server);

        let idle = raised(&rig.server, || thread::sleep(PAUSE * SLEEPS as u32));
        let busy = raised(&rig.server, || {
            for _ in 0..SLEEPS {
                thread::sleep(PAUSE);
                flow.echo(1);
            }
        });
        println!("interrupts by queue: {idle:?} while idle, {busy:?} for {SLEEPS} exchanges");
        // The driver's watchdog raises one on each queue every 2 s.
        assert!(idle[IGB_QUEUES - 1] < SLEEPS / 4, "an idle program raises interrupts");
        // The flow arrives on one queue and may leave by another.
        assert!(busy[1] < SLEEPS / 4, "a sleep raises interrupts on idle queues");
        // An exchange takes seven: the arrival, the kick and the completion, and both vectors for each of the two times
        // that epoll polls the socket that had the frame.
        assert!((SLEEPS..9 * SLEEPS).contains(&busy.iter().sum()), "a sleep raises interrupts on the flow's queues");
    }
}
