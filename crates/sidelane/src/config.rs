//! The settings of a process, from its code and its environment.

use std::time::Duration;

use sidelane_flow::{Mode, Profile, Settings};

use crate::error::Error;
use crate::process;

/// The settings of the whole process. Without one, the first socket starts sidelane with the default.
///
/// The `SIDELANE_*` variables override what is set here, so that an operator can retune a built program.
///
/// ```no_run
/// use sidelane::{Config, Profile};
///
/// Config::new().profile(Profile::Auto).interface("eth1").start()?;
/// # Ok::<(), sidelane::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "it has no effect until it is started"]
pub struct Config(Settings);

impl Default for Config {
    fn default() -> Self {
        Self(process::defaults())
    }
}

impl Config {
    /// [`Profile::Latency`], on whichever interfaces the flows use.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets when flows are promoted and how long a wait spins. The variable is `SIDELANE_PROFILE`.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.0.profile = profile;
        self
    }

    /// Adds an interface to attach at the start and to keep to. The variable is `SIDELANE_INTERFACE`.
    ///
    /// A NIC that is named gets native XDP where its driver is known to bear it, which resets the link on most.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.0.interfaces.push(name.into());
        self
    }

    /// Sets how frames arrive, in place of the agent's choice. The variable is `SIDELANE_MODE`.
    pub fn mode(mut self, mode: Mode) -> Self {
        self.0.mode = Some(mode);
        self
    }

    /// Sets how long a wait spins before it sleeps, in place of the profile's choice. The variable is `SIDELANE_SPIN`.
    pub fn spin(mut self, limit: Duration) -> Self {
        self.0.spin = Some(limit);
        self
    }

    /// Keeps a connection in its lane while it carries bulk data, which the kernel moves faster. The variable is
    /// `SIDELANE_KEEP_BULK`.
    pub fn keep_bulk(mut self) -> Self {
        self.0.keeps_bulk = true;
        self
    }

    /// Fixes the settings and reaches an agent. Call it once, before the first socket.
    ///
    /// # Errors
    /// If a variable is misspelt or has a bad value, if sidelane has already started, or if nothing can be accelerated. In the last
    /// case the error has a [reason](Error::reason), and a program that carries on runs on the kernel.
    pub fn start(self) -> Result<(), Error> {
        process::start(process::settings_over(self.0)?)
    }
}
