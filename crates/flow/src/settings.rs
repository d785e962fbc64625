//! The settings. One table makes each of them a flag, an environment variable and a row of the manual.

use std::ops::RangeInclusive;
use std::time::Duration;

/// When flows are promoted and how long a wait spins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Profile {
    /// Promotes chatty flows, spins for a bounded time, and hands idle and bulk flows back.
    #[default]
    Auto,
    /// Promotes every flow at once, spins without limit, and never hands back for idleness.
    Latency,
}

/// Where a process is pinned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cpus {
    /// To one idle core near the NIC.
    Auto,
    /// To these CPUs.
    List(Vec<usize>),
}

/// Reads a list of CPUs as the kernel writes it, such as `0-3,8`. The result is in order and has no repeats.
pub fn parse_cpu_list(list: &str) -> Option<Vec<usize>> {
    // No kernel has more, and a mistyped range must not exhaust memory.
    const MOST: usize = 8192;
    let number = |text: &str| text.trim().parse::<usize>().ok().filter(|cpu| *cpu < MOST);
    let mut cpus = std::collections::BTreeSet::new();
    for range in list.trim().split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())?);
    }
    Some(cpus.into_iter().collect())
}

/// The settings of one process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// See [`Profile`].
    pub profile: Profile,
    /// The interfaces to attach at start-up and to keep to. If empty, each is attached at its first flow.
    pub interfaces: Vec<String>,
    /// How long a wait spins before it sleeps, in place of the profile's choice.
    pub spin: Option<Duration>,
    /// The CPUs to pin the process to, if any.
    pub cpus: Option<Cpus>,
    /// The interfaces that are never attached or used.
    pub excluded_interfaces: Vec<String>,
    /// If there are any, a flow is promoted only if one of its two ports is among them.
    pub ports: Vec<RangeInclusive<u16>>,
    /// A flow with either port among these is never promoted.
    pub excluded_ports: Vec<RangeInclusive<u16>>,
}

/// One row of [`TABLE`].
pub struct Setting {
    /// The long flag, without its dashes.
    pub flag: &'static str,
    /// The environment variable.
    pub variable: &'static str,
    /// The shape of its value.
    pub value: &'static str,
    /// What it does.
    pub help: &'static str,
    apply: fn(&mut Settings, &str) -> Result<(), &'static str>,
}

/// Every setting.
pub const TABLE: &[Setting] = &[
    Setting {
        flag: "profile",
        variable: "SIDELANE_PROFILE",
        value: "auto|latency",
        help: "`auto`, the default, promotes chatty flows and spins briefly; `latency` promotes every flow and spins without limit",
        apply: |settings, value| {
            settings.profile = match value {
                "auto" => Profile::Auto,
                "latency" => Profile::Latency,
                _ => return Err("`auto` or `latency`"),
            };
            Ok(())
        },
    },
    Setting {
        flag: "interface",
        variable: "SIDELANE_INTERFACE",
        value: "NAME[,NAME...]",
        help: "Attach to these interfaces at start-up and use no others; by default each is attached at its first flow",
        apply: |settings, value| {
            settings.interfaces = value.split([',', ' ']).filter(|name| !name.is_empty()).map(Into::into).collect();
            let valid = |name: &String| name.len() < 16 && !name.contains('/');
            settings.interfaces.iter().all(valid).then_some(()).ok_or("interface names, separated by commas")
        },
    },
    Setting {
        flag: "spin",
        variable: "SIDELANE_SPIN",
        value: "MICROSECONDS",
        help: "How long a wait spins before it sleeps, in place of the profile's choice",
        apply: |settings, value| {
            settings.spin = Some(Duration::from_micros(value.parse().map_err(|_| "a whole number of microseconds")?));
            Ok(())
        },
    },
    Setting {
        flag: "cpu",
        variable: "SIDELANE_CPU",
        value: "auto|LIST",
        help: "Pin to these CPUs, such as `2,4-7`; `auto` picks one idle core near the interface and its interrupts",
        apply: |settings, value| {
            settings.cpus = Some(match value {
                "auto" => Cpus::Auto,
                _ => Cpus::List(parse_cpu_list(value).ok_or("`auto` or CPU numbers, such as `2,4-7`")?),
            });
            Ok(())
        },
    },
];

/// A value that a setting cannot take.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("--{flag} ({variable}) is {given:?}, but must be {expected}")]
pub struct BadSetting {
    flag: &'static str,
    variable: &'static str,
    given: String,
    expected: &'static str,
}

impl Settings {
    /// Whether a flow between these two ports may be promoted.
    pub fn allows_ports(&self, ports: [u16; 2]) -> bool {
        let has =
            |ranges: &[RangeInclusive<u16>]| ranges.iter().any(|range| ports.iter().any(|port| range.contains(port)));
        (self.ports.is_empty() || has(&self.ports)) && !has(&self.excluded_ports)
    }

    /// Applies each setting for which `lookup` has a value that is not blank.
    pub fn with(mut self, lookup: impl Fn(&Setting) -> Option<String>) -> Result<Self, BadSetting> {
        for setting in TABLE {
            let Some(given) = lookup(setting).filter(|given| !given.trim().is_empty()) else { continue };
            if let Err(expected) = (setting.apply)(&mut self, given.trim()) {
                return Err(BadSetting { flag: setting.flag, variable: setting.variable, given, expected });
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(flag: &str, value: &str) -> Result<Settings, BadSetting> {
        Settings::default().with(|setting| (setting.flag == flag).then(|| value.into()))
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(parse("profile", " latency\r").unwrap().profile, Profile::Latency);
        assert_eq!(parse("profile", "").unwrap().profile, Profile::Auto);
        assert_eq!(parse("interface", "eth0, eth1").unwrap().interfaces, ["eth0", "eth1"]);
        assert_eq!(parse("spin", "250").unwrap().spin, Some(Duration::from_micros(250)));
        assert_eq!(parse("cpu", "auto").unwrap().cpus, Some(Cpus::Auto));
        assert_eq!(parse("cpu", "8, 2-4,3").unwrap().cpus, Some(Cpus::List(vec![2, 3, 4, 8])));
    }

    #[test]
    fn a_bad_value_is_named_with_its_setting() {
        let error = parse("profile", "fast").unwrap_err().to_string();
        assert_eq!(error, "--profile (SIDELANE_PROFILE) is \"fast\", but must be `auto` or `latency`");
        assert!(parse("spin", "-1").is_err());
        for list in ["4-2", "-1", ",", "one", "0-99999999999"] {
            assert!(parse("cpu", list).is_err(), "{list}");
        }
    }
}
