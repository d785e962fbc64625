//! Loading the XDP program for one device alone, which lets it ask the driver for a frame's time of arrival. aya can neither
//! bind a program nor link a kernel function.

use std::error::Error;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::OnceLock;

use aya::maps::Map;
use aya::{Btf, Ebpf};
use aya_obj::Object;
use aya_obj::btf::BtfKind;
use aya_obj::generated::{BPF_F_XDP_DEV_BOUND_ONLY, BPF_PSEUDO_KFUNC_CALL, bpf_attach_type, bpf_attr, bpf_prog_type};

use crate::bpf::{self, BTF_LOAD, PROG_LOAD};

/// The opcode and the constant of the instruction that `times.h` has in the place of the call.
const PLACEHOLDER: (u8, i32) = (0xb7, -0x51de);
const CALL: u8 = 0x85;

/// Loads the program of this `name` from the `file` that `loaded` was made of, and with the same maps.
pub(crate) fn load(file: &[u8], loaded: &Ebpf, name: &str, interface: u32) -> Result<OwnedFd, Box<dyn Error>> {
    let mut object = Object::parse(file)?;
    let features = aya::features().btf().ok_or("the kernel takes no BTF")?;
    let types = load_types(&object.fixup_and_sanitize_btf(features)?.ok_or("the programs have no BTF")?.to_bytes())?;
    let (maps, code) =
        (std::mem::take(&mut object.maps), object.functions.keys().map(|(section, _)| *section).collect());
    let descriptor = |name: &str| match loaded.map(name) {
        Some(
            Map::Array(map) | Map::ArrayOfMaps(map) | Map::HashMap(map) | Map::PerCpuArray(map) | Map::XskMap(map),
        ) => map.fd().as_fd().as_raw_fd(),
        _ => unreachable!("the programs define no other kind of map"),
    };
    object.relocate_maps(maps.iter().map(|(name, map)| (name.as_str(), descriptor(name), map)), &code)?;
    object.relocate_calls(&code)?;
    let mut function = object.functions.remove(&object.programs[name].function_key()).expect("a program has code");
    let call = function.instructions.iter_mut().find(|it| (it.code, it.imm) == PLACEHOLDER && it.dst_reg() == 0);
    let call = call.ok_or("the program does not ask for the time")?;
    (call.code, call.imm) = (CALL, time_function()?.cast_signed());
    call.set_src_reg(BPF_PSEUDO_KFUNC_CALL as u8);

    let functions = function.func_info.func_info_bytes();
    // SAFETY: all zeros is a valid value, and what the attributes point to outlives the call.
    let program = unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        let load = &mut attributes.__bindgen_anon_3;
        load.prog_name.iter_mut().zip(name.bytes()).for_each(|(to, letter)| *to = letter as _);
        load.prog_type = bpf_prog_type::BPF_PROG_TYPE_XDP as u32;
        load.expected_attach_type = bpf_attach_type::BPF_XDP as u32;
        (load.prog_ifindex, load.prog_flags) = (interface, BPF_F_XDP_DEV_BOUND_ONLY);
        (load.insns, load.insn_cnt) = (function.instructions.as_ptr() as u64, function.instructions.len() as u32);
        (load.func_info, load.func_info_cnt) = (functions.as_ptr() as u64, function.func_info.len() as u32);
        load.func_info_rec_size = function.func_info_rec_size as u32;
        (load.license, load.prog_btf_fd) = (object.license.as_ptr() as u64, types.as_raw_fd().cast_unsigned());
        bpf::open(PROG_LOAD, &mut attributes)
    };
    Ok(program?)
}

fn load_types(btf: &[u8]) -> std::io::Result<OwnedFd> {
    // SAFETY: all zeros is a valid value, and the bytes outlive the call.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        let load = &mut attributes.__bindgen_anon_7;
        (load.btf, load.btf_size) = (btf.as_ptr() as u64, btf.len() as u32);
        bpf::open(BTF_LOAD, &mut attributes)
    }
}

/// The id of the function among the kernel's types, which take some tens of milliseconds to read.
fn time_function() -> Result<u32, String> {
    static ID: OnceLock<Result<u32, String>> = OnceLock::new();
    let find = || Btf::from_sys_fs()?.id_by_type_name_kind("bpf_xdp_metadata_rx_timestamp", BtfKind::Func);
    ID.get_or_init(|| find().map_err(|error| error.to_string())).clone()
}
