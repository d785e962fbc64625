//! A network interface, as netlink describes it.

use libc::{IFLA_AF_SPEC, IFLA_LINKINFO, RTM_GETLINK};
use linux_raw_sys::netlink::NLM_F_DUMP;
use netlink_packet_core::{Emitable, NlasIterator, ParseableParametrized};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, BondMode, BondXmitHashPolicy, InfoBond, InfoData, InfoKind, InfoVlan, LinkAttribute,
    LinkFlags, LinkHeader, LinkInfo, LinkLayerType, LinkXdp, VlanFlags, XdpAttached,
};
use rustix::io::Result;

use crate::netlink::{Netlink, Request};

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
    /// If it is a VLAN or a macvlan, the device of this namespace that it is on.
    pub(crate) parent: Option<u32>,
    /// Unlike its kind, these hold for a port too.
    pub(crate) is_vlan: bool,
    pub(crate) is_bridge: bool,
    /// Whether it is a bond that chooses a frame's port by the IP header.
    pub(crate) hashes_ip: bool,
    /// If it has XDP programs, the id of the one, or `None` for several.
    pub(crate) xdp: Option<Option<u32>>,
    pub(super) address: [u8; 6],
    pub(super) ipv6_mtu: u32,
}

impl Link {
    /// One that does not exist, for the tests of what is decided about links.
    pub fn example(kind: LinkKind) -> Self {
        let (name, mtu) = ("eth1".into(), 1500);
        Self {
            index: 2,
            name,
            kind,
            up: true,
            mtu,
            master: None,
            parent: None,
            is_vlan: false,
            is_bridge: false,
            hashes_ip: false,
            xdp: None,
            address: [2; 6],
            ipv6_mtu: mtu,
        }
    }

    /// Its Ethernet address.
    pub fn address(&self) -> [u8; 6] {
        self.address
    }

    /// Asks about the interface with this index.
    pub(crate) fn ask(socket: &mut Netlink, index: u32) -> Result<Self> {
        socket.ask(Request::of(RTM_GETLINK, 0, &LinkHeader { index, ..LinkHeader::default() }), Self::parse)
    }

    /// Asks about every interface.
    pub(crate) fn ask_all(socket: &mut Netlink) -> Result<Vec<Self>> {
        let (request, mut links) = (Request::of(RTM_GETLINK, NLM_F_DUMP, &LinkHeader::default()), Vec::new());
        socket.ask_all(request, |body| links.extend(Self::parse(body))).map(|()| links)
    }

    /// Each attribute is parsed by itself: a new kernel may have changed one of the many that are of no use here.
    fn parse(body: &[u8]) -> Option<Self> {
        let header = LinkHeader::parse(body).ok()?;
        let (mut name, mut mtu, mut ipv6_mtu, mut address) = (None, None, None, [0; 6]);
        let (mut master, mut parent, mut xdp, mut infos) = (None, None, None, Vec::new());
        let mut is_plain = header.link_layer_type == LinkLayerType::Ether && !header.flags.contains(LinkFlags::Noarp);
        let mut is_parent_elsewhere = false;
        for attribute in NlasIterator::new(&body[header.buffer_len()..]).map_while(|attribute| attribute.ok()) {
            match LinkAttribute::parse_with_param(&attribute, header.interface_family) {
                Ok(LinkAttribute::IfName(value)) => name = Some(value),
                Ok(LinkAttribute::Mtu(value)) => mtu = Some(value),
                Ok(LinkAttribute::Address(value)) => address = value.try_into().unwrap_or_default(),
                Ok(LinkAttribute::Controller(index)) => master = Some(index),
                Ok(LinkAttribute::Link(index)) => parent = Some(index),
                Ok(LinkAttribute::LinkNetNsId(_)) => is_parent_elsewhere = true,
                Ok(LinkAttribute::LinkInfo(value)) => infos = value,
                Ok(LinkAttribute::AfSpecUnspec(families)) => ipv6_mtu = families.iter().find_map(mtu_of_ipv6),
                Ok(LinkAttribute::Xdp(facts)) => xdp = xdp_program(&facts),
                Err(_) if [IFLA_LINKINFO, IFLA_AF_SPEC].contains(&attribute.kind()) => is_plain = false,
                _ => {}
            }
        }
        let is = |kind| infos.contains(&LinkInfo::Kind(kind));
        Some(Self {
            index: header.index,
            name: name?,
            kind: if is_plain && master.is_none() { kind_of(&infos) } else { LinkKind::Other },
            up: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
            mtu: mtu?,
            master,
            parent: parent.filter(|_| (is(InfoKind::Vlan) || is(InfoKind::MacVlan)) && !is_parent_elsewhere),
            is_vlan: is(InfoKind::Vlan),
            is_bridge: is(InfoKind::Bridge),
            hashes_ip: infos.iter().any(hashes_ip),
            xdp,
            address,
            ipv6_mtu: ipv6_mtu.or(mtu)?,
        })
    }
}

fn kind_of(infos: &[LinkInfo]) -> LinkKind {
    match infos.iter().find_map(|info| if let LinkInfo::Kind(kind) = info { Some(kind) } else { None }) {
        None => LinkKind::Nic,
        Some(InfoKind::Veth) => LinkKind::Veth,
        Some(InfoKind::Vlan) if !infos.iter().any(keeps_tags) => LinkKind::Vlan,
        Some(InfoKind::Bond) => LinkKind::Bond,
        Some(InfoKind::Bridge) => LinkKind::Bridge,
        Some(InfoKind::MacVlan) => LinkKind::Macvlan,
        Some(_) => LinkKind::Other,
    }
}

/// Whether a VLAN has `reorder_hdr off`, so that its frames have their tags in them.
fn keeps_tags(info: &LinkInfo) -> bool {
    let is_off =
        |fact: &InfoVlan| matches!(fact, InfoVlan::Flags((flags, _)) if !flags.contains(VlanFlags::ReorderHdr));
    matches!(info, LinkInfo::Data(InfoData::Vlan(facts)) if facts.iter().any(is_off))
}

fn hashes_ip(info: &LinkInfo) -> bool {
    use BondXmitHashPolicy::{Layer2, VlanSrcMac};
    let LinkInfo::Data(InfoData::Bond(facts)) = info else { return false };
    let hashes = [BondMode::BalanceXor, BondMode::Ieee8023Ad, BondMode::BalanceTlb, BondMode::BalanceAlb];
    facts.iter().any(|fact| matches!(fact, InfoBond::Mode(mode) if hashes.contains(mode)))
        && facts.iter().any(|fact| matches!(fact, InfoBond::XmitHashPolicy(by) if ![Layer2, VlanSrcMac].contains(by)))
}

fn mtu_of_ipv6(family: &AfSpecUnspec) -> Option<u32> {
    let AfSpecUnspec::Inet6(facts) = family else { return None };
    facts.iter().find_map(|fact| if let AfSpecInet6::DevConf(conf) = fact { conf.mtu6.try_into().ok() } else { None })
}

fn xdp_program(facts: &[LinkXdp]) -> Option<Option<u32>> {
    let id = facts.iter().find_map(|fact| if let LinkXdp::ProgId(id) = fact { Some(*id) } else { None });
    facts.iter().any(|fact| matches!(fact, LinkXdp::Attached(how) if *how != XdpAttached::None)).then_some(id)
}
