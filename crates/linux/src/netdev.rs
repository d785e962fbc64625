//! What a network device's driver offers and how it is set. Asking changes nothing.

use rustix::io::Errno;
use rustix::net::netlink;

use crate::bpf::{self, TCX_EGRESS};
use crate::ethtool::{Ethtool, Reading};
use crate::netlink::{Attributes, Netlink, Request, text};
use crate::routing::{LOOPBACK, Link};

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
    /// See [`is_attached`].
    pub is_attached: bool,
    /// See [`hides_vlans`].
    pub hides_vlans: bool,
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
    /// Whether a program can ask when the NIC got a frame.
    pub timestamps: bool,
}

/// An attached BPF program.
#[derive(Clone, Debug)]
pub struct Program {
    /// Its id, unless several are attached in different modes.
    pub id: Option<u32>,
    /// Its name, which only `CAP_SYS_ADMIN` may read.
    pub name: Option<String>,
}

impl Program {
    /// Whether it is known to be one of sidelane's.
    pub fn is_ours(&self) -> bool {
        self.name.as_deref().is_some_and(|name| name.starts_with("sidelane_"))
    }

    pub(crate) fn of(id: Option<u32>) -> Self {
        Self { id, name: id.and_then(bpf::describe).map(|(_, name)| name) }
    }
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
            driver: ask(Reading::Driver).map(|words| text(words.map(u32::to_ne_bytes)[1..9].as_flattened())),
            queues: (ask(Reading::Channels).map(|[_, _, _, _, _, rx, _, _, combined, ..]| rx + combined))
                // sfc and ixgbevf have no channels.
                .or_else(|| ask(Reading::Rings).map(|[_, _, one, other, ..]| one | other))
                .map_or(1, |count| count.max(1)),
            xdp: xdp_features(link.index),
            program: program(link.index),
            is_attached: is_attached(link.index),
            hides_vlans: hides_vlans(link.index),
            coalescing: ask(Reading::Coalescing)
                .map(|words| Coalescing { microseconds: words[1], adaptive: words[10] != 0 }),
        }
    }
}

/// Whether a device has VLANs on it and strips their tags, so that XDP takes their frames for its own.
pub fn hides_vlans(index: u32) -> bool {
    const RXVLAN: u32 = 1 << 8;
    let flags = Ethtool::open(index).and_then(|ethtool| ethtool.read(Reading::Flags));
    // A list that cannot be had shows none.
    let links = || Netlink::open(None, &[]).and_then(|mut socket| Link::ask_all(&mut socket)).unwrap_or_default();
    flags.is_ok_and(|[_, flags, ..]| flags & RXVLAN != 0)
        && links().iter().any(|link| link.is_vlan && link.parent == Some(index))
}

/// Whether an agent is attached to a device, in any mode. Only root is told.
pub fn is_attached(index: u32) -> bool {
    bpf::attached(index, TCX_EGRESS).is_ok_and(|ids| ids.into_iter().any(|id| Program::of(Some(id)).is_ours()))
}

/// Whether the kernel has tcx, whatever its release is called. Only `CAP_NET_ADMIN` is told.
pub fn has_tcx() -> Option<bool> {
    match bpf::attached(LOOPBACK, TCX_EGRESS) {
        Err(Errno::PERM | Errno::ACCESS) => None,
        outcome => Some(!matches!(outcome, Err(Errno::INVAL | Errno::NOSYS))),
    }
}

/// The numbers are those of `linux/netdev.h`.
fn xdp_features(index: u32) -> Option<XdpFeatures> {
    const DEV_GET: u8 = 1;
    const IFINDEX: u16 = 1;
    const FEATURES: u16 = 3;
    const RX_METADATA: u16 = 5;
    const TIMESTAMP: u64 = 1;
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
        let timestamps = attributes.array(RX_METADATA).is_some_and(|it| u64::from_ne_bytes(it) & TIMESTAMP != 0);
        Some(XdpFeatures { redirect: features & REDIRECT != 0, zero_copy: features & XSK_ZEROCOPY != 0, timestamps })
    };
    socket.ask(request, parse).ok()
}

fn program(index: u32) -> Option<Program> {
    Link::ask(&mut Netlink::open(None, &[]).ok()?, index).ok()?.xdp.map(Program::of)
}
