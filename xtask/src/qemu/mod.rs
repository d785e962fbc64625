//! `cargo xtask qemu`: real drivers, and the devices that are stacked on them, without a NIC.
//!
//! The checks are an ordinary test executable, which runs inside the guest. One boot serves all the cells of a kernel
//! and a NIC. Nothing here needs KVM.

mod console;
mod debian;
mod emulator;
mod initramfs;
mod kernel;
mod matrix;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::cmd;

use crate::packages::{self, BUILD, DEMO, QEMU};
use crate::workspace::Workspace;
use console::{Console, Outcome, Verdict};
use emulator::{Boot, Emulator};
use kernel::Kernel;
use matrix::{Cell, Selection};

pub use debian::KEYRING;

/// The test target that runs in the guest.
pub const GUEST_TEST: &str = "guest";

/// Boot QEMU, and test real drivers and stacked devices on Debian's kernels, in every mode
#[derive(clap::Args)]
pub struct Qemu {
    #[command(flatten)]
    selection: Selection,
    /// Name the cells, and run none
    #[arg(long)]
    list: bool,
}

impl Qemu {
    pub fn run(self, workspace: &Workspace) -> Result<()> {
        let cells = self.selection.cells()?;
        if self.list {
            cells.iter().for_each(|cell| println!("{}", cell.to_string().trim_end()));
            return Ok(());
        }
        let guests = Guests::prepare(workspace)?;
        let mut outcomes = Vec::new();
        for cells in cells.chunk_by(|one, next| one.kernel == next.kernel && one.nic == next.nic) {
            outcomes.extend(guests.run(cells)?);
        }
        println!("\n{:14} {:14} {:14} {:16} {:>5}  outcome", "kernel", "NIC", "case", "mode", "time");
        cells.iter().zip(&outcomes).for_each(|(cell, outcome)| println!("{cell} {outcome}"));
        let failed = outcomes.iter().filter(|outcome| outcome.verdict != Verdict::Passed).count();
        ensure!(failed == 0, "{failed} of {} cells in QEMU did not pass", cells.len());
        Ok(())
    }
}

/// What all guests have in common.
struct Guests<'a> {
    workspace: &'a Workspace,
    cache: PathBuf,
    emulator: Emulator,
    product: PathBuf,
    executable: PathBuf,
    tests: Vec<String>,
}

impl<'a> Guests<'a> {
    fn prepare(workspace: &'a Workspace) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "the guest runs this machine's executables, and is x86-64 only");
        packages::ensure(workspace, &[BUILD, DEMO, QEMU])?;
        let shell = &workspace.shell;
        let product = shell.var_os("PRODUCT_DIR").map_or_else(|| workspace.build_product(), |it| Ok(it.into()))?;
        let executable = build_guest_test(workspace)?;
        let tests = cmd!(shell, "{executable} --list --format=terse").read()?;
        let tests: Vec<_> = tests.lines().filter_map(|line| Some(line.strip_suffix(": test")?.into())).collect();
        matrix::check_coverage(&tests)?;
        let cache = shell.create_dir(workspace.target()?.join("qemu"))?;
        let emulator = Emulator::fetch(workspace, &cache).context("cannot fetch QEMU")?;
        Ok(Self { workspace, cache, emulator, product, executable, tests })
    }

    /// Runs cells that have one kernel and NIC.
    fn run(&self, cells: &[Cell]) -> Result<Vec<Outcome>> {
        let (workspace, Cell { kernel: release, nic, .. }) = (self.workspace, &cells[0]);
        let kernel = Kernel::fetch(workspace, &self.cache, release);
        let kernel = kernel.with_context(|| format!("cannot fetch the kernel `{release}`"))?;
        let (folder, driver) = (workspace.shell.create_temp_dir()?, emulator::driver(*nic));
        let initramfs = initramfs::build(workspace, folder.path(), &kernel, driver, &self.product, &self.executable)?;

        let tests: Vec<_> = cells.iter().flat_map(|cell| self.tests_of(cell)).collect();
        let boot = Boot { image: kernel.image()?, initramfs: &initramfs, nic: *nic, tests: &tests };
        eprintln!("     Booting {release} with {nic}");
        let console = watch(self.emulator.command(workspace, &boot)?)?;
        Ok(cells.iter().map(|cell| console.outcome(&self.tests_of(cell))).collect())
    }

    fn tests_of(&self, cell: &Cell) -> Vec<&str> {
        self.tests.iter().map(String::as_str).filter(|test| cell.has_test(test)).collect()
    }
}

fn build_guest_test(workspace: &Workspace) -> Result<PathBuf> {
    let build = ["test", "--workspace", "--no-run", "--message-format=json-render-diagnostics", "--test", GUEST_TEST];
    let messages = workspace.cargo().args(build).read()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let artifact = messages.find(|message| message["target"]["name"] == GUEST_TEST);
    artifact.and_then(|it| Some(it["executable"].as_str()?.into())).context("cargo built no test for the guest")
}

/// Shows the console until QEMU ends. If it ends early, the tests that it cut short say so in their outcomes.
fn watch(mut qemu: Command) -> Result<Console> {
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot start QEMU")?;
    let mut console = Console::default();
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        console.read(&line);
        println!("{line}");
    }
    match qemu.wait()? {
        status if status.code() == Some(124) => eprintln!("The guest ran out of time."),
        status if !status.success() => eprintln!("QEMU ended with {status}."),
        _ => {}
    }
    Ok(console)
}
