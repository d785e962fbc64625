//! A blocking echo server with the habits of a Unix daemon. Each of its processes serves one connection at a time.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::{env, process, ptr};

use clap::Parser;
use socket2::{Domain, Socket, Type};

#[derive(Parser)]
struct Options {
    port: u16,
    /// Detach and close every descriptor, before listening
    #[arg(long)]
    daemon: bool,
    /// Fork this many workers, and only wait for them
    #[arg(long, default_value_t = 0)]
    workers: usize,
    /// Give each worker a listener of its own
    #[arg(long)]
    reuse_port: bool,
    #[arg(long)]
    open_files: Option<u64>,
    #[arg(long)]
    chroot: Option<PathBuf>,
    #[arg(long)]
    user: Option<u32>,
}

fn main() -> io::Result<()> {
    let mut options = Options::parse();
    options.chroot = options.chroot.map(std::path::absolute).transpose()?;
    if options.daemon {
        // SAFETY: the process has one thread, and owns no descriptor above 2.
        unsafe {
            check(libc::daemon(0, 0))?;
            (3..1024).for_each(|fd| _ = libc::close(fd));
        }
    }
    let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, options.port));
    let shared = (!options.reuse_port).then(|| TcpListener::bind(address)).transpose()?;
    fork_workers(options.workers)?;
    let listener = shared.map_or_else(|| listen_beside_others(address), Ok)?;
    confine(&options)?;
    println!("ready");
    loop {
        let (stream, _) = listener.accept()?;
        println!("served by {}", process::id());
        echo(stream)?;
    }
}

fn echo(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut buffer = [0; 4096];
    loop {
        match stream.read(&mut buffer)? {
            0 => return Ok(()),
            length => stream.write_all(&buffer[..length])?,
        }
    }
}

/// Returns in each worker, or at once if there are to be none.
fn fork_workers(workers: usize) -> io::Result<()> {
    for _ in 0..workers {
        // SAFETY: the process has one thread.
        if check(unsafe { libc::fork() })? == 0 {
            return Ok(());
        }
    }
    if workers == 0 {
        return Ok(());
    }
    // SAFETY: the status may be null.
    let child = check(unsafe { libc::wait(ptr::null_mut()) })?;
    Err(io::Error::other(format!("process {child} has ended")))
}

fn listen_beside_others(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    socket.listen(128)?;
    Ok(socket.into())
}

fn confine(options: &Options) -> io::Result<()> {
    if let Some(limit) = options.open_files {
        // SAFETY: the limit outlives the call.
        check(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit, rlim_max: limit }) })?;
    }
    if let Some(root) = &options.chroot {
        std::os::unix::fs::chroot(root)?;
        env::set_current_dir("/")?;
    }
    if let Some(id) = options.user {
        // SAFETY: an empty list of groups needs no memory.
        unsafe { check(libc::setgroups(0, ptr::null())).and(check(libc::setgid(id))).and(check(libc::setuid(id))) }?;
    }
    Ok(())
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
