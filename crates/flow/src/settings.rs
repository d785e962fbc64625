//! The settings. One table makes each of them a flag, an environment variable and a row of the manual.

mod environment;

use std::ops::RangeInclusive;
use std::time::Duration;

pub use environment::{BadEnvironment, DISABLED, EXPLAINED, Environment, FIRST_PID, ONLOAD, OnloadSetting, WELCOME};

use crate::Mode;

/// The [`Setting::value`] of a flag that needs none.
pub const SWITCH: &str = "0|1";
/// The exit status of a launch that [`Settings::strict`] has stopped. `env` and `timeout` fail with it too.
pub const REFUSED: u8 = 125;

/// When flows are promoted and how long a wait spins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Profile {
    /// Promotes chatty flows, spins for a bounded time, and hands idle and bulk flows back.
    #[default]
    Auto,
    /// Promotes every flow at once, spins without limit, and hands bulk flows back, but no idle ones.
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

/// How an agent treats its host. In a program's settings, it is for the agent that the program starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// The budget of preferred busy polling, if that is on.
    pub busy_poll: Option<u16>,
    /// The queue that the NIC is to send promoted connections to.
    pub hardware_queue: Option<u32>,
    /// Whether the host's huge pages are left alone.
    pub small_pages: bool,
    /// Whether flows are promoted whatever the host's firewall and traffic control would do to them.
    pub ignores_policy: bool,
}

impl Tuning {
    /// The rows of [`TABLE`] that set it.
    pub fn rows() -> impl Iterator<Item = &'static Setting> {
        TABLE.iter().filter(|setting| setting.is_tuning())
    }

    /// The tuning that `lookup` gives for those rows.
    pub fn read(lookup: impl Fn(&Setting) -> Option<String>) -> Result<Self, BadSetting> {
        Ok(Settings::default().with(|setting| setting.is_tuning().then(|| lookup(setting))?)?.tuning)
    }
}

/// The settings of one process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// See [`Profile`].
    pub profile: Profile,
    /// The interfaces to attach at start-up and to keep to. If empty, each is attached at its first flow.
    pub interfaces: Vec<String>,
    /// The mode to attach interfaces in, unless that is left to the agent.
    pub mode: Option<Mode>,
    /// How long a wait spins before it sleeps, in place of the profile's choice.
    pub spin: Option<Duration>,
    /// Whether a connection that carries bulk data is treated like any other.
    pub keeps_bulk: bool,
    /// The CPUs to pin the process to, if any.
    pub cpus: Option<Cpus>,
    /// The interfaces that are never attached or used.
    pub excluded_interfaces: Vec<String>,
    /// If there are any, a flow is promoted only if one of its two ports is among them.
    pub ports: Vec<RangeInclusive<u16>>,
    /// A flow with either port among these is never promoted.
    pub excluded_ports: Vec<RangeInclusive<u16>>,
    /// Whether a preloaded program that cannot be accelerated fails at launch.
    pub strict: bool,
    /// Whether a preloaded program says at exit what was bypassed.
    pub summary: bool,
    /// Whether the preload library does nothing.
    pub disabled: bool,
    /// See [`Tuning`].
    pub tuning: Tuning,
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

