//! `kind = "null"`.

use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, Null};

use crate::{Context, PreflightInput, ResourceSpec, Running};
use engine::topology::Problem;
use engine::topology::size::Size;
use engine::topology::spec::spec;

spec! {
    struct NullSpec {
        /// The capacity, such as 256M or 1.5GiB
        size: Size,
        /// 512 or 4096 [default: 512]
        block_size: BlockSize = BlockSize::B512,
    }
}

impl ResourceSpec for NullSpec {
    fn is_volatile(&self) -> bool {
        true
    }

    fn preflight(&self, _: &PreflightInput) -> Result<Option<Info>, Problem> {
        self.size.capacity(self.block_size).map(Some)
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, _: &Context) -> Result<Box<dyn Running>, Problem> {
        let null: Arc<dyn Bdev> =
            Arc::new(Null::new(self.size.0, self.block_size).map_err(crate::bdev::open_problem)?);
        Ok(Box::new(null))
    }
}
