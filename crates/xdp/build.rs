//! Compiles the BPF programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let object = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("programs.o");
    let big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|order| order == "big");
    // `-g` gives the BTF that describes the maps, and `v3` the atomics that return a value.
    let status = Command::new(&clang)
        .args(["-target", if big_endian { "bpfeb" } else { "bpfel" }])
        .args(["-mcpu=v3", "-O2", "-g", "-fdebug-compilation-dir=.", "-Wall", "-nostdinc"])
        .args(["-c", "bpf/programs.c", "-o"])
        .arg(object)
        .status()
        .unwrap_or_else(|error| panic!("cannot run `{clang}`, which compiles the XDP program: {error}; install clang"));
    assert!(status.success(), "`{clang}` could not compile bpf/programs.c");
}
