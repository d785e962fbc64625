//! A path so long that the windows must grow.

use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use sidelane_testbed::Signal;
use sidelane_tests::{EchoClient, Middle, PORT, Rig, Share, duplex, start_agent};

use crate::serve;

/// Twice the window that a lane begins with.
const GROWN: u32 = 512 << 10;
/// Many times what it takes to get there.
const ENOUGH: usize = 100_000_000;

/// The window that the other end offers.
fn offered(stream: &TcpStream) -> u32 {
    /// The place of `tcpi_snd_wnd` in `tcp_info`, in words.
    const SND_WND: usize = 57;
    let mut info = [0u32; SND_WND + 1];
    let (fd, mut length) = (stream.as_raw_fd(), size_of_val(&info) as u32);
    // SAFETY: the buffer is of the stated length.
    let outcome = unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut length) };
    assert_eq!(outcome, 0);
    info[SND_WND]
}

#[test]
fn a_window_grows_on_a_long_path_and_is_handed_back_in_full_flight() {
    let (rig, middle) = Rig::around(Middle::between);
    let agent = start_agent(&rig, &rig.server, "");
    let (rig, _server) = serve(rig);
    middle.delay(&rig, Duration::from_millis(25), || {
        let client = EchoClient::new(&rig.client, rig.server.address(PORT));
        let stream = &client.stream;
        let until_grown = |read| read < ENOUGH && (read < 5_000_000 || offered(stream) < GROWN);
        Share::during(&rig.server, &rig.client, || _ = duplex(stream, 8 << 20, until_grown).unwrap()).assert_bypassed();
        assert!(offered(stream) >= GROWN, "the window is {}", offered(stream));

        let mut agent = Some(agent);
        let through_the_hand_back = |read| {
            if let Some(agent) = agent.take_if(|_| read > 3_000_000) {
                agent.signal(Signal::TERM);
                agent.wait();
            }
            read < 10_000_000
        };
        duplex(stream, 8 << 20, through_the_hand_back).unwrap();
        Share::during(&rig.server, &rig.client, || _ = duplex(stream, 8 << 20, until_grown).unwrap())
            .assert_in_kernel();
        assert!(offered(stream) >= GROWN, "the kernel's window is {}", offered(stream));
        client.finish();
    });
}
