//! Loading the BPF programs and attaching them.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aya::maps::{Map, MapData, XskMap};
use aya::programs::{SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use sidelane_flow::{Flow, Mode};
use sidelane_ring::shared::{Board, HEADROOM, Layout, Shared};

use crate::error::{Doing, Error};
use crate::filters::Filters;
use crate::link::{Hook, Link};
use crate::mapped::MappedRings;
use crate::owners;
use crate::queue::{PATIENCE, while_busy};
use crate::steering::Steering;

const COPY: &str = "sidelane_copy";
const STEER: &str = "sidelane_steer";
pub(crate) const MUTE: &str = "sidelane_mute";
const OWN: &str = "sidelane_own";
const LOADING: &str = "load the BPF programs";

/// The programs of one interface, and their maps.
pub(crate) struct Programs {
    /// That of the ingress program comes first.
    pub links: Vec<Link>,
    object: Ebpf,
    pub ingress: Ingress,
    pub steering: Steering,
    pub filters: Filters,
    pub board: Shared<Board>,
    pub board_fd: OwnedFd,
}

/// Where the ingress program puts a lane's frames.
pub(crate) enum Ingress {
    Mapped(MappedRings),
    Sockets { sockets: XskMap<MapData>, gauges: OwnedFd },
}

impl Programs {
    pub fn load(mode: Mode, layout: Layout) -> Result<Self, Error> {
        let mut object = load_object(mode, layout.frame - HEADROOM as u32)?;
        for (name, program) in object.programs_mut() {
            match name {
                STEER => <&mut Xdp>::try_from(program).and_then(Xdp::load),
                _ => <&mut SchedClassifier>::try_from(program).and_then(SchedClassifier::load),
            }
            .doing(LOADING)?;
        }

        let steering = Steering::of(&mut object)?;
        let mut take = |name| object.take_map(name).expect("the programs define the map");
        let ingress = match mode {
            Mode::Tc => {
                Ingress::Mapped(MappedRings(Arc::new([descriptor(take("rings"))?, descriptor(take("bells"))?])))
            }
            _ => Ingress::Sockets {
                sockets: take("sockets").try_into().doing("use the map of sockets")?,
                gauges: descriptor(take("gauges"))?,
            },
        };
        let board_fd = descriptor(take("boards"))?;
        let board = Shared::map(board_fd.as_fd(), 0, "the board")?;
        let filters = Filters::new(take("filters"))?;
        Ok(Self { links: Vec::new(), object, ingress, steering, filters, board, board_fd })
    }

    pub fn ids(&self) -> Vec<u32> {
        self.object.programs().filter_map(|(_, program)| Some(program.info().ok()?.id())).collect()
    }

    pub fn note_owner(&self, flow: &Flow, latch: u32) -> Result<(), Error> {
        let program = self.object.program(OWN).expect("the object has the program").fd().doing(LOADING)?;
        owners::note(program.as_fd(), flow, latch)
    }

    pub fn attach(&mut self, interface: u32) -> Result<(), Error> {
        let attach = |name, hook, action| {
            let program = self.object.program(name).expect("the object has the program").fd().doing(action)?;
            while_busy(PATIENCE, || Link::create(program.as_fd(), interface, hook).map(Link).doing(action))
        };
        let mute = attach(MUTE, Hook::Egress, "attach the egress program")?;
        let ingress = match self.ingress {
            Ingress::Mapped(_) => attach(COPY, Hook::Ingress, "attach the ingress program")?,
            Ingress::Sockets { .. } => attach(STEER, Hook::NativeXdp, "attach the XDP program")?,
        };
        self.links = vec![ingress, mute];
        Ok(())
    }
}

/// Makes the maps of a mode's programs. Under XDP, a frame beyond `longest` stays with the kernel.
pub(crate) fn load_object(mode: Mode, longest: u32) -> Result<Ebpf, Error> {
    let mut loader = EbpfLoader::new();
    // No program reads the kernel's structures.
    loader.btf(None);
    match mode {
        Mode::Tc => loader.load(include_bytes_aligned!(concat!(env!("OUT_DIR"), "/tc.o"))),
        _ => loader
            .override_global("longest", &longest, true)
            .load(include_bytes_aligned!(concat!(env!("OUT_DIR"), "/xdp.o"))),
    }
    .doing(LOADING)
}

pub(crate) fn descriptor(map: Map) -> Result<OwnedFd, Error> {
    let (Map::Array(data) | Map::ArrayOfMaps(data)) = map else { unreachable!("the programs define an array") };
    data.fd().as_fd().try_clone_to_owned().doing("keep a map")
}
