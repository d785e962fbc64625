//! The build script of the command and of the libraries. It lets them load on an older glibc than the builder's.
//!
//! std refers weakly to some new functions, and does without them where they are missing. But a linker that finds one
//! records its version as a need, and a loader that lacks the version refuses the whole file.

const OPTIONAL: [&str; 3] = ["pidfd_getpid", "pidfd_spawnp", "posix_spawn_file_actions_addchdir"];

fn main() {
    // Cargo watches the script itself. Without this line it would run it again for every change in the package.
    println!("cargo::rerun-if-changed=Cargo.toml");
    // A program may export a function that the library hooks, and call the library's from it. So the library's own calls
    // to its hooks must not be the loader's to resolve.
    println!("cargo::rustc-link-arg=-Wl,-Bsymbolic-functions");
    if env!("CARGO_PKG_NAME") == "sidelane-direct" {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libsidelane_direct.so.0");
    }
    let is_hooked = |function: &&str| *function == "pidfd_spawnp" && env!("CARGO_PKG_NAME") == "sidelane-preload";
    for function in OPTIONAL.into_iter().filter(|function| !is_hooked(function)) {
        // This renames the reference to one that nothing defines, so it is null everywhere.
        println!("cargo::rustc-link-arg=-Wl,--wrap={function}");
    }
}
