//! The socket options that a lane honours.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The options of a socket, as the kernel would report them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// `TCP_NODELAY`.
    pub no_delay: bool,
    /// `TCP_CORK`.
    pub cork: bool,
    /// `SO_KEEPALIVE` and its timing.
    pub keep_alive: KeepAlive,
    /// `TCP_USER_TIMEOUT`.
    pub user_timeout: Option<Duration>,
    /// `TCP_NOTSENT_LOWAT`.
    pub unsent_limit: Option<u32>,
    /// `IP_TOS` or `IPV6_TCLASS`.
    pub traffic_class: u8,
    /// `IP_TTL` or `IPV6_UNICAST_HOPS`.
    pub hop_limit: u8,
    /// If `IP_MTU_DISCOVER` lets routers fragment its datagrams, a random identification to count from.
    pub fragmenting: Option<u16>,
    /// `UDP_SEGMENT`, or zero.
    pub segment_size: u16,
    /// `SO_RXQ_OVFL`, on a UDP socket.
    pub tells_drops: bool,
    /// `SO_SNDBUF`.
    pub send_buffer: u32,
    /// `SO_RCVBUF`.
    pub receive_buffer: u32,
    /// Whether the application chose `send_buffer`. Otherwise TCP's grows by itself.
    pub is_send_buffer_locked: bool,
    /// The same for `receive_buffer`.
    pub is_receive_buffer_locked: bool,
    /// The receive timestamps that it asks for.
    pub timestamps: Timestamps,
}

/// The control messages in which a socket wants the time of arrival. Each is given by its type, or is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timestamps {
    /// `SO_TIMESTAMP` or `SO_TIMESTAMPNS`, by the old or the new number.
    pub plain: u8,
    /// `SO_TIMESTAMPING`, by the old or the new number.
    pub extended: u8,
    /// Whether that gives the host's time.
    pub software: bool,
    /// Whether it gives the NIC's.
    pub hardware: bool,
}

impl Timestamps {
    /// Whether any is wanted.
    #[inline]
    pub fn any(self) -> bool {
        self != Self::default()
    }

    /// Whether any needs the host's time.
    pub fn need_clock(self) -> bool {
        self.plain != 0 || self.software
    }
}

/// TCP keep-alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeepAlive {
    /// `SO_KEEPALIVE`.
    pub enabled: bool,
    /// `TCP_KEEPIDLE`.
    pub idle: Duration,
    /// `TCP_KEEPINTVL`.
    pub interval: Duration,
    /// `TCP_KEEPCNT`.
    pub probes: u8,
}

impl Default for Options {
    /// Linux's defaults.
    fn default() -> Self {
        let (idle, interval) = (Duration::from_secs(7200), Duration::from_secs(75));
        Self {
            no_delay: false,
            cork: false,
            keep_alive: KeepAlive { enabled: false, idle, interval, probes: 9 },
            user_timeout: None,
            unsent_limit: None,
            traffic_class: 0,
            hop_limit: 64,
            fragmenting: None,
            segment_size: 0,
            tells_drops: false,
            send_buffer: 212_992,
            receive_buffer: 212_992,
            is_send_buffer_locked: false,
            is_receive_buffer_locked: false,
            timestamps: Timestamps::default(),
        }
    }
}
