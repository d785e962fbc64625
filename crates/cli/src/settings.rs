//! The settings' table as flags.

use std::collections::HashMap;
use std::env;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command};
use sidelane_flow::Settings;
use sidelane_flow::settings::{Setting, TABLE};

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
            Arg::new(setting.flag)
                .long(setting.flag)
                .value_name(setting.value)
                .action(ArgAction::Append)
                .allow_negative_numbers(true)
                .help(format!("{} [env: {}]", setting.help, setting.variable))
                .help_heading("Settings")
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
        let inherited = |variable| Some(env::var_os(variable)?.to_string_lossy().into_owned());
        match Settings::default().with(|row| flags.get(row.variable).cloned().or_else(|| inherited(row.variable))) {
            Ok(settings) => Ok(Self { given: flags, settings }),
            Err(bad) => Err(clap::Error::raw(ErrorKind::InvalidValue, bad)),
        }
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
