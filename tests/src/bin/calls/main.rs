//! The cases of the differential suite, which `tests/differential.rs` runs on the kernel and under sidelane.
//!
//! A case uses sockets through the C library and prints what it sees. Nothing that it prints may depend on timing.

#[macro_use]
mod transcript;

mod bypass;
mod cases;
mod peer;
mod scene;
mod sys;

use clap::Parser;

use scene::Scene;

#[derive(Parser)]
enum Command {
    /// Print the name of every case
    List,
    /// Run one case
    Run {
        case: String,
        #[command(flatten)]
        scene: Scene,
    },
}

fn main() {
    match Command::parse() {
        Command::List => cases::all().for_each(|(name, _)| println!("{name}")),
        Command::Run { case, scene } => {
            let (_, run) = cases::all().find(|(name, _)| *name == case).expect("there is such a case");
            scene.enter();
            run();
        }
    }
}
