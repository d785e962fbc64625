//! TCP, UDP and framing for sidelane, without I/O.
