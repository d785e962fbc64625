//! What the benchmarks share: building the product, checking their privilege, and comparing medians.

use std::env;
use std::path::PathBuf;
use std::process::{self, Command};

use rustix::thread::{CapabilitySet, capabilities};

const ADVICE: &str = r#"The benchmarks make network namespaces, which needs root (in a container, --privileged).
To build as yourself and run only them as root, from the root of the checkout:

  cargo build --release
  cargo bench --config "target.'cfg(unix)'.runner=['sudo', 'env', 'PRODUCT_DIR=$PWD/target/release']"
"#;

/// Returns the `sidelane` command, with the preload library beside it. Both are built unless `PRODUCT_DIR` holds them.
///
/// Without the privilege to make namespaces, it says how to get it and exits.
pub fn prepare() -> PathBuf {
    let executable = env::current_exe().expect("the path of this benchmark");
    let folder = env::var_os("PRODUCT_DIR").map(PathBuf::from).unwrap_or_else(|| {
        build();
        executable.ancestors().nth(2).expect("a benchmark is in PROFILE/deps").with_file_name("release")
    });
    let Ok(command) = folder.join("sidelane").canonicalize() else {
        fail(&format!("There is no sidelane in {}. Run `cargo build --release`.", folder.display()));
    };
    require_privilege();
    command
}

/// Says how to get the privilege to make namespaces, and exits, unless the process has it.
pub fn require_privilege() {
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
    if !capabilities(None).is_ok_and(|held| held.effective.contains(needed)) {
        fail(ADVICE);
    }
}

/// `None` if there are no values.
pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

/// Prints what stands above the rows of [`compare`].
pub fn print_heading() {
    println!(
        "{:64}{:>12}{:>12}{:>10}{:>16}{:>16}",
        "", "kernel", "sidelane", "ratio", "kernel, least", "sidelane, least"
    );
}

/// Each with its name.
pub type Figures = Vec<(String, f64)>;

/// Prints the medians of the kernel's and sidelane's figures in so many rounds, and that of their ratios. The machine's
/// stalls only ever add to a time, so each one's least shows what is left without them.
pub fn compare(rounds: u32, round: impl Fn() -> [Figures; 2]) {
    let turns: Vec<_> = (0..rounds).map(|_| round()).collect();
    for (row, (name, _)) in turns[0][0].iter().enumerate() {
        let [kernel, ours] = [0, 1].map(|side| median(turns.iter().map(|turn| turn[side][row].1)).unwrap_or(0.0));
        let ratios = turns.iter().map(|[kernel, ours]| ours[row].1 / kernel[row].1).filter(|ratio| ratio.is_finite());
        let ratio = median(ratios).map_or("-".into(), |ratio| format!("{ratio:.2}x"));
        let [its, least] = [0, 1].map(|side| turns.iter().map(|turn| turn[side][row].1).fold(f64::INFINITY, f64::min));
        println!("{name:64}{kernel:>12.0}{ours:>12.0}{ratio:>10}{its:>16.0}{least:>16.0}");
    }
}

/// `cargo bench` builds neither a command nor a `cdylib`.
fn build() {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Build scripts watch variables that cargo has set for us, and would run again at each change.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    cargo.args(["build", "--release"]).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    if !cargo.status().is_ok_and(|status| status.success()) {
        fail("`cargo build --release` failed. Mend it, or set PRODUCT_DIR to a folder that holds its results.");
    }
}

fn fail(message: &str) -> ! {
    eprintln!("{message}");
    process::exit(1)
}
