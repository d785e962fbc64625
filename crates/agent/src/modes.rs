//! Which mode an interface gets, for the agent itself and for `sidelane doctor`. It does no I/O.

use sidelane_flow::{Mode, ModeReason};
use sidelane_linux::netdev::Device;
use sidelane_linux::routing::{Link, LinkKind};
use sidelane_ring::shared::QUEUES;
use sidelane_xdp::LARGEST_XDP_MTU;

/// What has been asked for an interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wish {
    /// `--mode`, unless it is `auto`.
    pub mode: Option<Mode>,
    /// Whether `--interface` names it.
    pub is_named: bool,
}

/// A mode, and why it is not a faster one.
pub type Choice = (Mode, Option<ModeReason>);

/// What is known of a driver. `docs/nics.md` says how.
#[derive(Clone, Copy, Debug)]
pub struct Driver {
    /// As `ethtool -i` gives it.
    pub name: &'static str,
    /// The fastest mode that it is known to bear.
    pub best: Mode,
    /// Whether it rounds a zero-copy frame's room down to whole KiB.
    pub rounds_frames: bool,
    /// Whether its link goes down when an XDP program comes or goes.
    pub resets_link: bool,
}

const fn driver(name: &'static str, best: Mode, rounds_frames: bool, resets_link: bool) -> Driver {
    Driver { name, best, rounds_frames, resets_link }
}

const DRIVERS: &[Driver] = &[
    driver("igb", Mode::ZeroCopy, true, true),
    driver("igc", Mode::ZeroCopy, true, true),
    driver("ixgbe", Mode::ZeroCopy, true, true),
    driver("i40e", Mode::ZeroCopy, false, true),
    driver("ice", Mode::ZeroCopy, false, true),
    driver("mlx5_core", Mode::ZeroCopy, false, true),
    driver("virtio_net", Mode::ZeroCopy, false, false),
    driver("vmxnet3", Mode::Copy, true, true),
    driver("sfc", Mode::Copy, true, false),
    driver("bnxt_en", Mode::Copy, true, true),
    driver("gve", Mode::Copy, true, true),
    driver("ena", Mode::Copy, true, true),
    // It gives its program to the VF too, whose redirects the kernel then drops without a count.
    driver("hv_netvsc", Mode::Tc, true, true),
];

impl Driver {
    /// That of a device, if it is known.
    pub fn of(device: &Device) -> Option<Self> {
        DRIVERS.iter().find(|driver| device.driver.as_deref() == Some(driver.name)).copied()
    }
}

/// The mode to try first. `--mode` overrides a lack of knowledge, but no known harm.
pub fn choose(wish: Wish, link: &Link, device: &Device) -> Choice {
    let (is_auto, known) = (wish.mode.is_none(), Driver::of(device));
    let offers_zero_copy = device.xdp.is_none_or(|offer| offer.zero_copy);
    let obstacles = [
        (wish.mode == Some(Mode::Tc), ModeReason::Asked),
        (!matches!(link.kind, LinkKind::Nic | LinkKind::Veth), ModeReason::Stacked),
        (is_auto && link.kind == LinkKind::Veth, ModeReason::Veth),
        (device.xdp.is_some_and(|offer| !offer.redirect), ModeReason::NoNativeXdp),
        (known.is_some_and(|driver| driver.best == Mode::Tc), ModeReason::HarmfulDriver),
        (is_auto && known.is_none(), ModeReason::UnknownDriver),
        (wish.mode == Some(Mode::ZeroCopy) && !offers_zero_copy, ModeReason::NoZeroCopy),
        (link.mtu > LARGEST_XDP_MTU, ModeReason::JumboMtu),
        (device.hides_vlans, ModeReason::HiddenVlans),
        (device.queues > QUEUES, ModeReason::ManyQueues),
        (device.program.as_ref().is_some_and(|program| !program.is_ours()), ModeReason::OtherProgram),
        // Last, so that it is given only where naming would help.
        (is_auto && !wish.is_named, ModeReason::NotNamed),
    ];
    match (obstacles.into_iter().find(|(holds, _)| *holds), wish.mode) {
        (Some((_, why)), _) => (Mode::Tc, Some(why)),
        (None, Some(Mode::Copy)) => (Mode::Copy, Some(ModeReason::Asked)),
        (None, None) if !offers_zero_copy => (Mode::Copy, Some(ModeReason::NoZeroCopy)),
        (None, None) if known.is_some_and(|driver| driver.best == Mode::Copy) => {
            (Mode::Copy, Some(ModeReason::UnknownDriver))
        }
        (None, _) => (Mode::ZeroCopy, None),
    }
}

