//! `kind = "ram"`.

use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, Ram};

use crate::resources::{Context, Definition, Running, Survey};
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

    fn start(&self, _: &Context) -> Result<Box<dyn Running>, Problem> {
        Ok(Box::new(Arc::new(Ram::new(self.size.0, self.block_size)?)))
    }
}

impl Running for Arc<Ram> {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.clone())
    }

    fn holds_only_copy(&self) -> bool {
        self.is_written()
    }
}
