//! The exported functions.

/// Exports functions under their C names. Each body has the C function's contract, and so may use its pointers.
macro_rules! hooks {
    ($(fn $name:ident $(| $alias:ident)* ($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        hooks!(@aliases $name [$($alias)*] ($($argument: $type),*) $(-> $result)?);

        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the caller keeps the contract of the C function.
            unsafe { $body }
        }
    )*};
    (@aliases $name:ident [] $($signature:tt)*) => {};
    (@aliases $name:ident [$alias:ident $($rest:ident)*] ($($argument:ident: $type:ty),*) $(-> $result:ty)?) => {
        hooks!(fn $alias($($argument: $type),*) $(-> $result)? {
            static ALIAS: $crate::real::Next = $crate::real::Next::named(concat!(stringify!($alias), "\0"));
            let entry = $crate::real::Entry::Alias { of: &$crate::real::next::$name, alias: &ALIAS };
            entry.lead_to(|| self::$name($($argument),*))
        });
        hooks!(@aliases $name [$($rest)*] ($($argument: $type),*) $(-> $result)?);
    };
}

mod descriptors;
mod detours;
mod epoll;
mod extensions;
mod limits;
mod loading;
mod onload;
mod poll;
pub mod processes;
mod receive;
mod select;
mod send;
mod signals;
mod sockets;
pub mod syscall;

/// Ends the program as the C library does when a fortified call would overrun its buffer.
#[inline]
fn check_room(needed: usize, room: usize) {
    if needed > room {
        // SAFETY: the call has no preconditions.
        unsafe { crate::real::__chk_fail() }
    }
}
