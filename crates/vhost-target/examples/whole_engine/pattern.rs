//! `kind = "pattern"`: a read-only disk in which every eight bytes hold their own offset.
//!
//! This module is all that a kind of bdev takes: its keys, how it starts, and the device.

use std::io;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Channel, Info, Op, Opening, Request};
use vhost_target::engine::{Context, Problem, ResourceSpec, Running, Size, spec};

// The engine reads, checks and saves these keys, and suggests them for a misspelt one.
spec! {
    struct PatternSpec {
        /// The capacity, such as 256M
        size: Size,
        /// 512 or 4096 [default: 512]
        block_size: BlockSize = BlockSize::B512,
    }
}

impl ResourceSpec for PatternSpec {
    fn is_read_only(&self) -> bool {
        true
    }

    /// Runs on one of the engine's threads, and may block.
    fn start(&self, _: &Context) -> Result<Box<dyn Running>, Problem> {
        let info = Info::new(self.size.0, self.block_size)
            .map_err(|error| Problem::from_error(error).under("size"))?;
        let disk: Arc<dyn Bdev> = Arc::new(Pattern(info.with_read_only(true)));
        Ok(Box::new(disk))
    }
}

#[derive(Debug)]
struct Pattern(Info);

impl Bdev for Pattern {
    fn info(&self) -> Info {
        self.0
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let finished = Vec::with_capacity(opening.depth());
        Ok(bdev::checked(self.0, opening, PatternChannel { finished }))
    }
}

struct PatternChannel {
    finished: Vec<Request>,
}

impl Channel for PatternChannel {
    /// `checked` lets only reads and flushes through to a read-only device.
    fn submit(&mut self, mut request: Request) {
        if request.op() == Op::Read {
            let (data, start) = (request.data(), request.offset());
            let mut words = (0..data.len()).step_by(size_of::<u64>());
            let filled =
                words.try_for_each(|at| data.write(at, &(start + at as u64).to_le_bytes()));
            request.set_result(filled.map_err(Into::into));
        }
        self.finished.push(request);
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        done.append(&mut self.finished);
    }
}