/// What to try after the driver has refused `mode`.
pub(crate) fn fall_back(wish: Wish, mode: Mode) -> Option<Choice> {
    match mode {
        Mode::ZeroCopy if wish.mode.is_none() => Some((Mode::Copy, Some(ModeReason::Refused))),
        Mode::ZeroCopy | Mode::Copy => Some((Mode::Tc, Some(ModeReason::Refused))),
        Mode::Tc | Mode::Pipe => None,
    }
}

#[cfg(test)]
mod tests {
    use ModeReason::*;
    use sidelane_linux::netdev::{Program, XdpFeatures};

    use super::*;

    const NAMED: Wish = Wish { mode: None, is_named: true };

    fn asking(mode: Mode) -> Wish {
        Wish { mode: Some(mode), is_named: false }
    }

    fn nic(driver: &str, zero_copy: bool) -> (Link, Device) {
        let xdp = Some(XdpFeatures { redirect: true, zero_copy, timestamps: false });
        (Link::example(LinkKind::Nic), Device { driver: Some(driver.into()), queues: 128, xdp, ..Device::default() })
    }

    #[test]
    fn native_xdp_is_never_sprung_on_a_host() {
        for driver in DRIVERS {
            let (link, device) = nic(driver.name, true);
            assert_eq!(choose(Wish::default(), &link, &device).0, Mode::Tc);
            assert_eq!(choose(NAMED, &link, &device).0, driver.best);
        }
    }

    #[test]
    fn a_driver_gets_what_it_is_known_to_bear_unless_more_is_asked() {
        for (driver, offers_zero_copy, wish, expected) in [
            ("igb", true, Wish::default(), (Mode::Tc, Some(NotNamed))),
            ("igb", false, NAMED, (Mode::Copy, Some(NoZeroCopy))),
            ("igb", false, asking(Mode::ZeroCopy), (Mode::Tc, Some(NoZeroCopy))),
            ("igb", true, asking(Mode::Copy), (Mode::Copy, Some(Asked))),
            ("igb", true, Wish { mode: Some(Mode::Tc), ..NAMED }, (Mode::Tc, Some(Asked))),
            ("gve", true, NAMED, (Mode::Copy, Some(UnknownDriver))),
            ("novel", true, NAMED, (Mode::Tc, Some(UnknownDriver))),
            ("novel", true, asking(Mode::ZeroCopy), (Mode::ZeroCopy, None)),
            ("hv_netvsc", false, asking(Mode::Copy), (Mode::Tc, Some(HarmfulDriver))),
        ] {
            let (link, device) = nic(driver, offers_zero_copy);
            assert_eq!(choose(wish, &link, &device), expected, "{driver}, {wish:?}");
        }
    }

    #[test]
    fn no_wish_overrides_a_known_harm() {
        type Change = fn(&mut Link, &mut Device);
        let cases: [(Change, _); _] = [
            (|link, _| link.kind = LinkKind::Bond, Stacked),
            (|link, _| link.mtu = 3047, JumboMtu),
            (|_, device| device.xdp = Some(XdpFeatures::default()), NoNativeXdp),
            (|_, device| device.hides_vlans = true, HiddenVlans),
            (|_, device| device.queues = 257, ManyQueues),
            (|_, device| device.program = Some(Program { id: Some(7), name: None }), OtherProgram),
        ];
        for (change, why) in cases {
            let (mut link, mut device) = nic("ice", true);
            change(&mut link, &mut device);
            for wish in [Wish::default(), NAMED, asking(Mode::Copy), asking(Mode::ZeroCopy)] {
                assert_eq!(choose(wish, &link, &device), (Mode::Tc, Some(why)));
            }
        }
    }
}
