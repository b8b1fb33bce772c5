//! `kind = "ram"`.

use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, Ram};

use crate::resources::{Context, Definition, Legacy, Running, Survey};
use crate::topology::Problem;
use crate::topology::size::Size;
use crate::topology::spec::spec;

spec! {
    struct RamSpec {
        /// The capacity, such as 256M or 1.5GiB
        size: Size,
        /// 512 or 4096 [default: 512]
        block_size: BlockSize = BlockSize::B512,
    }
}

impl Definition for RamSpec {
    fn is_volatile(&self) -> bool {
        true
    }

    fn survey(&self, _: &Survey) -> Result<Option<Info>, Problem> {
        self.size.capacity(self.block_size).map(Some)
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let (size, block) = (self.size.0, self.block_size);
        Ok(Box::new(Arc::new(match cx.inherited()? {
            Some(memfd) => Ram::adopt(memfd, size, block)?,
            // A limit on the size of files binds a memfd too.
            None => Ram::shared(size, block).or_else(|_| Ram::new(size, block))?,
        })))
    }
}

impl Running for Arc<Ram> {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.clone())
    }

    fn holds_only_copy(&self) -> bool {
        self.is_written()
    }

    fn bequeath(&self) -> Result<Legacy, Problem> {
        let cause = "it could not be made in a memfd, and so cannot be passed on";
        let remedy = "delete it, or restart the daemon with no limit on the size of files";
        Legacy::of([self.memfd().ok_or_else(|| Problem::new(cause, remedy))?])
    }
}
