//! The LD_PRELOAD library of sidelane.
