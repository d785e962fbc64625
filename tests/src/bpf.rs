//! BPF programs that stand for a stranger's.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// Attaches a program of this type that only returns `verdict`, for as long as the result lives.
pub fn attach_bpf(kind: u32, verdict: i32, target: u32, attach_type: u32, place: &[u32]) -> OwnedFd {
    let bpf = |command: i32, attributes: &[u32]| {
        // SAFETY: the kernel only reads the attributes and what they point to, and a descriptor that it returns is new.
        unsafe {
            let fd = libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes));
            assert!(fd >= 0, "bpf({command}): {}", std::io::Error::last_os_error());
            OwnedFd::from_raw_fd(fd as i32)
        }
    };
    let code = [0xb7 | u64::from(verdict.cast_unsigned()) << 32, 0x95];
    let [code_at, licence] = [code.as_ptr() as u64, c"GPL".as_ptr() as u64].map(|at| [at as u32, (at >> 32) as u32]);
    let program = bpf(5, &[&[kind, 2][..], &code_at, &licence, &[0; 11], &[attach_type]].concat());
    bpf(28, &[&[program.as_raw_fd().cast_unsigned(), target, attach_type, 0], place].concat())
}

/// The same at netfilter's input hook for IPv4, in the calling thread's namespace.
pub fn attach_to_netfilter(verdict: i32) -> OwnedFd {
    let (netfilter, attach_type, ipv4, input, priority) = (32, 45, 2, 1, 1);
    attach_bpf(netfilter, verdict, 0, attach_type, &[ipv4, input, priority])
}
