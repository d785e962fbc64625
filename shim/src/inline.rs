//! Catches the system calls that the program makes without the C library.
//!
//! Before the first socket is followed, and at each `dlopen` after that, the program's own `syscall` instructions are
//! made to call a gate. It lets a call on a file go on after a few instructions, and gives the others to the hooks.

use std::arch::naked_asm;
use std::cell::UnsafeCell;
use std::ffi::{c_int, c_long, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use sidelane_divert::{Diverter, Missed, Object};
use sidelane_runtime::RawLock;

use crate::{real, table};

/// The registers of a system call.
#[repr(C)]
pub struct Call {
    /// The call's number, and then its result.
    pub rax: c_long,
    pub arguments: [usize; 6],
}

/// Makes a call and returns true, or leaves it to the kernel.
pub type Server = unsafe fn(&mut Call) -> bool;

/// When a call is given to the [`Server`].
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
enum Caught {
    Never,
    /// If its first argument is a followed descriptor.
    IfFollowed,
    Always,
}

const NUMBERS: usize = 512;

static CAUGHT: [Caught; NUMBERS] = {
    let mut caught = [Caught::Never; NUMBERS];
    macro_rules! mark {
        ($how:ident: $($call:ident)*) => { $(caught[syscalls::Sysno::$call as usize] = Caught::$how;)* };
    }
    mark!(IfFollowed: read readv recvfrom recvmsg recvmmsg preadv2 write writev sendto pwritev2);
    mark!(IfFollowed: accept accept4 bind connect listen shutdown getsockname getpeername getsockopt setsockopt);
    mark!(IfFollowed: dup fcntl ioctl epoll_wait epoll_pwait epoll_pwait2);
    mark!(Always: close close_range dup2 dup3 sendmsg sendmmsg sendfile splice poll ppoll select pselect6 epoll_ctl);
    mark!(Always: io_uring_setup io_uring_enter io_uring_register);
    mark!(Always: fork vfork clone clone3 execve execveat exit_group prctl seccomp mlockall);
    caught
};

pub static LOCK: RawLock = RawLock::new();
static DIVERTER: Guarded = Guarded(UnsafeCell::new(None));
static SERVER: OnceLock<Server> = OnceLock::new();
/// The process that first searched the code, or zero.
static BEGUN_BY: AtomicU32 = AtomicU32::new(0);
static HAS_XSAVE: AtomicBool = AtomicBool::new(false);

struct Guarded(UnsafeCell<Option<Diverter>>);

// SAFETY: it is only reached under `LOCK`.
unsafe impl Sync for Guarded {}

/// Names what serves the calls that are caught.
pub fn install(server: Server) {
    SERVER.get_or_init(|| server);
}

/// Whether the system call with this number is ever caught.
#[inline]
pub fn matters(number: u32) -> bool {
    CAUGHT.get(number as usize).is_some_and(|caught| *caught != Caught::Never)
}

/// Visits each loaded object. A fork waits for that, or its child would find the loader's lock taken.
pub fn each_object(visit: impl FnMut(&Object)) {
    LOCK.acquire();
    Object::each(visit);
    // SAFETY: it was taken above.
    unsafe { LOCK.release() };
}

/// The paths of the loaded objects.
pub fn paths() -> Vec<String> {
    let mut paths = Vec::new();
    each_object(|object| paths.push(object.name()));
    paths
}

/// Whether any code has been searched yet.
#[inline]
pub fn has_begun() -> bool {
    BEGUN_BY.load(Acquire) != 0
}

/// Whether that was before a fork. Searching takes the loader's lock, which a fork may have left locked for good.
pub fn is_inherited() -> bool {
    ![0, std::process::id()].contains(&BEGUN_BY.load(Acquire))
}

/// Diverts the calls in the code that was loaded since the last time, and returns how many. For use inside.
pub fn catch_up() -> Result<usize, Missed> {
    HAS_XSAVE.store(is_x86_feature_detected!("xsave"), Relaxed);
    LOCK.acquire();
    // SAFETY: the lock is held until the last line. The gate keeps its contract, and this is the only `Diverter`.
    unsafe {
        let outcome =
            (*DIVERTER.0.get()).get_or_insert_with(|| Diverter::new(gate, matters)).catch_up(is_beneath_hooks);
        let _ = BEGUN_BY.compare_exchange(0, std::process::id(), Release, Relaxed);
        LOCK.release();
        outcome
    }
}

/// Whether the object's calls are made for the hooks, or for the loader.
fn is_beneath_hooks(object: &Object) -> bool {
    /// `struct r_debug` of `link.h`.
    #[repr(C)]
    struct Rendezvous {
        version: c_int,
        others: [*const c_void; 3],
        loader: usize,
    }
    unsafe extern "C" {
        static _r_debug: Rendezvous;
    }
    // SAFETY: the loader set the field before it ran any of our code. The call has no preconditions.
    let (loader, vdso) = unsafe { (_r_debug.loader, libc::getauxval(libc::AT_SYSINFO_EHDR) as usize) };
    let mut beneath = [loader, vdso, gate as *const () as usize].into_iter().chain(real::addresses());
    // The unwinder makes no call, but has the bytes of one. Finding that out would cost a small program a millisecond.
    beneath.any(|address| object.contains(address)) || object.name().ends_with("/libgcc_s.so.1")
}

unsafe extern "C" fn serve(call: &mut Call) -> bool {
    // SAFETY: the program keeps the contract of its system call.
    SERVER.get().is_some_and(|server| unsafe { server(call) })
}

/// What `sidelane_divert` asks for. The kernel would keep the vector registers too, so they are saved around the hooks.
#[unsafe(naked)]
unsafe extern "C" fn gate() {
    /// The x87, SSE, AVX, AVX-512 and APX registers: all that compiled code may change without asking.
    const REGISTERS: u32 = 0x8_00e7;
    /// What `xsave` needs for those. It takes the header, at 512, as it finds it.
    const ROOM: usize = 2688;
    naked_asm!(
        "pushfq",
        "cmp eax, {numbers}", "jae 2f",
        "mov ecx, eax", "lea r11, [rip + {caught}]",
        "cmp byte ptr [r11 + rcx], {if_followed}", "jb 2f", "ja 3f",
        "cmp edi, {entries}", "jae 2f",
        "mov ecx, edi", "lea r11, [rip + {table}]",
        "cmp qword ptr [r11 + 8 * rcx], 0", "jne 3f",
        "2:", "mov ecx, 1", "popfq", "ret",

        "3:", "push rbp", "mov rbp, rsp",
        ".irp register, r9, r8, r10, rdx, rsi, rdi, rax", "push \\register", ".endr",
        "mov rdi, rsp",
        "sub rsp, {room}", "and rsp, -64",
        "mov eax, {registers}", "xor edx, edx",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "mov [rsp + 512 + 8 * \\n], rdx", ".endr",
        "cmp byte ptr [rip + {has_xsave}], 0", "je 4f",
        "xsave64 [rsp]", "jmp 5f",
        "4:", "fxsave64 [rsp]",
        "5:", "cld", "call {serve}",
        "movzx ecx, al", "xor ecx, 1",
        "mov eax, {registers}", "xor edx, edx",
        "cmp byte ptr [rip + {has_xsave}], 0", "je 6f",
        "xrstor64 [rsp]", "jmp 7f",
        "6:", "fxrstor64 [rsp]",
        "7:", "lea rsp, [rbp - {call}]",
        ".irp register, rax, rdi, rsi, rdx, r10, r8, r9, rbp", "pop \\register", ".endr",
        "popfq", "ret",
        numbers = const NUMBERS,
        caught = sym CAUGHT,
        if_followed = const Caught::IfFollowed as u8,
        entries = const table::ENTRIES,
        table = sym table::TABLE,
        room = const ROOM,
        registers = const REGISTERS,
        has_xsave = sym HAS_XSAVE,
        serve = sym serve,
        call = const size_of::<Call>(),
    )
}
