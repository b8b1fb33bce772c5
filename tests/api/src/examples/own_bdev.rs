//! A block device of your own, served to a guest: 1 GiB that takes memory only where it is written.
//!
//! ```sh
//! cargo run --example own_bdev -- /tmp/sparse.sock
//! ```

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use bdev::{Bdev, BlockSize, Channel, Info, IoError, Op, Opening, Request};
use executor::PollMode;
use vhost_target::{Blk, BlkServer, Cores, Endpoint};

const BLOCK: usize = 4096;

/// The blocks that have been written, by offset.
type Blocks = BTreeMap<u64, Box<[u8; BLOCK]>>;

/// What all cores share.
#[derive(Debug)]
struct Sparse {
    info: Info,
    blocks: Arc<Mutex<Blocks>>,
}

impl Sparse {
    fn new(size: u64) -> Result<Self, bdev::OpenError> {
        Ok(Self { info: Info::new(size, BlockSize::B4096)?, blocks: Arc::default() })
    }
}

impl Bdev for Sparse {
    fn info(&self) -> Info {
        self.info
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let (blocks, waiting) = (self.blocks.clone(), Vec::with_capacity(opening.depth()));
        // `checked` answers the requests that are unaligned or out of range.
        Ok(bdev::checked(self.info, opening, SparseChannel { blocks, waiting }))
    }
}

/// What one queue has for itself.
struct SparseChannel {
    blocks: Arc<Mutex<Blocks>>,
    waiting: Vec<Request>,
}

impl Channel for SparseChannel {
    fn submit(&mut self, request: Request) {
        self.waiting.push(request);
    }

    /// The work is done here, so that a whole burst takes the lock once. A device that has to wait
    /// would keep its requests, and wake `opening.waker()` when it can go on.
    fn poll(&mut self, done: &mut Vec<Request>) {
        if self.waiting.is_empty() {
            return;
        }
        let mut blocks = self.blocks.lock().unwrap_or_else(PoisonError::into_inner);
        for mut request in self.waiting.drain(..) {
            request.set_result(perform(&mut blocks, &request));
            done.push(request);
        }
    }
}

/// The guest can change its buffers at any time, so they are copied and never borrowed.
fn perform(blocks: &mut Blocks, request: &Request) -> Result<(), IoError> {
    let (data, range) = (request.data(), request.offset()..request.offset() + request.size());
    let mut places = range.clone().step_by(BLOCK).zip((0..).step_by(BLOCK));
    let copied = match request.op() {
        Op::Read => places.try_for_each(|(offset, at)| {
            data.write(at, blocks.get(&offset).map_or(&[0; BLOCK], |block| &**block))
        }),
        Op::Write => places.try_for_each(|(offset, at)| {
            data.read_into(at, &mut **blocks.entry(offset).or_insert_with(|| Box::new([0; BLOCK])))
        }),
        Op::Discard { .. } | Op::WriteZeroes { .. } => {
            blocks.extract_if(range, |_, _| true).for_each(drop);
            Ok(())
        }
        Op::Flush => Ok(()),
        _ => return Err(io::Error::from(io::ErrorKind::Unsupported).into()),
    };
    copied.map_err(|_| IoError::OutOfRange)
}

fn serve(socket: &Path) -> Result<BlkServer, Box<dyn Error>> {
    let cores = Cores::start(&executor::allowed_cpus()?[..1], PollMode::Adaptive)?;
    let endpoint = Endpoint::Listen(UnixListener::bind(socket)?);
    let disk = Blk::new(Arc::new(Sparse::new(1 << 30)?)).serial("sparse");
    Ok(disk.serve("sparse", &cores, endpoint)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let socket = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: own_bdev SOCKET")?);
    let server = serve(&socket)?;
    println!(
        "Give QEMU these arguments, and press Enter here to stop:\n\n\
         -m 1G -object memory-backend-memfd,id=m,size=1G,share=on -machine memory-backend=m \
         -chardev socket,id=c,path={} -device vhost-user-blk-pci,chardev=c",
        socket.display()
    );
    io::stdin().read_line(&mut String::new())?;
    server.stop()?;
    Ok(std::fs::remove_file(socket)?)
}

#[cfg(test)]
#[path = "../../../tests/examples/own_bdev.rs"]
mod tests;
