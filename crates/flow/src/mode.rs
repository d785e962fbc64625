//! How frames arrive on an interface, and why they do not arrive faster.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How frames get from an interface to a lane. AF_XDP sends them in every mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    /// Native XDP into an AF_XDP socket, written by the NIC itself.
    ZeroCopy,
    /// Native XDP into an AF_XDP socket, copied by the kernel.
    Copy,
    /// A tcx ingress program copies them into the lane's own ring. It touches no driver.
    Tc,
    /// No frames at all: both ends are on this host, and share memory. It is no interface's mode.
    Pipe,
}

impl Mode {
    /// Every mode that an interface can have, the fastest first.
    pub const ALL: [Self; 3] = [Self::ZeroCopy, Self::Copy, Self::Tc];

    /// Its name in settings and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::ZeroCopy => "zero-copy",
            Self::Copy => "copy",
            Self::Tc => "tc",
            Self::Pipe => "pipe",
        }
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Declares [`ModeReason`] from one row per reason.
macro_rules! mode_reasons {
    ($($name:ident $cause:literal;)*) => {
        /// Why an interface is not in a faster [`Mode`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum ModeReason {
            $(#[doc = concat!("Because ", $cause, ".")] $name,)*
        }

        impl ModeReason {
            /// Every reason.
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }

        impl fmt::Display for ModeReason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$name => $cause,)*
                })
            }
        }
    };
}

mode_reasons! {
    Asked "`--mode` asks for it";
    NotNamed "it was not named with `--interface`, and native XDP would reset its link";
    Veth "native XDP on a veth would turn off its peer's offloads";
    Stacked "a VLAN, bond, bridge or macvlan has no driver to run native XDP";
    NoNativeXdp "its driver offers no native XDP as it is set now";
    NoZeroCopy "its driver offers no zero-copy on this kernel";
    UnknownDriver "its driver is not known to bear that; `--mode` tries it all the same";
    HarmfulDriver "its driver loses frames under native XDP";
    JumboMtu "at an MTU above 3,046 native XDP damages the host's packets on some drivers";
    HiddenVlans "it carries VLANs, whose tags XDP cannot see until `ethtool -K IFACE rxvlan off`";
    ManyQueues "it has over 256 queues; `ethtool -L` lowers that";
    OtherProgram "another XDP program is attached to it";
    Refused "its driver refused that; the agent's log has the error";
    LostFrames "frames that XDP redirected never arrived";
}
