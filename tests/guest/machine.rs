//! The guest's NICs: which they are, what their driver offers, and the hosts that they go to.

use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use sidelane_testbed::{Host, Network, Process};
use sidelane_tests::{LIMIT, Rig};

/// More than there are CPUs, so that some are idle.
pub const IGB_QUEUES: usize = 4;
/// For an agent or a server that lasts a whole test.
const LIFE: Duration = Duration::from_secs(300);

/// The name that `cargo xtask qemu` has for the NICs.
pub fn nic() -> String {
    env::var("GUEST_NIC").expect("this test takes the machine's NICs, so it runs only under `cargo xtask qemu`")
}

/// The modes that a named NIC can have, the fastest first. The product probes for them; this is what it should find.
pub fn modes() -> &'static [&'static str] {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let linux: Vec<u32> = release.split(['.', '-', '+']).take(2).map(|number| number.parse().unwrap()).collect();
    match (nic().as_str(), (linux[0], linux[1])) {
        ("igb", linux) if linux >= (6, 14) => &["zero-copy", "copy", "tc"],
        ("virtio" | "virtio-queues", linux) if linux >= (6, 13) => &["zero-copy", "copy", "tc"],
        ("igb" | "virtio" | "virtio-queues" | "vmxnet3", _) => &["copy", "tc"],
        ("virtio-jumbo" | "e1000e", _) => &["tc"],
        (other, _) => panic!("nothing is known of {other}"),
    }
}

/// Gives `host` its end of a cable, as `name`. The link stays down.
pub fn plug(host: &Host, cable: u8, name: &str) {
    let (nic, address) = (nic(), format!("02:00:00:00:{:02}:{cable:02}\n", host.ipv4().octets()[3]));
    let mut devices = fs::read_dir("/sys/class/net").unwrap().map(Result::unwrap);
    let device = devices.find(|device| fs::read_to_string(device.path().join("address")).is_ok_and(|it| it == address));
    let mut ip = Command::new("ip");
    ip.args(["link", "set"]).arg(device.unwrap_or_else(|| panic!("no NIC has the address {address}")).file_name());
    Process::spawn(ip.args(["netns", &host.namespace_path(), "name", name]), LIMIT).wait().success();
    match nic.as_str() {
        "igb" => _ = host.ethtool(&format!("--set-channels {name} combined {IGB_QUEUES}")),
        "virtio-jumbo" => _ = host.ip(&format!("link set {name} mtu 9000")),
        _ => {}
    }
}

/// A rig whose hosts' interfaces are the NICs themselves.
pub fn rig() -> Rig {
    rig_of(|host| plug(host, 0, host.interface()))
}

/// A rig on whatever `build` makes each host's interface of.
pub fn rig_of(build: impl Fn(&Host)) -> Rig {
    Rig::on(|| Network::wired_by(|client, server| [client, server].into_iter().for_each(build))).with_limit(LIFE)
}

/// A number from the folder of one of the host's devices in `/sys`.
pub fn attribute(host: &Host, device: &str, name: &str) -> usize {
    host.run(|| fs::read_to_string(format!("/sys/class/net/{device}/{name}"))).unwrap().trim().parse().unwrap()
}
