//! Messages that are made ready before their moment.

use std::ops::Deref;

use sidelane_stack::Sum;

/// A message whose checksum is worked out ahead, and kept up as fields are patched in.
///
/// ```no_run
/// # fn trade(sockets: &mut sidelane::direct::Sockets, stream: sidelane::direct::Stream) -> std::io::Result<()> {
/// let mut order = sidelane::direct::Prepared::new(*b"BUY 000 ACME");
/// sockets.warm(stream, order.len()); // Now and then, while waiting for the moment.
/// order.patch(4, b"250");
/// sockets.send_prepared(stream, &order)
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Prepared {
    bytes: Vec<u8>,
    pub(super) sum: Sum,
}

impl Prepared {
    /// Prepares a message.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self { sum: Sum::of(&bytes), bytes }
    }

    /// Overwrites the bytes at `offset`, at a cost that follows their length alone.
    ///
    /// # Panics
    /// If they reach beyond the message.
    #[inline]
    pub fn patch(&mut self, offset: usize, bytes: &[u8]) {
        let field = &mut self.bytes[offset..][..bytes.len()];
        self.sum = self.sum.replacing(offset, field, bytes);
        field.copy_from_slice(bytes);
    }
}

impl Deref for Prepared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
