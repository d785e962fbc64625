//! `sidelane doctor`: whether this host can accelerate, and how to tune it. It only reads.

mod host;
mod interface;
mod placement;
mod report;
mod tuning;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use sidelane_linux::netdev::Device;
use sidelane_linux::routing::{Link, LinkKind, Routing};
use sidelane_linux::topology::{Nic, Root, Topology};

use crate::complaint::say;
use host::Access;
use report::{Report, Section};

const NOT_READY: u8 = 1;
const FAILED: u8 = 2;

const EXAMPLE: &str = "\
Examples:
  sudo sidelane doctor eth1
  sidelane doctor --json | jq '.sections[].findings[] | select(.fix)'

It changes nothing and attaches nothing. Run it as the user who will run the program.
The exit status is 0 if flows can be accelerated, even with advice to follow, 1 if they cannot, and 2 if there is
no such interface or the host cannot be examined.";

/// Check that this host can accelerate, and how well it is tuned for latency
#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub struct Doctor {
    /// The interface to examine; by default, every Ethernet interface that is up
    #[arg(value_name = "IFACE")]
    interface: Option<String>,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,

    /// Read `sys` and `proc` under this folder
    #[arg(long, value_name = "FOLDER", default_value = "/", hide = true)]
    root: PathBuf,
}

impl Doctor {
    pub fn main(self) -> ExitCode {
        let outcome = self.examine().and_then(|report| {
            let text = if self.json { format!("{:#}\n", serde_json::json!(report)) } else { report.to_string() };
            match io::stdout().write_all(text.as_bytes()) {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(format!("cannot print: {error}")),
                _ => Ok(report.ready),
            }
        });
        ExitCode::from(
            outcome.inspect_err(|error| say(error)).map_or(FAILED, |ready| if ready { 0 } else { NOT_READY }),
        )
    }

    fn examine(&self) -> Result<Report, String> {
        let mut routing = Routing::open().map_err(|error| format!("cannot list the interfaces: {error}"))?;
        let links = routing.links().map_err(|error| error.to_string())?;
        let chosen: Vec<&Link> = match &self.interface {
            None => links.iter().filter(|link| link.up && link.kind != LinkKind::Other).collect(),
            Some(name) => vec![links.iter().find(|link| link.name == *name).ok_or_else(|| {
                let names: Vec<_> = links.iter().map(|link| link.name.as_str()).collect();
                format!("there is no interface {name}; this host has {}", names.join(", "))
            })?],
        };
        let root = Root(self.root.clone());
        let (topology, access) = (Topology::read(&root), Access::read());
        let examine = |link: &&Link| {
            // /sys shows the namespace of whoever mounted it, where the name may be another device's.
            let is_shown = root.number(format!("sys/class/net/{}/ifindex", link.name)) == Some(link.index);
            let nic = Nic::read(&root, &link.name).filter(|_| is_shown);
            let mut findings = interface::findings(link, &links, &Device::read(link), &access);
            findings.extend(placement::findings(&root, &topology, &link.name, nic.as_ref()));
            Section { subject: "interface", interface: Some(link.name.clone()), findings }
        };
        let interfaces = chosen.iter().map(examine).collect();
        let host = host::findings(&root, &access, &links, !chosen.is_empty());
        Ok(Report::new(host, interfaces, tuning::findings(&root, &topology)))
    }
}
