//! Lets every part of a process find its private agent, since an interface takes only one XDP program.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::news::Mailbox;

/// A process, since a forked child inherits the list and none of the threads, and a network namespace.
type Address = (u32, u64);

struct Entry {
    address: Address,
    mailbox: Mailbox,
    waiting: Vec<OwnedFd>,
}

static ENTRIES: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

fn entries() -> MutexGuard<'static, Vec<Entry>> {
    ENTRIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where clients wait for a private agent. Dropping it hangs up on them.
pub(crate) struct Registration(Option<Address>);

impl Registration {
    /// Leaves `client` with the namespace's private agent. If there is none, the caller's becomes it, and gets the
    /// registration.
    pub fn enter(namespace: u64, client: OwnedFd, mailbox: &Mailbox) -> Option<Self> {
        let (address, mut entries) = ((std::process::id(), namespace), entries());
        if let Some(entry) = entries.iter_mut().find(|entry| entry.address == address) {
            entry.waiting.push(client);
            entry.mailbox.ring();
            return None;
        }
        entries.push(Entry { address, mailbox: mailbox.clone(), waiting: vec![client] });
        Some(Self(Some(address)))
    }

    /// The clients that wait. If there are none and the agent `is_leaving`, none can come any more.
    pub fn take(&mut self, is_leaving: bool) -> Vec<OwnedFd> {
        let mut entries = entries();
        let Some(at) = entries.iter().position(|entry| Some(entry.address) == self.0) else { return Vec::new() };
        if is_leaving && entries[at].waiting.is_empty() {
            entries.swap_remove(at);
            self.0 = None;
            return Vec::new();
        }
        std::mem::take(&mut entries[at].waiting)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        entries().retain(|entry| Some(entry.address) != self.0);
    }
}
