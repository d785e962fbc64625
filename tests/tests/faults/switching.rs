//! A connection that moves between the kernel and a lane without pause.

use sidelane_testbed::Bypass;
use sidelane_tests::{EchoClient, Fate, Middle, PORT, Rig, duplex};

#[test]
fn ten_thousand_promotions_and_hand_backs_keep_every_byte() {
    const SWITCHES: u64 = 10_000;
    // A bare veth acknowledges within the sender's own system call, so nothing would be in flight.
    let (rig, middle) = Rig::around(Middle::between);
    let rig = rig.with_program("switcher");
    let server = rig.start(&rig.server, &format!("./switcher {PORT} {SWITCHES}"));
    rig.server.await_port(PORT);
    let stream = || {
        let client = EchoClient::new(&rig.client, rig.server.address(PORT));
        let bypass = Bypass::start(&rig.server, &rig.client);
        let bytes = duplex(&client.stream, 20_000, |_| !server.stdout().contains("switched")).unwrap();
        let share = bypass.share();
        client.finish();
        (bytes, share)
    };
    let ((bytes, share), _) = middle.relay(&rig, |_| Fate::Sound, stream);
    // Each rebuilding of the socket takes it out of the established state, which the kernel counts.
    let rebuilt = rig.server.counters().get("TcpEstabResets");

    let report = server.wait().success().stdout;
    let numbers: Vec<u64> = report.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let [switches, unread, in_flight] = numbers[..] else { panic!("{report}") };
    eprintln!("{bytes} bytes, {unread} and {in_flight} hand-backs with data unread and in flight, {share:.2} bypassed");
    assert!(switches == SWITCHES && rebuilt >= SWITCHES, "{switches} switches, {rebuilt} seen by the kernel");
    assert!(unread > SWITCHES / 20 && in_flight > SWITCHES / 20 && bytes > 10_000_000);
    assert!(share > 0.05, "the lane carried next to nothing");
}
