//! What a standby refuses.

use std::os::fd::{AsFd, BorrowedFd};

use sidelane_control::{Channel, Error, Reply, Request, Rescue, Stranded};
use sidelane_linux::repair::SavedOptions;

use crate::rig::*;

fn enter(client: &mut Client) -> Channel {
    client.requests.send(&Request::Standby, &[]).unwrap();
    Channel::new(client.requests.wait::<Reply>(PATIENCE).unwrap().1.pop().unwrap())
}

fn is_done(standby: &mut Channel, rescue: &Rescue, socket: BorrowedFd<'_>) -> bool {
    standby.send(rescue, &[socket]).unwrap();
    matches!(standby.wait(PATIENCE).unwrap().0, Reply::Done)
}

#[test]
fn it_acts_only_on_the_port_of_a_socket_of_its_own_host() {
    let rig = Rig::new();
    let (mut client, (ours, peer), (other, _peer), (udp, _)) = (rig.client(), rig.tcp(V4), rig.tcp(V4), rig.udp(V4));
    let (mut standby, saved) = (enter(&mut client), SavedOptions::read(ours.as_fd()).unwrap());
    for stranger in [peer.as_fd(), udp.as_fd()] {
        assert!(!is_done(&mut standby, &Rescue::BackOut(saved), stranger));
    }
    assert!(is_done(&mut standby, &Rescue::BackOut(saved), ours.as_fd()));

    let frozen = client.freeze(&ours).unwrap();
    let Frozen { path, socket, options, ref snapshot, .. } = frozen;
    let stranded = Stranded { interface: path.interface, socket, snapshot: snapshot.clone(), options };
    assert!(!is_done(&mut standby, &Rescue::Thaw(saved, Box::new(stranded)), other.as_fd()));
    client.thaw(frozen);
    assert_talks(&ours, &peer);
}

#[test]
fn nonsense_from_one_client_costs_the_others_nothing() {
    let rig = Rig::new();
    let (mut client, (ours, _peer)) = (rig.client(), rig.tcp(V4));
    let (mut vandal, mut standby) = (enter(&mut client), enter(&mut client));
    rustix::io::write(&vandal, &[0xff; 8]).unwrap();
    assert_eq!(vandal.wait::<Reply>(PATIENCE).unwrap_err(), Error::Closed);
    assert!(is_done(&mut standby, &Rescue::BackOut(SavedOptions::read(ours.as_fd()).unwrap()), ours.as_fd()));
}
