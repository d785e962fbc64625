//! The settings' table as flags.

use std::collections::HashMap;
use std::env;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};
use sidelane_flow::Settings;
use sidelane_flow::settings::{Environment, SWITCH, Setting, TABLE};

/// Valid settings.
pub struct Flags {
    /// Those given as flags, by the names of their variables.
    pub given: HashMap<&'static str, String>,
    /// What they come to with those in the environment.
    pub settings: Settings,
}

/// Whether repeating the flag adds to its value rather than replaces it.
fn is_list(setting: &Setting) -> bool {
    setting.value.ends_with("...]")
}

impl clap::Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(TABLE.iter().map(|setting| {
            let flag = Arg::new(setting.flag)
                .long(setting.flag)
                .short((setting.flag == "profile").then_some('p'))
                .value_name(setting.value)
                .action(ArgAction::Append)
                .allow_negative_numbers(true)
                .help(format!("{} [env: {}]", setting.help, setting.variable))
                .help_heading("Settings");
            match setting.value {
                SWITCH => flag.num_args(0..=1).require_equals(true).default_missing_value("1"),
                _ => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |setting: &Setting| {
            let mut values = matches.get_many::<String>(setting.flag)?.cloned();
            let value = if is_list(setting) { values.collect::<Vec<_>>().join(",") } else { values.next_back()? };
            Some((setting.variable, value))
        };
        let flags: HashMap<_, _> = TABLE.iter().filter_map(given).collect();
        let overrides = flags.iter().map(|(variable, value)| (variable.into(), value.into()));
        match Environment::new(env::vars_os().chain(overrides)).apply(Settings::default()) {
            Ok(settings) => Ok(Self { given: flags, settings }),
            Err(bad) => Err(clap::Error::raw(ErrorKind::InvalidValue, bad)),
        }
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
