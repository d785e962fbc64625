//! Installing signal handlers, and cancelling threads.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;

use libc::{pthread_t, sighandler_t};
use rustix::io::Errno;
use sidelane_runtime::{Pollable, thread};

use crate::call::CANCELS;
use crate::errno::fail;
use crate::{inside, life, real, signals, table, unwinder};

hooks! {
    fn sigaction | __sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
        let wanted = new.as_ref().copied();
        match life::is_enabled().then(|| inside::run(|| signals::replace(signal, wanted.as_ref()))).flatten() {
            None => real::sigaction(signal, new, old),
            Some(None) => fail(Errno::INVAL),
            Some(Some(was)) => {
                old.as_mut().into_iter().for_each(|old| *old = was);
                0
            }
        }
    }

    fn signal | bsd_signal | ssignal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        installed(signal, real::signal(signal, handler))
    }

    fn sysv_signal | __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
        installed(signal, real::sysv_signal(signal, handler))
    }

    fn sigset(signal: c_int, handler: sighandler_t) -> sighandler_t {
        installed(signal, real::sigset(signal, handler))
    }

    fn pthread_cancel(target: pthread_t) -> c_int {
        CANCELS.store(true, SeqCst);
        unwinder::load();
        let result = real::pthread_cancel(target);
        if result == 0 && life::is_enabled() {
            inside::run(|| {
                thread::cancel(target);
                for object in table::all() {
                    if let Pollable::Epoll(epoll) = object {
                        epoll.rouse();
                    }
                }
            });
        }
        result
    }
}

/// Follows a call that has installed a handler by the C library's own `sigaction`, and has returned `old`.
fn installed(signal: c_int, old: sighandler_t) -> sighandler_t {
    let old = signals::unwrapped(signal, old);
    if old != libc::SIG_ERR && life::is_enabled() {
        inside::run(|| signals::wrap(signal));
    }
    old
}
