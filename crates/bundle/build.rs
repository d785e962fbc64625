//! Builds the preload library with a second cargo, since stable cargo cannot depend on a `cdylib`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    if cfg!(feature = "built-beside") || env::var("PROFILE")? != "release" {
        return Ok(fs::write(out.join("library"), [])?);
    }

    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let (triple, target) = (env::var("TARGET")?, out.join("target"));
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--release", "--package", "sidelane-preload", "--target", &triple])
        .current_dir(&workspace)
        // The cargo that runs this script holds the locks of its own folders.
        .env("CARGO_TARGET_DIR", &target)
        .env("CARGO_BUILD_BUILD_DIR", &target)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the preload library could not be built".into());
    }
    let library = target.join(triple).join("release/libsidelane_preload.so");
    fs::copy(&library, out.join("library"))?;

    // Cargo lists the library's sources as a rule for make, in which a space within a name is escaped.
    let rule = fs::read_to_string(library.with_extension("d"))?.replace("\\ ", "\0");
    let sources = rule.split_whitespace().skip(1).map(|source| PathBuf::from(source.replace('\0', " ")));
    let manifests = ["Cargo.toml", "Cargo.lock", "shim/Cargo.toml"].map(|name| workspace.join(name));
    // What the build itself wrote is newer than this run, and would cause another.
    for source in sources.chain(manifests).filter(|source| !source.starts_with(&out)) {
        println!("cargo::rerun-if-changed={}", source.display());
    }
    Ok(())
}
