//! The system packages that each chore needs, and their installation.
//!
//! Each is detected by what it provides, so that a node, java, go or python from elsewhere serves as well.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::workspace::Workspace;
use Sign::{File, Program, Service, Units};

/// How to tell that a package, or something as good, is there.
#[derive(Clone, Copy)]
pub enum Sign {
    Program(&'static str),
    /// A program whose package also brings a service of the package's name.
    Service(&'static str),
    /// A program whose package also brings these systemd units.
    Units(&'static str, &'static str),
    File(&'static str),
}

/// Signs, each with the Debian package that provides it.
pub type Needs = &'static [(Sign, &'static str)];

/// gcc links, and clang compiles the BPF programs.
pub const BUILD: Needs =
    &[(Program("gcc"), "gcc"), (File("/usr/include/stdio.h"), "libc6-dev"), (Program("clang"), "clang")];

const LIBURING: (Sign, &str) = (File("/usr/include/liburing.h"), "liburing-dev");

pub const DEMO: Needs = &[(Program("ip"), "iproute2"), (Program("sockperf"), "sockperf")];

/// QEMU itself is fetched with the kernels.
pub const QEMU: Needs = &[
    (Program("ethtool"), "ethtool"),
    (Program("unshare"), "util-linux"),
    (Program("busybox"), "busybox-static"),
    (Program("cpio"), "cpio"),
    (Program("xz"), "xz-utils"),
    (File(crate::qemu::KEYRING), "debian-archive-keyring"),
];

/// For the echo servers in other languages.
pub const LANGUAGES: Needs = &[
    (Program("python3"), "python3"),
    (Program("node"), "nodejs"),
    (Program("javac"), "default-jdk-headless"),
    (Program("go"), "golang-go"),
    (Units("erl", "epmd.service epmd.socket"), "erlang-base"),
];

pub const TEST: Needs = &[
    (Program("busybox"), "busybox-static"),
    (Program("ethtool"), "ethtool"),
    (Program("nft"), "nftables"),
    (Program("iptables-legacy"), "iptables"),
    (Program("ipset"), "ipset"),
    (Program("strace"), "strace"),
    (Program("wrk"), "wrk"),
    (Program("ping"), "iputils-ping"),
    (Program("setcap"), "libcap2-bin"),
    (Program("setpriv"), "util-linux"),
    (Program("socat"), "socat"),
    (Program("tshark"), "tshark"),
    (Program("curl"), "curl"),
    (Program("openssl"), "openssl"),
    (Program("iperf3"), "iperf3"),
    (Program("redis-benchmark"), "redis-tools"),
    (Program("systemd-analyze"), "systemd"),
    (Program("valgrind"), "valgrind"),
    (Program("ssh"), "openssh-client"),
    (Units("sshd", "ssh.service"), "openssh-server"),
    LIBURING,
    (Service("redis-server"), "redis-server"),
    (Service("memcached"), "memcached"),
    (Service("nginx"), "nginx"),
    (Service("haproxy"), "haproxy"),
];

/// What `cargo bench --bench workloads` runs, beside the servers of the tests.
pub const WORKLOADS: Needs = &[
    (Units("pg_ctlcluster", "postgresql.service"), "postgresql"),
    (Service("pgbouncer"), "pgbouncer"),
    (Units("mariadbd", "mariadb.service"), "mariadb-server"),
    (Program("sysbench"), "sysbench"),
    (Service("mosquitto"), "mosquitto"),
    (Units("unbound", "unbound.service unbound-resolvconf.service"), "unbound"),
    (Units("named", "named.service"), "bind9"),
    (File("/usr/lib/python3/dist-packages/grpc"), "python3-grpcio"),
    (File("/usr/lib/python3/dist-packages/uvicorn"), "python3-uvicorn"),
    (File("/usr/lib/python3/dist-packages/uvloop"), "python3-uvloop"),
    (File("/usr/lib/python3/dist-packages/httptools"), "python3-httptools"),
    (Program("gtlsserver"), "ngtcp2-server"),
    (Program("gtlsclient"), "ngtcp2-client"),
    (Program("openssl"), "openssl"),
];

pub const DIST: Needs =
    &[(Program("dpkg-deb"), "dpkg"), (Program("objdump"), "binutils"), (Program("strip"), "binutils")];

pub const INSTALLS: Needs = &[
    (Program("c++"), "g++"),
    (Program("git"), "git"),
    (Program("pkg-config"), "pkgconf"),
    (Program("man"), "man-db"),
    (Program("setpriv"), "util-linux"),
    (Program("systemd-analyze"), "systemd"),
];

pub const LINT: Needs =
    &[(Program("shellcheck"), "shellcheck"), (Program("flake8"), "flake8"), (Program("eslint"), "eslint"), LIBURING];

/// Installs whatever is missing.
pub fn ensure(workspace: &Workspace, needs: &[Needs]) -> Result<()> {
    let mut missing: Vec<_> = needs.concat().into_iter().filter(|(sign, _)| !sign.is_seen(workspace)).collect();
    missing.sort_by_key(|(_, package)| *package);
    missing.dedup_by_key(|(_, package)| *package);
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.iter().map(|(sign, package)| format!("\n  {} (in Debian: {package})", sign.name()));
    let list: String = list.collect();
    ensure!(workspace.find("apt-get").is_some(), "install these with your package manager, then try again:{list}");

    eprintln!("Installing what is missing:{list}");
    let services = missing.iter().filter(|(sign, _)| matches!(sign, Service(_))).map(|(_, package)| *package);
    let units = missing.iter().filter_map(|(sign, _)| if let Units(_, units) = sign { Some(*units) } else { None });
    workspace
        .as_root()?
        .arg(format!("UNITS={}", units.collect::<Vec<_>>().join(" ")))
        .arg(format!("SERVICES={}", services.collect::<Vec<_>>().join(" ")))
        .args(["sh", "xtask/install.sh"])
        .args(missing.iter().map(|(_, package)| package))
        .run()
        .context("the packages could not be installed")
}

impl Sign {
    fn is_seen(self, workspace: &Workspace) -> bool {
        match self {
            Program(name) | Service(name) | Units(name, _) => workspace.find(name).is_some(),
            File(path) => Path::new(path).exists(),
        }
    }

    fn name(self) -> &'static str {
        let (Program(name) | Service(name) | Units(name, _) | File(name)) = self;
        name
    }
}
