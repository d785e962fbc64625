//! `sidelane generate`: completions and man pages, from the same definitions as `--help`.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap_complete::Shell;

use crate::complaint::say;

const EXAMPLES: &str = "\
Examples:
  sidelane generate completions bash >~/.local/share/bash-completion/completions/sidelane
  sidelane generate man ~/.local/share/man/man1

The package and the tarball have these already. The exit status is 0, or 1 if the output cannot be written.";

/// Write shell completions or man pages
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Generate {
    #[command(subcommand)]
    product: Product,
}

#[derive(clap::Subcommand)]
enum Product {
    /// Print the completions for a shell
    Completions { shell: Shell },
    /// Write a man page for each command into a folder
    Man { folder: PathBuf },
}

impl Generate {
    pub fn main(self, mut command: clap::Command) -> ExitCode {
        let outcome = match self.product {
            Product::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command, "sidelane", &mut script);
                io::stdout().write_all(&script)
            }
            Product::Man { folder } => {
                fs::create_dir_all(&folder).and_then(|()| clap_mangen::generate_to(command, folder))
            }
        };
        outcome
            .inspect_err(|error| say(format_args!("cannot write: {error}")))
            .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
    }
}
