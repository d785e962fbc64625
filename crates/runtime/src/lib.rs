//! Lanes, promotion, hand-back and waiting for sidelane.
