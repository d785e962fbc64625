//! What a process adds to a reason: the options, calls or rules that it has met.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

const ROOM: usize = 256;
const SEPARATOR: &str = ", ";

/// A text that ends at a zero byte. It has one writer at a time.
#[repr(C)]
pub(crate) struct Detail([AtomicU8; ROOM]);

impl Detail {
    pub(crate) fn get(&self) -> String {
        let bytes: Vec<u8> = self.0.iter().map(|byte| byte.load(Relaxed)).take_while(|byte| *byte != 0).collect();
        String::from_utf8_lossy(&bytes).replace(char::is_control, "?")
    }

    /// Adds `item` to the list unless it is there. If there is no room, it takes the place of the others.
    pub(crate) fn add(&self, item: &str) {
        let known = self.get();
        if format!("{SEPARATOR}{known}{SEPARATOR}").contains(&format!("{SEPARATOR}{item}{SEPARATOR}")) {
            return;
        }
        let fits = !known.is_empty() && known.len() + SEPARATOR.len() + item.len() <= ROOM;
        let text = if fits { [&known, item].join(SEPARATOR) } else { item.into() };
        self.0.iter().zip(text.bytes().chain([0])).for_each(|(place, byte)| place.store(byte, Relaxed));
    }
}
