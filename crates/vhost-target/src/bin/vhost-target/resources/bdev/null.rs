//! `kind = "null"`.

use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, Null};

use crate::resources::{Context, Definition, Running, Survey};
use crate::topology::Problem;
use crate::topology::size::Size;
use crate::topology::spec::spec;

spec! {
    struct NullSpec {
        /// The capacity, such as 256M or 1.5GiB
        size: Size,
        /// 512 or 4096 [default: 512]
        block_size: BlockSize = BlockSize::B512,
    }
}

impl Definition for NullSpec {
    fn is_volatile(&self) -> bool {
        true
    }

    fn survey(&self, _: &Survey) -> Result<Option<Info>, Problem> {
        self.size.capacity(self.block_size).map(Some)
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, _: &Context) -> Result<Box<dyn Running>, Problem> {
        let null: Arc<dyn Bdev> = Arc::new(Null::new(self.size.0, self.block_size)?);
        Ok(Box::new(null))
    }
}
