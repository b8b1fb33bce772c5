//! `kind = "null"`.

use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, Null, OpenError};

use super::{Backend, Opened};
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

impl Backend for NullSpec {
    fn survey(&self, _: &[Option<Info>], _: bool) -> Result<Option<Info>, Problem> {
        self.size.capacity(self.block_size).map(Some)
    }

    fn open(&self, _: &[Arc<dyn Bdev>], _: bool) -> Result<Opened, OpenError> {
        Ok(Opened::new(Arc::new(Null::new(self.size.0, self.block_size)?)))
    }
}
