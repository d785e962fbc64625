//! End-to-end tests of sidelane.
