//! `kind = "ram"`.

use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, OpenError, Ram};

use super::{Backend, Opened};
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

impl Backend for RamSpec {
    fn survey(&self, _: &[Option<Info>], _: bool) -> Result<Option<Info>, Problem> {
        self.size.capacity(self.block_size).map(Some)
    }

    fn open(&self, _: &[Arc<dyn Bdev>], _: bool) -> Result<Opened, OpenError> {
        let ram = Arc::new(Ram::new(self.size.0, self.block_size)?);
        let opened = Opened::new(ram.clone());
        Ok(Opened { holds_only_copy: Box::new(move || ram.is_written()), ..opened })
    }
}
