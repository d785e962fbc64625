//! Times calls on a descriptor that the shim has no business with, through the C library and around it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

const BATCH: u32 = 1000;

/// Prints the nanoseconds of a `read`, how far that exceeds the bare system call, and the same for `write`.
pub fn run(server: SocketAddr, duration: Duration) -> io::Result<()> {
    // With a lane open the shim has no short cut left.
    let mut stream = TcpStream::connect(server)?;
    for _ in 0..2000 {
        stream.write_all(b"x")?;
        stream.read_exact(&mut [0])?;
    }

    let zero = File::options().read(true).write(true).open("/dev/zero")?;
    // Disturbances only ever add, and dwarf the difference, so each call is judged by its best batch.
    let mut best = [f64::INFINITY; 4];
    let start = Instant::now();
    while start.elapsed() < duration {
        let batches = [
            nanos_each(|| (&zero).read(&mut [0]))?,
            nanos_each(|| Ok(rustix::io::read(&zero, &mut [0])?))?,
            nanos_each(|| (&zero).write(&[0]))?,
            nanos_each(|| Ok(rustix::io::write(&zero, &[0])?))?,
        ];
        best = std::array::from_fn(|call| best[call].min(batches[call]));
    }
    let [read, bare_read, write, bare_write] = best;
    println!("{:?}", [read, read - bare_read, write, write - bare_write]);
    Ok(())
}

fn nanos_each(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<f64> {
    let start = Instant::now();
    for _ in 0..BATCH {
        call()?;
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(BATCH))
}
