//! What acts at netfilter's hooks and cannot be judged: BPF programs, and legacy ebtables.

use std::path::Path;

use linux_raw_sys::netlink::NLM_F_DUMP;

use super::nfnetlink::Nfnetlink;
use crate::bpf;
use crate::netlink::{Attributes, Request};

/// The hooks that a flow of this host passes: prerouting, input, output and postrouting.
const HOOKS: [u32; 4] = [0, 1, 3, 4];

#[derive(Debug, PartialEq)]
pub struct Opaque {
    /// Each program's address family and id.
    programs: Vec<(u32, u32)>,
    /// Reading a table would make it, so one counts as in use once its module is loaded.
    has_ebtables: bool,
}

impl Opaque {
    /// Asking for hooks that the kernel cannot list has it look for a module, so that is tried only while it `lists_hooks`.
    pub fn read(socket: &mut Nfnetlink, lists_hooks: &mut bool) -> Self {
        let has_module = |table| Path::new(&format!("/sys/module/ebtable_{table}")).exists();
        // Only `nfnetlink_hook` tells this namespace's programs from the others of the machine.
        let listed = lists_hooks.then(|| of_namespace(socket)).flatten();
        *lists_hooks = listed.is_some();
        let programs =
            listed.unwrap_or_else(bpf::netfilter_links).into_iter().filter(|(_, hook, _)| HOOKS.contains(hook));
        let has_ebtables = ["broute", "filter", "nat"].into_iter().any(has_module);
        Self { programs: programs.map(|(family, _, id)| (family, id)).collect(), has_ebtables }
    }

    /// Names what may act on a flow of this address family.
    pub fn check(&self, family: u8, is_bridged: bool) -> Result<(), String> {
        match self.programs.iter().find(|(its, _)| *its == family.into()) {
            Some((_, id)) => Err(format!("BPF program {id} at a netfilter hook may act on its packets")),
            None if self.has_ebtables && is_bridged => Err("legacy ebtables may act on its packets".into()),
            None => Ok(()),
        }
    }
}

/// Each program's family, hook and id, by the messages of `linux/netfilter/nfnetlink_hook.h`.
fn of_namespace(socket: &mut Nfnetlink) -> Option<Vec<(u32, u32, u32)>> {
    const GET: u16 = 12 << 8;
    const NUMBER: u16 = 1;
    const INFO: u16 = 6;
    const BPF: u32 = 2;
    let id = |attributes: Attributes<'_>| {
        attributes.nest(INFO).filter(|info| info.big_endian(2) == Some(BPF))?.nest(1)?.big_endian(1)
    };
    let mut programs = Vec::new();
    for (family, hook) in [libc::AF_INET, libc::AF_INET6].into_iter().flat_map(|it| HOOKS.map(|hook| (it as u32, hook)))
    {
        let request = Request::new(GET, NLM_F_DUMP, &[family as u8, 0, 0, 0]).with(NUMBER, &hook.to_be_bytes());
        programs.extend(socket.ask_all(request, |_, attributes| Some((family, hook, id(attributes)?))).ok()?);
    }
    Some(programs)
}
