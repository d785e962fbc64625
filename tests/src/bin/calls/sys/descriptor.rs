//! Calls that take any descriptor.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{IoSlice, IoSliceMut};
use std::ptr;

use super::{Fd, count, done, filled, opened};
use crate::transcript::{Bytes, Errno, Outcome};

unsafe extern "C" {
    fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, capacity: usize) -> isize;
    fn fcntl64(fd: c_int, command: c_int, ...) -> c_int;
    fn dprintf(fd: c_int, format: *const c_char, ...) -> c_int;
    fn closefrom(first: c_int);
}

impl Fd {
    /// The ends to read from and to write to.
    pub fn pipe() -> (Fd, Fd) {
        let mut ends = [0; 2];
        // SAFETY: there is room for two descriptors.
        done(unsafe { libc::pipe(ends.as_mut_ptr()) }).unwrap();
        (Fd(ends[0]), Fd(ends[1]))
    }

    /// A file that holds `content`, open at its start.
    pub fn file(content: &[u8]) -> Fd {
        // SAFETY: the name is a C string.
        let file = opened(unsafe { libc::memfd_create(c"file".as_ptr(), 0) }).unwrap();
        assert_eq!(file.write(content), Ok(content.len()));
        file.seek(libc::SEEK_SET).unwrap();
        file
    }

    pub fn seek(self, whence: c_int) -> Outcome<usize> {
        // SAFETY: no memory is passed.
        count(unsafe { libc::lseek(self.0, 0, whence) })
    }

    pub fn read(self, len: usize) -> Outcome<Bytes> {
        // SAFETY: the buffer has `len` bytes.
        filled(len, |buffer| unsafe { libc::read(self.0, buffer, len) })
    }

    pub fn read_chk(self, len: usize, capacity: usize) -> Outcome<Bytes> {
        // SAFETY: the buffer has `len` bytes.
        filled(len, |buffer| unsafe { __read_chk(self.0, buffer, len, capacity) })
    }

    pub fn write(self, bytes: &[u8]) -> Outcome<usize> {
        // SAFETY: the pointer and the length are a slice's.
        count(unsafe { libc::write(self.0, bytes.as_ptr().cast(), bytes.len()) })
    }

    /// `readv`, or `preadv2` at the current position if there are flags. Untouched bytes show as dots.
    pub fn readv(self, lens: &[usize], flags: Option<c_int>) -> Outcome<(usize, Vec<Bytes>)> {
        let mut buffers: Vec<_> = lens.iter().map(|&len| Bytes(vec![b'.'; len])).collect();
        let mut parts: Vec<_> = buffers.iter_mut().map(|buffer| IoSliceMut::new(&mut buffer.0)).collect();
        let (parts, len) = (parts.as_mut_ptr().cast(), lens.len() as c_int);
        // SAFETY: an `IoSliceMut` is an `iovec`.
        let got = count(unsafe {
            flags.map_or_else(|| libc::readv(self.0, parts, len), |flags| libc::preadv2(self.0, parts, len, -1, flags))
        })?;
        Ok((got, buffers))
    }

    /// `writev`, or `pwritev2` at the current position if there are flags.
    pub fn writev(self, parts: &[&[u8]], flags: Option<c_int>) -> Outcome<usize> {
        let slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let (parts, len) = (slices.as_ptr().cast(), slices.len() as c_int);
        // SAFETY: an `IoSlice` is an `iovec`.
        count(unsafe {
            flags
                .map_or_else(|| libc::writev(self.0, parts, len), |flags| libc::pwritev2(self.0, parts, len, -1, flags))
        })
    }

    /// Returns the count, and the offset afterwards.
    pub fn sendfile(self, file: Fd, mut offset: Option<i64>, len: usize) -> Outcome<(usize, Option<i64>)> {
        let at = offset.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: the offset is null or ours.
        count(unsafe { libc::sendfile(self.0, file.0, at, len) }).map(|sent| (sent, offset))
    }

    pub fn sendfile64(self, file: Fd, mut offset: i64, len: usize) -> Outcome<(usize, i64)> {
        // SAFETY: the offset is ours.
        count(unsafe { libc::sendfile64(self.0, file.0, &mut offset, len) }).map(|sent| (sent, offset))
    }

    pub fn splice_to(self, to: Fd, len: usize) -> Outcome<usize> {
        // SAFETY: no memory is passed.
        count(unsafe { libc::splice(self.0, ptr::null_mut(), to.0, ptr::null_mut(), len, 0) })
    }

    /// A request that reads or stores one int.
    pub fn ioctl(self, request: libc::Ioctl, mut value: c_int) -> Outcome<c_int> {
        // SAFETY: the cases make only such requests.
        done(unsafe { libc::ioctl(self.0, request, &mut value) }).map(|()| value)
    }

    pub fn fcntl(self, command: c_int, value: c_int) -> Outcome<usize> {
        // SAFETY: the cases give only commands that take an int.
        count(unsafe { libc::fcntl(self.0, command, value) })
    }

    pub fn fcntl64(self, command: c_int, value: c_int) -> Outcome<usize> {
        // SAFETY: the cases give only commands that take an int.
        count(unsafe { fcntl64(self.0, command, value) })
    }