impl Setting {
    fn is_tuning(&self) -> bool {
        matches!(self.flag, "busy-poll" | "hardware-queue" | "no-huge-pages" | "ignore-policy")
    }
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
        help: "Attach to these interfaces at start-up, by native XDP where that is safe, and use no others but `lo`; by default each is attached at its first flow, in `tc` mode",
        apply: |settings, value| interface_names(value).map(|names| settings.interfaces = names),
    },
    Setting {
        flag: "mode",
        variable: "SIDELANE_MODE",
        value: "auto|zero-copy|copy|tc",
        help: "How frames arrive; `auto`, the default, is `tc` unless the interface is named; `zero-copy` and `copy` reset the link on most drivers",
        apply: |settings, value| {
            let bare = |name: &str| name.replace(['-', '_', ' '], "").to_ascii_lowercase();
            settings.mode = Mode::ALL.into_iter().find(|mode| bare(mode.name()) == bare(value));
            (settings.mode.is_some() || bare(value) == "auto")
                .then_some(())
                .ok_or("`auto`, `zero-copy`, `copy` or `tc`")
        },
    },
    Setting {
        flag: "exclude-interface",
        variable: "SIDELANE_EXCLUDE_INTERFACE",
        value: "NAME[,NAME...]",
        help: "Never attach to these interfaces or use them; `lo` turns pipes off",
        apply: |settings, value| interface_names(value).map(|names| settings.excluded_interfaces = names),
    },
    Setting {
        flag: "port",
        variable: "SIDELANE_PORT",
        value: "PORT[-PORT][,...]",
        help: "Promote only flows whose local or remote port is among these, such as `6379,9000-9099`",
        apply: |settings, value| port_ranges(value).map(|ranges| settings.ports = ranges),
    },
    Setting {
        flag: "exclude-port",
        variable: "SIDELANE_EXCLUDE_PORT",
        value: "PORT[-PORT][,...]",
        help: "Never promote a flow whose local or remote port is among these, even if `--port` allows it",
        apply: |settings, value| port_ranges(value).map(|ranges| settings.excluded_ports = ranges),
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
        flag: "keep-bulk",
        variable: "SIDELANE_KEEP_BULK",
        value: SWITCH,
        help: "Keep a connection in its lane while it carries bulk data; by default that goes to the kernel, which moves it faster",
        apply: |settings, value| switch(value).map(|is_on| settings.keeps_bulk = is_on),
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
    Setting {
        flag: "busy-poll",
        variable: "SIDELANE_BUSY_POLL",
        value: "BUDGET",
        help: "Have a spinning thread run the NIC's driver, for up to this many frames at a time, such as `64`; `0`, the default, leaves that to interrupts",
        apply: |settings, value| {
            let budget = value.parse().map_err(|_| "a number of frames up to 65535, or `0`")?;
            settings.tuning.busy_poll = (budget != 0).then_some(budget);
            Ok(())
        },
    },
    Setting {
        flag: "hardware-queue",
        variable: "SIDELANE_HARDWARE_QUEUE",
        value: "QUEUE|off",
        help: "Have the NIC send each promoted TCP connection to this receive queue, by an n-tuple rule",
        apply: |settings, value| {
            let queue = (value != "off").then(|| value.parse()).transpose();
            settings.tuning.hardware_queue = queue.map_err(|_| "a queue's number, or `off`")?;
            Ok(())
        },
    },
    Setting {
        flag: "no-huge-pages",
        variable: "SIDELANE_NO_HUGE_PAGES",
        value: SWITCH,
        help: "Leave the host's reserved huge pages to other programs; by default frames are put in them",
        apply: |settings, value| switch(value).map(|is_on| settings.tuning.small_pages = is_on),
    },
    Setting {
        flag: "ignore-policy",
        variable: "SIDELANE_IGNORE_POLICY",
        value: SWITCH,
        help: "Promote flows even if the host's firewall, shaping or BPF programs would act on them, and so skip those; by default such flows stay in the kernel",
        apply: |settings, value| switch(value).map(|is_on| settings.tuning.ignores_policy = is_on),
    },
    Setting {
        flag: "strict",
        variable: "SIDELANE_STRICT",
        value: SWITCH,
        help: "Fail at launch, with status 125, rather than run a program that cannot be accelerated",
        apply: |settings, value| switch(value).map(|is_on| settings.strict = is_on),
    },
    Setting {
        flag: "summary",
        variable: "SIDELANE_SUMMARY",
        value: SWITCH,
        help: "At exit, print what was bypassed and why the rest was not",
        apply: |settings, value| switch(value).map(|is_on| settings.summary = is_on),
    },
    Setting {
        flag: "disable",
        variable: "SIDELANE_DISABLE",
        value: SWITCH,
        help: "Accelerate nothing and start no agent, to compare with the kernel without changing a launch script",
        apply: |settings, value| switch(value).map(|is_on| settings.disabled = is_on),
    },
];

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|sign: char| sign == ',' || sign.is_whitespace()).filter(|item| !item.is_empty())
}

fn interface_names(list: &str) -> Result<Vec<String>, &'static str> {
    let name = |name: &str| (name.len() < 16 && !name.contains('/')).then(|| name.into());
    items(list).map(name).collect::<Option<_>>().ok_or("interface names, separated by commas")
}

fn port_ranges(list: &str) -> Result<Vec<RangeInclusive<u16>>, &'static str> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?).filter(|range: &RangeInclusive<u16>| !range.is_empty())
    };
    items(list).map(range).collect::<Option<_>>().ok_or("ports and ranges, such as `6379,9000-9099`")
}

fn switch(value: &str) -> Result<bool, &'static str> {
    match value.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("`1` or `0`"),
    }
}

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
        for typed in ["zero-copy", "zerocopy", "Zero_Copy"] {
            assert_eq!(parse("mode", typed).unwrap().mode, Some(Mode::ZeroCopy));
        }
        assert_eq!((parse("mode", "TC").unwrap().mode, parse("mode", "auto").unwrap().mode), (Some(Mode::Tc), None));
        assert_eq!(parse("spin", "250").unwrap().spin, Some(Duration::from_micros(250)));
        assert_eq!(parse("cpu", "auto").unwrap().cpus, Some(Cpus::Auto));
        assert_eq!(parse("cpu", "8, 2-4,3").unwrap().cpus, Some(Cpus::List(vec![2, 3, 4, 8])));
        assert_eq!(parse("port", "80, 9000-9099,").unwrap().ports, [80..=80, 9000..=9099]);
        assert!(parse("strict", "True").unwrap().strict && !parse("strict", "off").unwrap().strict);
    }

    #[test]
    fn an_agent_reads_its_own_rows_and_no_others() {
        let tuning = |value: &str| Tuning::read(|_| Some(value.into()));
        assert_eq!(
            tuning("1"),
            Ok(Tuning { busy_poll: Some(1), hardware_queue: Some(1), small_pages: true, ignores_policy: true })
        );
        assert_eq!(tuning("0"), Ok(Tuning { hardware_queue: Some(0), ..Tuning::default() }));
        assert_eq!(parse("hardware-queue", "off").unwrap().tuning, Tuning::default());
        assert!(parse("busy-poll", "65536").is_err() && parse("hardware-queue", "-1").is_err());
    }

    #[test]
    fn a_bad_value_is_named_with_its_setting() {
        let error = parse("profile", "fast").unwrap_err().to_string();
        assert_eq!(error, "--profile (SIDELANE_PROFILE) is \"fast\", but must be `auto` or `latency`");
        assert!(parse("mode", "generic").is_err() && parse("spin", "-1").is_err() && parse("strict", "maybe").is_err());
        for list in ["65536", "90-80", "http", "80-"] {
            assert!(parse("exclude-port", list).is_err(), "{list}");
        }
        for list in ["4-2", "-1", ",", "one", "0-99999999999"] {
            assert!(parse("cpu", list).is_err(), "{list}");
        }
    }
}
