//! The settings in a whole environment: our variables, Onload's, and misspellings.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use super::{BadSetting, Settings, TABLE, interface_names, switch};

/// By this, the preload library tells the programs that a process starts what the user has been told.
pub const EXPLAINED: &str = "SIDELANE_EXPLAINED";
/// Why a program whose settings say so runs on the kernel.
pub const DISABLED: &str = "--disable (SIDELANE_DISABLE, EF_DONT_ACCELERATE) is set";
/// By this, it tells them which process was the first under `--summary`.
pub const FIRST_PID: &str = "SIDELANE_FIRST_PID";
/// By this, it tells them that the agent has welcomed this user with these settings.
pub const WELCOME: &str = "SIDELANE_WELCOME";

/// One of Onload's variables that has its meaning here too.
pub struct OnloadSetting {
    /// Its name.
    pub variable: &'static str,
    /// What it does here.
    pub help: &'static str,
    apply: fn(&mut Settings, &str) -> Result<(), &'static str>,
}

/// Each gives way to our own setting.
pub const ONLOAD: &[OnloadSetting] = &[
    OnloadSetting {
        variable: "EF_POLL_USEC",
        help: "As `--spin`: `0` never spins, and `-1` spins for 71 minutes",
        apply: |settings, value| {
            // Onload reads a signed number into 32 unsigned bits.
            let microseconds = value.parse::<u32>().or_else(|_| value.parse().map(i32::cast_unsigned));
            settings.spin =
                Some(Duration::from_micros(microseconds.map_err(|_| "a whole number of microseconds")?.into()));
            Ok(())
        },
    },
    OnloadSetting {
        variable: "EF_NO_FAIL",
        help: "`0` is `--strict`",
        apply: |settings, value| switch(value).map(|falls_back| settings.strict = !falls_back),
    },
    OnloadSetting {
        variable: "EF_INTERFACE_WHITELIST",
        help: "As `--interface`, with spaces between the names",
        apply: |settings, value| interface_names(value).map(|names| settings.interfaces = names),
    },
    OnloadSetting {
        variable: "EF_INTERFACE_BLACKLIST",
        help: "As `--exclude-interface`, with spaces between the names",
        apply: |settings, value| interface_names(value).map(|names| settings.excluded_interfaces = names),
    },
    OnloadSetting {
        variable: "EF_DONT_ACCELERATE",
        help: "`1` is `--disable`",
        apply: |settings, value| switch(value).map(|is_on| settings.disabled = is_on),
    },
];

