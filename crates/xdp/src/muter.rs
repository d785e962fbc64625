//! Keeps the kernel from sending on a connection that is thawed without the agent that steered it.

use std::os::fd::{AsFd, OwnedFd};

use aya::maps::{Map, MapData};
use aya::programs::SchedClassifier;
use sidelane_flow::{Flow, Mode};

use crate::error::{Doing, Error};
use crate::link::{Hook, Link};
use crate::programs::{MUTE, load_object};
use crate::steering::{MUTED, Route, Steering};

/// An interface's egress program, and the maps that it reads. It steers nothing, and needs no queue.
pub struct Muter {
    steering: Steering,
    /// Closing it detaches the program, unless an agent has it too.
    _link: OwnedFd,
}

impl Muter {
    /// Attaches a program of its own.
    pub fn attach(index: u32) -> Result<Self, Error> {
        const ACTION: &str = "attach the egress program";
        let mut object = load_object(Mode::Tc, 0)?;
        let program = object.program_mut(MUTE).expect("the object has the program");
        <&mut SchedClassifier>::try_from(&mut *program).and_then(SchedClassifier::load).doing(ACTION)?;
        let link = Link::create(program.fd().doing(ACTION)?.as_fd(), index, Hook::Egress).doing(ACTION)?;
        Ok(Self { steering: Steering::of(&mut object)?, _link: link })
    }

    /// Takes over from an agent that has died, with what [`Interface::muter_fds`](crate::Interface::muter_fds) gave.
    pub fn inherit([link, v4, v6, editions]: [OwnedFd; 4]) -> Result<Self, Error> {
        let open = |fd| MapData::from_fd(fd).doing("open an agent's map");
        let steering = Steering::new(Map::HashMap(open(v4)?), Map::HashMap(open(v6)?), Map::Array(open(editions)?))?;
        Ok(Self { steering, _link: link })
    }

    /// Starts or stops dropping what the kernel sends on a flow.
    pub fn set(&self, flow: &Flow, is_muted: bool) -> Result<(), Error> {
        self.steering.edit(flow, |_| is_muted.then_some(Route { latch: 0, lane: 0, flags: MUTED, mac: [0; 6] }))
    }
}
