//! The privileged side of sidelane.
#![allow(missing_docs, unused_variables)]

use std::os::fd::OwnedFd;

use sidelane_flow::Reason;

#[derive(Clone, Debug, Default)]
pub struct Config {
    pub allowed_users: Vec<u32>,
    pub allowed_groups: Vec<u32>,
    pub interfaces: Vec<String>,
    pub on_demand: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the agent is not built yet")]
    Unbuilt,
}

impl Error {
    pub fn reason(&self) -> Option<Reason> {
        None
    }
    pub fn is_already_running(&self) -> bool {
        false
    }
}

pub struct Agent(());

impl Agent {
    pub fn bind(config: Config) -> Result<Self, Error> {
        Err(Error::Unbuilt)
    }
    pub fn run(self) -> Result<(), Error> {
        Err(Error::Unbuilt)
    }
}

pub fn spawn_private() -> Result<OwnedFd, Error> {
    Err(Error::Unbuilt)
}