/// Why an environment gives no settings.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadEnvironment {
    /// One of our variables has a value that it cannot take.
    #[error(transparent)]
    Value(#[from] BadSetting),
    /// One of Onload's has.
    #[error("{0} is {1:?}, but must be {2}")]
    OnloadValue(&'static str, String, &'static str),
    /// A variable has our prefix, but is no setting. The second is the setting that it is most like.
    #[error("{0} is not a setting; the nearest is {1}")]
    Unknown(String, &'static str),
}

/// The variables that start with `SIDELANE_` or `EF_`.
#[derive(Clone, Debug, Default)]
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// Of two variables with one name, the later counts.
    pub fn new<N: Into<OsString>, V: Into<OsString>>(variables: impl IntoIterator<Item = (N, V)>) -> Self {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let variables = variables.into_iter().map(|(name, value)| (text(name.into()), text(value.into())));
        Self(variables.filter(|(name, _)| name.starts_with("SIDELANE_") || name.starts_with("EF_")).collect())
    }

    /// Applies the variables to `settings`.
    pub fn apply(&self, mut settings: Settings) -> Result<Settings, BadEnvironment> {
        let is_known = |name: &str| {
            [EXPLAINED, FIRST_PID, WELCOME].contains(&name) || TABLE.iter().any(|row| row.variable == name)
        };
        if let Some(name) = self.0.keys().find(|name| name.starts_with("SIDELANE_") && !is_known(name)) {
            let nearest = TABLE.iter().map(|row| row.variable).min_by_key(|known| strsim::osa_distance(known, name));
            return Err(BadEnvironment::Unknown(name.clone(), nearest.unwrap_or_default()));
        }
        for OnloadSetting { variable, apply, .. } in ONLOAD {
            let Some(given) = self.0.get(*variable).filter(|given| !given.trim().is_empty()) else { continue };
            apply(&mut settings, given.trim())
                .map_err(|expected| BadEnvironment::OnloadValue(variable, given.clone(), expected))?;
        }
        Ok(settings.with(|row| self.0.get(row.variable).cloned())?)
    }

    /// Whether it asks for [`Settings::strict`], whatever else is wrong with it. A garbled answer counts as yes.
    pub fn is_strict(&self) -> bool {
        let deciding = self.0.iter().filter(|(name, _)| ["SIDELANE_STRICT", "EF_NO_FAIL"].contains(&name.as_str()));
        Self::new(deciding).apply(Settings::default()).ok().is_none_or(|settings| settings.strict)
    }

    /// Those of Onload's variables that mean nothing here.
    pub fn ignored(&self) -> Vec<&str> {
        let is_ignored = |name: &&str| name.starts_with("EF_") && ONLOAD.iter().all(|row| row.variable != *name);
        self.0.keys().map(String::as_str).filter(is_ignored).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(assignments: &str) -> Environment {
        Environment::new(assignments.split(';').map(|assignment| assignment.split_once('=').unwrap()))
    }

    fn read(assignments: &str) -> Result<Settings, String> {
        environment(assignments).apply(Settings::default()).map_err(|error| error.to_string())
    }

    #[test]
    fn onloads_variables_keep_their_meanings() {
        assert_eq!(read("EF_POLL_USEC=100000"), read("SIDELANE_SPIN=100000"));
        assert_eq!(read("EF_POLL_USEC=-1").unwrap().spin, Some(Duration::from_micros(u32::MAX.into())));
        assert_eq!(read("EF_INTERFACE_WHITELIST=eth0 eth1").unwrap().interfaces, ["eth0", "eth1"]);
        assert_eq!(read("EF_INTERFACE_BLACKLIST=eth2").unwrap().excluded_interfaces, ["eth2"]);
        assert!(read("EF_NO_FAIL=0").unwrap().strict && read("EF_DONT_ACCELERATE=1").unwrap().disabled);
        assert_eq!(read("EF_NO_FAIL=1;EF_DONT_ACCELERATE=0"), Ok(Settings::default()));
        assert_eq!(
            read("EF_POLL_USEC=x").unwrap_err(),
            "EF_POLL_USEC is \"x\", but must be a whole number of microseconds"
        );
    }

    #[test]
    fn our_variables_override_onloads() {
        assert_eq!(read("SIDELANE_SPIN=5;EF_POLL_USEC=9").unwrap().spin, Some(Duration::from_micros(5)));
        assert!(!environment("SIDELANE_STRICT=0;EF_NO_FAIL=0").is_strict());
    }

    #[test]
    fn the_rest_of_onloads_are_listed() {
        assert_eq!(
            environment("EF_NAME=a;EF_POLL_USEC=1;EF_MAX_PACKETS=9;PATH=/").ignored(),
            ["EF_MAX_PACKETS", "EF_NAME"]
        );
    }

    #[test]
    fn a_misspelt_variable_is_named_and_does_not_undo_strictness() {
        let error = read("SIDELANE_PROFIEL=latency").unwrap_err();
        assert_eq!(error, "SIDELANE_PROFIEL is not a setting; the nearest is SIDELANE_PROFILE");
        assert!(environment("SIDELANE_PROFIEL=latency;SIDELANE_STRICT=1").is_strict());
        assert_eq!(read("SIDELANE_EXPLAINED=1"), Ok(Settings::default()));
    }
}
