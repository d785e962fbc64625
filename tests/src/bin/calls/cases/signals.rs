//! Signals that meet a call.

use super::prelude::*;
use unsound::Call;

cases![
    interrupt,
    restart,
    restart_by_signal,
    never_restarted,
    partial_transfers,
    interrupted_accept,
    ignored_and_blocked,
    sent_to_the_process,
    dispositions,
    handler_uses_the_socket,
    storm,
    jump_out_of_a_handler,
];

fn interrupt() {
    signal::catch(SIGUSR1, 0);
    let interrupt = signal::aimed_here(SIGUSR1);
    for open in [accepted, udp] {
        let (s, peer) = open();
        see!(during(|| s.read(9), interrupt), during(|| s.recv_from(9, 0), interrupt));
        see!(during(|| s.recvmmsg(&[9], 0), interrupt), signal::caught());
        in_lane(s, &peer);
    }
}

fn outlasts_a_signal() {
    let interrupt = signal::aimed_here(SIGUSR1);
    for open in [accepted, udp] {
        let (s, peer) = open();
        let both = || {
            interrupt();
            pause();
            see!(signal::caught());
            peer.send(b"after");
        };
        see!(during(|| s.read(9), both));
        in_lane(s, &peer);
    }
}

fn restart() {
    signal::catch(SIGUSR1, SA_RESTART);
    outlasts_a_signal();
}

fn restart_by_signal() {
    signal::catch_the_old_way(SIGUSR1);
    outlasts_a_signal();
}

/// signal(7) lists the calls that `SA_RESTART` does not cover.
fn never_restarted() {
    let (s, peer) = accepted();
    let (epoll, interrupt) = (Epoll::of(s, EPOLLIN), signal::aimed_here(SIGUSR1));
    signal::catch(SIGUSR1, SA_RESTART);
    see!(during(|| poll(&[(s, POLLIN)], FOREVER), interrupt), during(|| select([&[s], &[], &[]], 5000), interrupt));
    see!(during(|| epoll.wait(FOREVER), interrupt), s.set_timeout(SO_RCVTIMEO, 5000), during(|| s.read(9), interrupt));
    in_lane(s, &peer);
}

fn partial_transfers() {
    let (s, peer) = narrow();
    let interrupt = signal::aimed_here(SIGUSR1);
    signal::catch(SIGUSR1, SA_RESTART);
    peer.send(b"part");
    see!(during(|| s.recv(9, MSG_WAITALL), interrupt));
    let bytes = vec![0; 4 << 20];
    let sent = during(|| s.write(&bytes), interrupt).unwrap();
    let queued = sent + fill(s);
    signal::catch(SIGUSR1, 0);
    see!((1..bytes.len()).contains(&sent), during(|| s.write(b"x"), interrupt));
    see!(peer.recv(queued).map(|got| got.0.len() == queued));
    in_lane(s, &peer);
}

fn interrupted_accept() {
    let ((s, peer), (listener, _)) = (accepted(), listening());
    signal::catch(SIGUSR1, 0);
    see!(during(|| listener.accept(0), signal::aimed_here(SIGUSR1)));
    in_lane(s, &peer);
}

fn ignored_and_blocked() {
    let (s, peer) = accepted();
    signal::catch(SIGUSR1, 0);
    signal::mask(&[SIGUSR1]);
    let noises = [SIGUSR1, SIGWINCH, SIGPIPE].map(signal::aimed_here);
    let all = || {
        noises.iter().for_each(|send| send());
        pause();
        peer.send(b"after");
    };
    see!(during(|| s.read(9), all), signal::caught(), signal::mask(&[]), signal::caught());
    in_lane(s, &peer);
}

/// While the program's only thread blocks it, no thread of sidelane's may take it.
fn sent_to_the_process() {
    let (s, peer) = accepted();
    signal::catch(SIGUSR1, 0);
    signal::mask(&[SIGUSR1]);
    signal::kill(SIGUSR1);
    see!(poll(&[(s, POLLIN)], 20), signal::caught(), ppoll(&[(s, POLLIN)], FOREVER, &[]), signal::caught());
    in_lane(s, &peer);
}

fn dispositions() {
    let (s, peer) = accepted();
    see!(
        [SIGHUP, SIGINT, SIGTERM, SIGABRT, SIGPIPE, SIGUSR1].map(|signal| signal::disposition(signal).0 == "another's")
    );
    signal::catch(SIGUSR1, SA_SIGINFO | SA_RESETHAND);
    see!(signal::disposition(SIGUSR1), during(|| s.read(9), signal::aimed_here(SIGUSR1)));
    see!(signal::last_code(), signal::disposition(SIGUSR1).0);
    signal::catch_the_old_way(SIGUSR2);
    see!(signal::disposition(SIGUSR2));
    in_lane(s, &peer);
}

fn handler_uses_the_socket() {
    let (s, peer) = accepted();
    signal::catch(SIGUSR1, 0);
    signal::speak_in_handler(s);
    see!(during(|| s.read(9), signal::aimed_here(SIGUSR1)), peer.recv(1));
    in_lane(s, &peer);
}

/// Handlers that send fall on every part of the calls that they interrupt, locked ones included.
fn storm() {
    let ((voice, listener), (s, peer)) = (accepted(), accepted());
    signal::catch(SIGALRM, SA_RESTART);
    signal::speak_in_handler(voice);
    signal::tick(200);
    let mut caught = 0;
    while caught < 200 {
        ping_pong(s, &peer);
        caught += signal::caught();
    }
    signal::tick(0);
    caught += signal::caught();
    see!(listener.recv(caught).map(|got| got.0.len() == caught), listener.hears_nothing());
    stayed();
}

fn jump_out_of_a_handler() {
    let (s, peer) = accepted();
    for call in Call::ALL {
        see!((call, unsound::jump_out(s, call)), signal::mask(&[]));
        in_lane(s, &peer);
    }
    see!(s.close(), peer.rest());
}
