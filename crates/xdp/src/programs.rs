//! Loading the BPF programs and attaching them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aya::maps::{Map, MapData, XskMap};
use aya::programs::{Program, SchedClassifier};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use sidelane_flow::{Flow, Mode};
use sidelane_ring::shared::{Board, HEADROOM, Layout, Shared};

use crate::error::{Doing, Error};
use crate::filters::Filters;
use crate::link::{Hook, Link};
use crate::mapped::Arrays;
use crate::queue::{PATIENCE, while_busy};
use crate::steering::Steering;
use crate::{bound, bpf, owners};

static XDP_FILE: &[u8] = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/xdp.o"));

const COPY: &str = "sidelane_copy";
const STEER: &str = "sidelane_steer";
pub(crate) const MUTE: &str = "sidelane_mute";
const OWN: &str = "sidelane_own";
pub(crate) const LOADING: &str = "load the BPF programs";

/// The programs of one interface, and their maps.
pub(crate) struct Programs {
    /// That of the egress program comes first.
    pub links: Vec<Link>,
    object: Ebpf,
    /// The XDP program as it was bound to the device, or why that failed. The object's own is then not loaded.
    pub bound: Option<Result<OwnedFd, String>>,
    pub rings: Arrays<2>,
    pub native: Option<Native>,
    pub steering: Steering,
    pub filters: Filters,
    pub board: Shared<Board>,
    pub board_fd: OwnedFd,
}

/// Where the XDP program puts a lane's frames.
pub(crate) struct Native {
    pub sockets: XskMap<MapData>,
    pub gauges: OwnedFd,
}

impl Programs {
    /// An interface whose driver tells XDP the times of frames is `timed`.
    pub fn load(mode: Mode, layout: Layout, timed: Option<u32>) -> Result<Self, Error> {
        let mut object = load_object(mode, layout.frame - HEADROOM as u32)?;
        let bind = |interface| bound::load(XDP_FILE, &object, STEER, interface).map_err(|error| error.to_string());
        let bound = timed.filter(|_| mode != Mode::Tc).map(bind);
        load_all(&mut object, matches!(bound, Some(Ok(_))).then_some(STEER))?;
        let steering = Steering::of(&mut object)?;
        let mut take = |name| object.take_map(name).expect("the programs define the map");
        let rings = Arrays(Arc::new([descriptor(take("rings"))?, descriptor(take("bells"))?]));
        let native = match mode {
            Mode::Tc => None,
            _ => Some(Native {
                sockets: take("sockets").try_into().doing("use the map of sockets")?,
                gauges: descriptor(take("gauges"))?,
            }),
        };
        let board_fd = descriptor(take("boards"))?;
        let board = Shared::map(board_fd.as_fd(), 0, "the board")?;
        let filters = Filters::new(take("filters"))?;
        Ok(Self { links: Vec::new(), object, bound, rings, native, steering, filters, board, board_fd })
    }

    pub fn ids(&self) -> Vec<u32> {
        let bound = self.bound().and_then(|program| bpf::id_of(program).ok());
        ids(&self.object).into_iter().chain(bound).collect()
    }

    pub fn bound(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bound.as_ref()?.as_ref().ok()?.as_fd())
    }

    pub fn note_owner(&self, flow: &Flow, interface: u32, latch: u32) -> Result<(), Error> {
        owners::note(program(&self.object, OWN)?, flow, interface, latch)
    }

    pub fn attach(&mut self, interface: u32) -> Result<(), Error> {
        let attach = |name, hook, action| {
            let program = self.bound().filter(|_| name == STEER).map_or_else(|| program(&self.object, name), Ok)?;
            while_busy(PATIENCE, || Link::create(program, interface, hook).map(Link).doing(action))
        };
        let mut links = vec![
            attach(MUTE, Hook::Egress, "attach the egress program")?,
            attach(COPY, Hook::Ingress, "attach the ingress program")?,
        ];
        if self.native.is_some() {
            links.push(attach(STEER, Hook::NativeXdp, "attach the XDP program")?);
        }
        self.links = links;
        Ok(())
    }
}

/// Has the kernel verify each of an object's programs, but for an `exception`.
pub(crate) fn load_all(object: &mut Ebpf, exception: Option<&str>) -> Result<(), Error> {
    object.programs_mut().filter(|(name, _)| Some(*name) != exception).try_for_each(|(_, program)| {
        match program {
            Program::Xdp(program) => program.load(),
            Program::SocketFilter(program) => program.load(),
            other => <&mut SchedClassifier>::try_from(other).and_then(SchedClassifier::load),
        }
        .doing(LOADING)
    })
}

/// A program that has been loaded.
pub(crate) fn program<'a>(object: &'a Ebpf, name: &str) -> Result<BorrowedFd<'a>, Error> {
    Ok(object.program(name).expect("the object has the program").fd().doing(LOADING)?.as_fd())
}

pub(crate) fn ids(object: &Ebpf) -> Vec<u32> {
    object.programs().filter_map(|(_, program)| Some(program.info().ok()?.id())).collect()
}

/// Makes the maps of a mode's programs. Under XDP, a frame beyond `longest` stays with the kernel.
pub(crate) fn load_object(mode: Mode, longest: u32) -> Result<Ebpf, Error> {
    let mut loader = EbpfLoader::new();
    // No program reads the kernel's structures.
    loader.btf(None);
    match mode {
        Mode::Tc => loader.load(include_bytes_aligned!(concat!(env!("OUT_DIR"), "/tc.o"))),
        _ => loader.override_global("longest", &longest, true).load(XDP_FILE),
    }
    .doing(LOADING)
}

pub(crate) fn descriptor(map: Map) -> Result<OwnedFd, Error> {
    let (Map::Array(data) | Map::ArrayOfMaps(data)) = map else { unreachable!("the programs define an array") };
    data.fd().as_fd().try_clone_to_owned().doing("keep a map")
}
