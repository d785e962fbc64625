//! The privileged side of sidelane.
