//! A network interface, as netlink describes it.

use libc::{
    IFLA_ADDRESS, IFLA_AF_SPEC, IFLA_IFNAME, IFLA_INFO_DATA, IFLA_INFO_KIND, IFLA_LINKINFO, IFLA_MASTER, IFLA_MTU,
    RTM_GETLINK,
};

use crate::netlink::{Attributes, Request, field, number};

/// The length of `ifinfomsg`.
pub(crate) const LINK_HEADER: usize = 16;

const IFLA_INET6_CONF: u16 = 2;
/// Where `DEVCONF_MTU6` lies in it.
const MTU6_OFFSET: usize = 8;

/// What sort of interface a link is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    /// An Ethernet device of its own.
    Nic,
    /// One end of a veth pair.
    Veth,
    /// An 802.1Q or 802.1ad VLAN.
    Vlan,
    /// A bond, in any mode.
    Bond,
    /// A bridge's own interface.
    Bridge,
    /// A macvlan.
    Macvlan,
    /// Anything else, or a port of a bridge, bond or VRF.
    Other,
}

/// A network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    /// Its index.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// What it is.
    pub kind: LinkKind,
    /// Whether it is up and has a carrier.
    pub up: bool,
    /// Its MTU.
    pub mtu: u32,
    /// The bridge, bond or VRF that it is a port of.
    pub master: Option<u32>,
    pub(super) address: [u8; 6],
    pub(super) ipv6_mtu: u32,
}

impl Link {
    /// One that does not exist, for the tests of what is decided about links.
    pub fn example(kind: LinkKind) -> Self {
        let (name, mtu) = ("eth1".into(), 1500);
        Self { index: 2, name, kind, up: true, mtu, master: None, address: [2; 6], ipv6_mtu: mtu }
    }

    /// Its Ethernet address.
    pub fn address(&self) -> [u8; 6] {
        self.address
    }

    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let (hardware, flags) = (u16::from_ne_bytes(field(body, 2)?), number(body, 8)? as i32);
        let attributes = Attributes::after(LINK_HEADER, body);
        let master = attributes.number(IFLA_MASTER);
        let plain = hardware == libc::ARPHRD_ETHER && flags & libc::IFF_NOARP == 0 && master.is_none();
        let mtu = attributes.number(IFLA_MTU)?;
        let ipv6 = attributes.nested(IFLA_AF_SPEC).nested(libc::AF_INET6 as u16).get(IFLA_INET6_CONF);
        Some(Self {
            index: number(body, 4)?,
            name: attributes.text(IFLA_IFNAME)?,
            kind: match attributes.nested(IFLA_LINKINFO).text(IFLA_INFO_KIND).as_deref() {
                _ if !plain => LinkKind::Other,
                None => LinkKind::Nic,
                Some("veth") => LinkKind::Veth,
                Some("vlan") if !keeps_tags(attributes) => LinkKind::Vlan,
                Some("bond") => LinkKind::Bond,
                Some("bridge") => LinkKind::Bridge,
                Some("macvlan") => LinkKind::Macvlan,
                _ => LinkKind::Other,
            },
            up: flags & libc::IFF_UP != 0 && flags & libc::IFF_LOWER_UP != 0,
            address: attributes.array(IFLA_ADDRESS).unwrap_or_default(),
            mtu,
            master,
            ipv6_mtu: ipv6.and_then(|settings| number(settings, MTU6_OFFSET)).unwrap_or(mtu),
        })
    }
}

/// Whether a VLAN has `reorder_hdr off`, so that its frames have their tags in them.
fn keeps_tags(link: Attributes<'_>) -> bool {
    const IFLA_VLAN_FLAGS: u16 = 2;
    const REORDER_HDR: u32 = 1;
    let flags = link.nested(IFLA_LINKINFO).nested(IFLA_INFO_DATA).get(IFLA_VLAN_FLAGS);
    flags.and_then(|flags| number(flags, 0)).is_some_and(|flags| flags & REORDER_HDR == 0)
}

/// Asks about the interface with this index.
pub(crate) fn link_request(index: u32) -> Request {
    Request::new(RTM_GETLINK, 0, [[0; 4], index.to_ne_bytes(), [0; 4], [0; 4]].as_flattened())
}
