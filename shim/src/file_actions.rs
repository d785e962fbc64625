//! Reads the file actions of a `posix_spawn`, for which the C library has no call.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use libc::posix_spawn_file_actions_t;

/// How `posix_spawn_file_actions_t` begins in glibc's `spawn.h`.
#[repr(C)]
struct List {
    allocated: c_int,
    used: c_int,
    actions: *const Action,
}

/// glibc's `struct __spawn_action`, as far as a `dup2` fills it in. The layout is private, so [`dup2_tag`] tests it.
#[repr(C)]
struct Action {
    tag: c_int,
    padding: MaybeUninit<c_int>,
    fd: MaybeUninit<c_int>,
    rest: MaybeUninit<[c_int; 5]>,
}

/// The descriptors that the child duplicates, or `None` if the list cannot be read.
///
/// # Safety
/// `list` is null or initialised.
pub unsafe fn copied(list: *const posix_spawn_file_actions_t) -> Option<Vec<RawFd>> {
    // SAFETY: the caller vouches for it, and the header gives these fields.
    let Some(list) = unsafe { list.cast::<List>().as_ref() }.filter(|list| list.used > 0) else {
        return Some(Vec::new());
    };
    let tag = dup2_tag()?;
    // SAFETY: the layout has been tested, the list has this many actions, and a `dup2` has its descriptor.
    unsafe {
        let actions = std::slice::from_raw_parts(list.actions, list.used as usize);
        Some(actions.iter().filter(|action| action.tag == tag).map(|action| action.fd.assume_init()).collect())
    }
}

/// What marks a `dup2`, if a list of our own making is laid out as expected.
fn dup2_tag() -> Option<c_int> {
    const SOURCES: [c_int; 3] = [41, 42, 43];
    let mut probe = MaybeUninit::<posix_spawn_file_actions_t>::uninit();
    // SAFETY: the list is initialised first and destroyed last. It has room for eight actions, of which three are read.
    unsafe {
        libc::posix_spawn_file_actions_init(probe.as_mut_ptr());
        let is_made = SOURCES.iter().all(|fd| libc::posix_spawn_file_actions_adddup2(probe.as_mut_ptr(), *fd, 0) == 0);
        let list = &*probe.as_ptr().cast::<List>();
        let tag = (is_made && list.allocated >= 8).then(|| (*list.actions).tag);
        let fits = |tag: &c_int| {
            let actions = std::slice::from_raw_parts(list.actions, SOURCES.len());
            actions.iter().zip(SOURCES).all(|(action, fd)| action.tag == *tag && action.fd.assume_init() == fd)
        };
        let tag = tag.filter(fits);
        libc::posix_spawn_file_actions_destroy(probe.as_mut_ptr());
        tag
    }
}
