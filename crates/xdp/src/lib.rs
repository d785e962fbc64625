//! The AF_XDP driver of sidelane: UMEMs, sockets and BPF programs.
