//! The project's chores. They build as the user, and ask sudo only to install packages and to enter namespaces.

mod circles;
mod demo;
mod dist;
mod docs;
mod glibc;
mod installs;
mod lint;
mod nightly;
mod packages;
mod qemu;
mod soak;
mod test;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

use crate::packages::{BUILD, DEMO, LANGUAGES, TEST, WORKLOADS};
use crate::workspace::Workspace;

/// The project's chores. Each installs the system packages that it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    Demo(demo::Demo),
    Test(test::Test),
    Soak(soak::Soak),
    Fuzz(nightly::Fuzz),
    Miri(nightly::Miri),
    /// Install the programs that `cargo bench --bench workloads` runs
    Workloads,
    /// Make the .deb and the tarball
    Dist,
    /// Install from the .deb, the tarball, a path and a git URL, and test each
    Installs,
    /// Write the generated parts of the manual again
    Docs,
    Qemu(qemu::Qemu),
    /// Check the formatting and run the linters of every language in the tree
    Lint,
}

fn main() -> ExitCode {
    let chore = Chore::parse();
    let outcome = Workspace::open().and_then(|workspace| match chore {
        Chore::Demo(demo) => demo.run(&workspace),
        Chore::Test(test) => test.run(&workspace),
        Chore::Soak(soak) => soak.run(&workspace),
        Chore::Fuzz(fuzz) => fuzz.run(&workspace),
        Chore::Miri(miri) => miri.run(&workspace),
        Chore::Workloads => packages::ensure(&workspace, &[BUILD, DEMO, LANGUAGES, TEST, WORKLOADS]),
        Chore::Dist => dist::run(&workspace).map(drop),
        Chore::Installs => installs::run(&workspace),
        Chore::Docs => docs::run(&workspace),
        Chore::Qemu(qemu) => qemu.run(&workspace),
        Chore::Lint => lint::run(&workspace),
    });
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
