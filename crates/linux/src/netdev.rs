//! What a network device's driver offers and how it is set. Asking changes nothing, and needs no privilege.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::netlink::IFLA_XDP;
use rustix::net::netlink;

use crate::ethtool::{Ethtool, Reading};
use crate::netlink::{Attributes, Netlink, Request};
use crate::routing::{LINK_HEADER, Link, link_request};

const GENERIC_HEADER: usize = 4;

/// A device, as far as its driver answers.
#[derive(Clone, Debug, Default)]
pub struct Device {
    /// The name of its driver.
    pub driver: Option<String>,
    /// How many queues it receives on.
    pub queues: u32,
    /// What its driver can do with XDP.
    pub xdp: Option<XdpFeatures>,
    /// The XDP program that is attached to it.
    pub program: Option<Program>,
    /// How it delays the interrupt for a received frame.
    pub coalescing: Option<Coalescing>,
}

/// The `xdp-features` of the `netdev` netlink family.
#[derive(Clone, Copy, Debug, Default)]
pub struct XdpFeatures {
    /// Whether native XDP can redirect, as AF_XDP needs.
    pub redirect: bool,
    /// Whether AF_XDP works without a copy.
    pub zero_copy: bool,
    /// Whether it does so for a packet that takes several frames.
    pub zero_copy_chains: bool,
}

/// An attached XDP program.
#[derive(Clone, Debug)]
pub struct Program {
    /// Its id, unless several are attached in different modes.
    pub id: Option<u32>,
    /// Its name, which only `CAP_SYS_ADMIN` may read.
    pub name: Option<String>,
}

/// The receive side of `ethtool -c`.
#[derive(Clone, Copy, Debug)]
pub struct Coalescing {
    /// `rx-usecs`.
    pub microseconds: u32,
    /// `adaptive-rx`.
    pub adaptive: bool,
}

impl Device {
    /// Asks about a link of the calling thread's namespace.
    pub fn read(link: &Link) -> Self {
        let ethtool = Ethtool::open(link.index).ok();
        let ask = |command| ethtool.as_ref()?.read(command).ok();
        Self {
            driver: ask(Reading::Driver).map(|words| c_string(words.map(u32::to_ne_bytes)[1..9].as_flattened())),
            queues: ask(Reading::Channels).map_or(1, |[_, _, _, _, _, rx, _, _, combined, ..]| (rx + combined).max(1)),
            xdp: xdp_features(link.index),
            program: program(link.index),
            coalescing: ask(Reading::Coalescing)
                .map(|words| Coalescing { microseconds: words[1], adaptive: words[10] != 0 }),
        }
    }
}

/// The numbers are those of `linux/netdev.h`.
fn xdp_features(index: u32) -> Option<XdpFeatures> {
    const DEV_GET: u8 = 1;
    const IFINDEX: u16 = 1;
    const FEATURES: u16 = 3;
    const ZC_MAX_SEGS: u16 = 4;
    const REDIRECT: u64 = 2;
    const XSK_ZEROCOPY: u64 = 8;
    let mut socket = Netlink::open(Some(netlink::GENERIC), &[]).ok()?;
    let request = Request::new(libc::GENL_ID_CTRL as u16, 0, &[libc::CTRL_CMD_GETFAMILY as u8, 1, 0, 0]);
    let family = socket.ask(request.with(libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0"), |body| {
        Attributes::after(GENERIC_HEADER, body).array(libc::CTRL_ATTR_FAMILY_ID as u16).map(u16::from_ne_bytes)
    });
    let request = Request::new(family.ok()?, 0, &[DEV_GET, 1, 0, 0]).with(IFINDEX, &index.to_ne_bytes());
    let parse = |body: &[u8]| {
        let attributes = Attributes::after(GENERIC_HEADER, body);
        let features = u64::from_ne_bytes(attributes.array(FEATURES)?);
        Some(XdpFeatures {
            redirect: features & REDIRECT != 0,
            zero_copy: features & XSK_ZEROCOPY != 0,
            zero_copy_chains: attributes.number(ZC_MAX_SEGS).is_some_and(|segments| segments > 1),
        })
    };
    socket.ask(request, parse).ok()
}

fn program(index: u32) -> Option<Program> {
    const ATTACHED: u16 = 2;
    const PROG_ID: u16 = 4;
    let id = Netlink::open(None, &[]).ok()?.ask(link_request(index), |body| {
        let xdp = Attributes::after(LINK_HEADER, body).nested(IFLA_XDP as u16);
        (xdp.array(ATTACHED)? != [0]).then(|| xdp.number(PROG_ID))
    });
    id.ok().map(|id| Program { id, name: id.and_then(program_name) })
}

fn program_name(id: u32) -> Option<String> {
    const PROG_GET_FD_BY_ID: i32 = 13;
    const OBJ_GET_INFO_BY_FD: i32 = 15;
    /// Where `bpf_prog_info` has the name.
    const NAME: usize = 64;
    #[repr(C)]
    struct InfoRequest {
        fd: i32,
        len: u32,
        info: u64,
    }
    let mut info = [0u8; NAME + 16];
    // SAFETY: each command gets the start of its `bpf_attr`. The first returns a new descriptor, and the second writes
    // only `info`, whose pointers to more are null.
    let status = unsafe {
        let fd = libc::syscall(libc::SYS_bpf, PROG_GET_FD_BY_ID, &raw const id, size_of_val(&id));
        let fd = OwnedFd::from_raw_fd(i32::try_from(fd).ok().filter(|fd| *fd >= 0)?);
        let mut request = InfoRequest { fd: fd.as_raw_fd(), len: info.len() as u32, info: info.as_mut_ptr() as u64 };
        libc::syscall(libc::SYS_bpf, OBJ_GET_INFO_BY_FD, &raw mut request, size_of_val(&request))
    };
    (status == 0).then(|| c_string(&info[NAME..]))
}

fn c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}