    pub fn dup(self) -> Outcome<Fd> {
        // SAFETY: no memory is passed.
        opened(unsafe { libc::dup(self.0) })
    }

    pub fn dup2(self, onto: Fd) -> Outcome<Fd> {
        // SAFETY: the cases replace no descriptor that Rust code owns.
        opened(unsafe { libc::dup2(self.0, onto.0) })
    }

    pub fn dup3(self, onto: Fd, flags: c_int) -> Outcome<Fd> {
        // SAFETY: the cases replace no descriptor that Rust code owns.
        opened(unsafe { libc::dup3(self.0, onto.0, flags) })
    }

    pub fn close(self) -> Outcome<()> {
        // SAFETY: the cases close no descriptor that Rust code owns.
        done(unsafe { libc::close(self.0) })
    }

    pub fn close_range(self, last: u32, flags: u32) -> Outcome<()> {
        // SAFETY: the cases close no descriptor that Rust code owns.
        done(unsafe { libc::close_range(self.0 as u32, last, flags as c_int) })
    }

    pub fn closefrom(self) {
        // SAFETY: the cases close no descriptor that Rust code owns.
        unsafe { closefrom(self.0) }
    }

    pub fn syscall_read(self, len: usize) -> Outcome<Bytes> {
        // SAFETY: the buffer has `len` bytes.
        filled(len, |buffer| unsafe { libc::syscall(libc::SYS_read, self.0, buffer, len) as isize })
    }

    pub fn syscall_write(self, bytes: &[u8]) -> Outcome<usize> {
        // SAFETY: the pointer and the length are a slice's.
        count(unsafe { libc::syscall(libc::SYS_write, self.0, bytes.as_ptr(), bytes.len()) })
    }

    pub fn syscall_dup(self) -> Outcome<Fd> {
        // SAFETY: no memory is passed.
        opened(unsafe { libc::syscall(libc::SYS_dup, self.0) } as c_int)
    }

    pub fn syscall_close(self) -> Outcome<()> {
        // SAFETY: the cases close no descriptor that Rust code owns.
        done(unsafe { libc::syscall(libc::SYS_close, self.0) })
    }

    pub fn dprintf(self, text: &CStr) -> Outcome<usize> {
        // SAFETY: the format takes one C string.
        count(unsafe { dprintf(self.0, c"%s".as_ptr(), text.as_ptr()) })
    }

    /// `aio_write`, waited for.
    pub fn aio_write(self, bytes: &[u8]) -> Outcome<usize> {
        // SAFETY: zeros are a valid request, and it and the bytes stay in place until it has finished.
        unsafe {
            let mut request: libc::aiocb = std::mem::zeroed();
            (request.aio_fildes, request.aio_buf, request.aio_nbytes) = (self.0, bytes.as_ptr() as _, bytes.len());
            request.aio_sigevent.sigev_notify = libc::SIGEV_NONE;
            let request = &raw mut request;
            done(libc::aio_write(request))?;
            while libc::aio_error(request) == libc::EINPROGRESS {
                libc::aio_suspend(&request.cast_const(), 1, ptr::null());
            }
            let errno = Errno(libc::aio_error(request));
            usize::try_from(libc::aio_return(request)).map_err(|_| errno)
        }
    }

    pub fn fdopen(self, mode: &CStr) -> Stream {
        // SAFETY: the mode is a C string.
        let file = unsafe { libc::fdopen(self.0, mode.as_ptr()) };
        assert!(!file.is_null());
        Stream(file)
    }
}

/// An open stream of stdio.
pub struct Stream(*mut libc::FILE);

impl Stream {
    pub fn standard_output() -> Self {
        unsafe extern "C" {
            static stdout: *mut libc::FILE;
        }
        // SAFETY: nothing assigns to it.
        Self(unsafe { stdout })
    }

    pub fn line(&self) -> Bytes {
        let mut line = [0u8; 100];
        // SAFETY: the stream is open, and the length is the buffer's.
        unsafe { libc::fgets(line.as_mut_ptr().cast(), line.len() as c_int, self.0) };
        Bytes(line.into_iter().take_while(|&byte| byte != 0).collect())
    }

    pub fn put(&self, text: &CStr) -> Outcome<()> {
        // SAFETY: the stream is open, and the text is a C string.
        done(unsafe { libc::fputs(text.as_ptr(), self.0) })
    }

    pub fn flush(&self) -> Outcome<()> {
        // SAFETY: the stream is open.
        done(unsafe { libc::fflush(self.0) })
    }

    pub fn close(self) -> Outcome<()> {
        // SAFETY: the stream is open, and is consumed.
        done(unsafe { libc::fclose(self.0) })
    }

    /// Runs `command` with `popen`, and returns its first line and its status.
    pub fn popen(command: &CStr) -> (Bytes, c_int) {
        // SAFETY: both are C strings.
        let pipe = Self(unsafe { libc::popen(command.as_ptr(), c"r".as_ptr()) });
        assert!(!pipe.0.is_null());
        // SAFETY: the stream is open, and is not used again.
        (pipe.line(), unsafe { libc::pclose(pipe.0) })
    }
}
