//! An agent's settings.

use sidelane_flow::Mode;
use sidelane_flow::settings::Tuning;

/// Whom an agent serves, where, and for how long.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// Users to admit, beside root and the agent's own.
    pub allowed_users: Vec<u32>,
    /// Groups whose members are admitted.
    pub allowed_groups: Vec<u32>,
    /// Interfaces to attach at start-up, and to keep to. If empty, any may be attached on demand.
    pub interfaces: Vec<String>,
    /// The mode of every interface. Without one, a client may choose for an interface that is not named here.
    pub mode: Option<Mode>,
    /// Whether to exit after the last client.
    pub on_demand: bool,
    /// How it treats the NICs and the host's policy.
    pub tuning: Tuning,
}
