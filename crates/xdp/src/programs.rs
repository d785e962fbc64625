//! Loading the BPF programs and attaching them.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use aya::maps::{Map, MapData, XskMap};
use aya::programs::{SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader, include_bytes_aligned};
use rustix::io::Errno;
use sidelane_flow::Reason;
use sidelane_ring::shared::{Board, SharedBoard};

use crate::error::{Doing, Error};
use crate::filters::Filters;
use crate::link::{Hook, Link};
use crate::queue::{PATIENCE, while_busy};
use crate::steering::Steering;
use crate::variants::Variants;

const STEER: &str = "sidelane_steer";
const LINEAR: &str = "sidelane_linear";
const MUTE: &str = "sidelane_mute";

/// The attached programs of one interface, and their maps.
pub(crate) struct Programs {
    /// That of the XDP program comes first.
    pub links: Vec<Link>,
    /// Present in generic mode.
    variants: Option<Variants>,
    pub native: bool,
    pub steers_udp: bool,
    pub steering: Steering,
    pub filters: Filters,
    pub sockets: XskMap<MapData>,
    pub board: Arc<SharedBoard>,
    pub board_fd: OwnedFd,
}

impl Programs {
    /// Attaches in native mode if that is wanted and the driver takes it, else in generic mode.
    pub fn attach(interface: u32, native: bool) -> Result<Self, Error> {
        if native {
            match Self::link(load(true, false)?, interface, true, true) {
                Err(error) if error.reason() != Reason::OtherXdpProgram => {}
                outcome => return outcome,
            }
        }
        // A kernel in lockdown has BTF, but refuses a program that reads its memory.
        match Path::new("/sys/kernel/btf/vmlinux").exists().then(|| load(false, true)) {
            Some(Ok(object)) => Self::link(object, interface, false, true),
            Some(Err(error)) if error.reason() != Reason::DriverRefused => Err(error),
            _ => Self::link(load(false, false)?, interface, false, false),
        }
    }

    fn link(mut object: Ebpf, interface: u32, native: bool, steers_udp: bool) -> Result<Self, Error> {
        let mut take = |name| object.take_map(name).expect("maps.h defines the map");
        let filters = Filters::new(take("filters"))?;
        let sockets = take("sockets").try_into().doing("use the map of sockets")?;
        let Map::Array(array) = take("boards") else { unreachable!("maps.h defines an array") };
        let size = array.info().doing("inspect the board")?.value_size();
        assert_eq!(size as usize, size_of::<Board>(), "maps.h and sidelane-ring disagree about the board");
        let board_fd = array.fd().as_fd().try_clone_to_owned().doing("keep the board")?;
        let board = Arc::new(SharedBoard::map(board_fd.as_fd())?);
        let steering = Steering::new(take("flows4"), take("flows6"), board.clone())?;

        let program = |name| object.program(name).expect("programs.c defines the program").fd().doing("find a program");
        let attach = |name, hook, action| {
            let program = program(name)?;
            while_busy(PATIENCE, || Link::new(program.as_fd(), interface, hook).doing(action))
        };
        let mute = attach(MUTE, Hook::Egress, "attach the egress program").map_err(|error| match error {
            // A kernel from before tcx does not know the attach type.
            Error::System { action, errno: Some(Errno::INVAL), cause } => {
                Error::System { action, errno: Some(Errno::NOSYS), cause }
            }
            other => other,
        })?;
        let keep = |name| program(name)?.as_fd().try_clone_to_owned().doing("keep a program");
        let variants = if native { None } else { Some(Variants::new(keep(LINEAR)?, keep(STEER)?)) };
        let (name, hook) = if native { (STEER, Hook::NativeXdp) } else { (LINEAR, Hook::GenericXdp) };
        let links = vec![attach(name, hook, "attach the XDP program")?, mute];
        Ok(Self { links, variants, native, steers_udp, steering, filters, sockets, board, board_fd })
    }

    /// Runs the XDP program that suits the packets since the last call.
    pub fn follow_traffic(&mut self) {
        if let (Some(variants), Some(link)) = (&mut self.variants, self.links.first()) {
            let flag = &self.board.has_seen_large.0;
            variants.review(link, flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0);
        }
    }
}

fn load(native: bool, detect_merging: bool) -> Result<Ebpf, Error> {
    const ACTION: &str = "load the BPF programs";
    let detect_merging = u32::from(detect_merging);
    let mut loader = EbpfLoader::new();
    if detect_merging == 0 {
        // Nothing else reads the kernel's structures.
        loader.btf(None);
    }
    let code = include_bytes_aligned!(concat!(env!("OUT_DIR"), "/programs.o"));
    let mut object = loader.override_global("detect_merging", &detect_merging, true).load(code).doing(ACTION)?;
    for (name, program) in object.programs_mut() {
        match name {
            LINEAR if native => Ok(()),
            STEER | LINEAR => <&mut Xdp>::try_from(program).and_then(Xdp::load),
            _ => <&mut SchedClassifier>::try_from(program).and_then(SchedClassifier::load),
        }
        .doing(ACTION)?;
    }
    Ok(object)
}
