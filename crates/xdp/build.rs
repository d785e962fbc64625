//! Compiles the BPF programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|order| order == "big");
    let orders_stores = env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|architecture| architecture == "x86_64");
    let plain = ["groups", "hold", "tc", "xdp"].map(|name| (name, name, None));
    for (name, object, variant) in plain.into_iter().chain([("groups", "groups-seeing", Some("-DSEES_KERNEL"))]) {
        // `-g` gives the BTF that describes the maps, and `v3` the atomics that return a value.
        let status = Command::new(&clang)
            .args(["-target", if big_endian { "bpfeb" } else { "bpfel" }])
            .args(["-mcpu=v3", "-O2", "-g", "-fdebug-compilation-dir=.", "-Wall", "-nostdinc"])
            .args(orders_stores.then_some("-DORDERED_STORES"))
            .args(variant)
            .args(["-c", &format!("bpf/{name}.c"), "-o"])
            .arg(folder.join(format!("{object}.o")))
            .status()
            .unwrap_or_else(|error| {
                panic!("cannot run `{clang}`, which compiles the BPF programs: {error}; install clang")
            });
        assert!(status.success(), "`{clang}` could not compile bpf/{name}.c");
    }
}
