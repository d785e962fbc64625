//! `cargo xtask dist`: a .deb and a tarball of the same files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::glibc;
use crate::packages::{self, BUILD, DIST};
use crate::workspace::Workspace;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LIBRARY: &str = "libsidelane_preload.so";
const DIRECT: &str = "libsidelane_direct";
const UNIT: &str = "lib/systemd/system/sidelane-agent.service";
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/sidelane"),
    ("zsh", "share/zsh/vendor-completions/_sidelane"),
    ("fish", "share/fish/vendor_completions.d/sidelane.fish"),
];

pub struct Packages {
    pub deb: PathBuf,
    pub tarball: PathBuf,
}

pub fn run(workspace: &Workspace) -> Result<Packages> {
    packages::ensure(workspace, &[BUILD, DIST])?;
    let (shell, product) = (&workspace.shell, workspace.build_product()?);
    let dist = shell.create_dir(workspace.target()?.join("dist"))?;
    let scratch = shell.create_temp_dir()?;
    let root = scratch.path().join("root");
    stage(shell, &product, &root.join("usr"))?;
    let packages = Packages { deb: deb(shell, &root, &dist)?, tarball: tarball(shell, &root.join("usr"), &dist)? };
    println!("{}\n{}", packages.deb.display(), packages.tarball.display());
    Ok(packages)
}

/// The command and the library find each other through `../lib` and `../bin`, so any prefix will do.
fn stage(shell: &Shell, product: &Path, prefix: &Path) -> Result<()> {
    let (command, library) = (product.join("sidelane"), product.join(LIBRARY));
    glibc::check(shell, &command)?;
    glibc::check(shell, &library)?;
    cmd!(shell, "install -D --strip -m755 {command} {prefix}/bin/sidelane").quiet().run()?;
    cmd!(shell, "install -D --strip -m644 {library} {prefix}/lib/{LIBRARY}").quiet().run()?;
    cmd!(shell, "install -D -m644 -t {prefix}/include include/sidelane.h include/sidelane_direct.h").quiet().run()?;
    stage_direct(shell, product, &prefix.join("lib"))?;
    cmd!(shell, "install -D -m644 packaging/sidelane-agent.service {prefix}/{UNIT}").quiet().run()?;

    let manual = shell.create_dir(prefix.join("share/doc/sidelane"))?;
    cmd!(shell, "cp -R README.md docs LICENSE-APACHE LICENSE-MIT {manual}").quiet().run()?;
    let licences = "sidelane is offered under either of LICENSE-MIT and LICENSE-APACHE, in this folder.\n";
    shell.write_file(manual.join("copyright"), licences)?;

    let pages = prefix.join("share/man/man1");
    cmd!(shell, "{command} generate man {pages}").quiet().run()?;
    cmd!(shell, "gzip -9 --no-name --recursive {pages}").quiet().run()?;
    for (name, path) in COMPLETIONS {
        shell.write_file(prefix.join(path), cmd!(shell, "{command} generate completions {name}").read()? + "\n")?;
    }
    Ok(())
}

/// The direct level for C. Its pkg-config file finds the prefix from its own place.
fn stage_direct(shell: &Shell, product: &Path, lib: &Path) -> Result<()> {
    glibc::check(shell, &product.join(DIRECT).with_extension("so"))?;
    cmd!(shell, "install --strip -m644 {product}/{DIRECT}.so {lib}/{DIRECT}.so.0").quiet().run()?;
    cmd!(shell, "ln -s {DIRECT}.so.0 {lib}/{DIRECT}.so").quiet().run()?;
    // The bitcode is for Rust's own link-time optimisation, and a C linker's plugin may trip over it.
    let needless = ["--strip-debug", "--remove-section=.llvmbc", "--remove-section=.llvmcmd"];
    cmd!(shell, "strip {needless...} {product}/{DIRECT}.a -o {lib}/{DIRECT}.a").quiet().run()?;
    let description = shell.read_file("packaging/sidelane-direct.pc")?.replace("@VERSION@", VERSION);
    Ok(shell.write_file(lib.join("pkgconfig/sidelane-direct.pc"), description)?)
}

fn deb(shell: &Shell, root: &Path, dist: &Path) -> Result<PathBuf> {
    let architecture = cmd!(shell, "dpkg --print-architecture").read()?;
    let size = cmd!(shell, "du -sk --apparent-size {root}").read()?;
    let control = shell
        .read_file("packaging/control")?
        .replace("@VERSION@", VERSION)
        .replace("@ARCHITECTURE@", &architecture)
        .replace("@SIZE@", size.split_whitespace().next().context("du printed nothing")?)
        .replace("@GLIBC@", glibc::OLDEST);
    shell.write_file(root.join("DEBIAN/control"), control)?;
    shell.write_file(root.join("DEBIAN/triggers"), "activate-noawait ldconfig\n")?;
    cmd!(shell, "install -m755 packaging/postinst packaging/prerm {root}/DEBIAN").quiet().run()?;
    cmd!(shell, "chmod -R u=rwX,go=rX {root}").quiet().run()?;
    let deb = dist.join(format!("sidelane_{VERSION}_{architecture}.deb"));
    cmd!(shell, "dpkg-deb --root-owner-group --build {root} {deb}").quiet().ignore_stdout().run()?;
    Ok(deb)
}

/// The tarball is meant for `/usr/local`.
fn tarball(shell: &Shell, prefix: &Path, dist: &Path) -> Result<PathBuf> {
    let unit = prefix.join(UNIT);
    shell.write_file(&unit, shell.read_file(&unit)?.replace("=/usr/bin/", "=/usr/local/bin/"))?;
    cmd!(shell, "mv {prefix}/share/zsh/vendor-completions {prefix}/share/zsh/site-functions").quiet().run()?;
    let name = format!("sidelane-{VERSION}-{}-linux", std::env::consts::ARCH);
    let (tarball, rename) = (dist.join(format!("{name}.tar.gz")), format!("s,^[.],{name},"));
    cmd!(shell, "tar -czf {tarball} --owner=0 --group=0 --sort=name --transform {rename} -C {prefix} .")
        .quiet()
        .run()?;
    Ok(tarball)
}
