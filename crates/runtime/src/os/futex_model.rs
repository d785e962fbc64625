//! The lock under loom, where a lost wake-up is a deadlock and a missing order is a data race.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU32;
use loom::sync::{Arc, Condvar, Mutex};
use loom::thread;

use super::futex::Futex;

/// As in the kernel, a sleeper reads the word under the lock of its queue, which a waker takes too.
struct Model {
    word: AtomicU32,
    queue: Mutex<()>,
    sleepers: Condvar,
    count: UnsafeCell<u32>,
}

impl Futex for Model {
    fn replace(&self, value: u32, order: Ordering) -> u32 {
        self.word.swap(value, order)
    }

    fn replace_if(&self, old: u32, new: u32) -> bool {
        self.word.compare_exchange(old, new, Acquire, Relaxed).is_ok()
    }

    fn wait(&self, value: u32) {
        let queue = self.queue.lock().unwrap();
        if self.word.load(Relaxed) == value {
            drop(self.sleepers.wait(queue));
        }
    }

    fn wake_one(&self) {
        let _queue = self.queue.lock().unwrap();
        self.sleepers.notify_one();
    }
}

impl Model {
    /// Adds `amount` under the lock, and gives the sum.
    fn add(&self, amount: u32) -> u32 {
        if !self.try_lock() {
            self.lock();
        }
        // SAFETY: that the lock is held is the claim under test, and loom checks it.
        let sum = self.count.with_mut(|count| unsafe {
            *count += amount;
            *count
        });
        self.unlock();
        sum
    }
}

#[test]
fn three_threads_exclude_each_other_and_none_sleeps_for_ever() {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(3);
    checker.check(|| {
        let (word, count) = (AtomicU32::new(0), UnsafeCell::new(0));
        let model = Arc::new(Model { word, queue: Mutex::new(()), sleepers: Condvar::new(), count });
        let others = [model.clone(), model.clone()].map(|model| thread::spawn(move || model.add(1)));
        model.add(1);
        others.into_iter().for_each(|thread| _ = thread.join().unwrap());
        assert_eq!(model.add(0), 3);
    });
}
