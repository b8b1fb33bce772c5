//! `kind = "ram"`.

use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, Ram};

use crate::{Context, HandoverState, PreflightInput, ResourceSpec, Running};
use engine::topology::Problem;
use engine::topology::size::Size;
use engine::topology::spec::spec;

spec! {
    struct RamSpec {
        /// The capacity, such as 256M or 1.5GiB
        size: Size,
        /// 512 or 4096 [default: 512]
        block_size: BlockSize = BlockSize::B512,
    }
}

impl ResourceSpec for RamSpec {
    fn is_volatile(&self) -> bool {
        true
    }

    fn preflight(&self, _: &PreflightInput) -> Result<Option<Info>, Problem> {
        self.size.capacity(self.block_size).map(Some)
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let (size, block) = (self.size.0, self.block_size);
        Ok(Box::new(OpenRam(Arc::new(match cx.inherited()? {
            Some(memfd) => Ram::adopt(memfd, size, block).map_err(crate::bdev::open_problem)?,
            // A limit on the size of files binds a memfd too.
            None => Ram::shared(size, block)
                .or_else(|_| Ram::new(size, block))
                .map_err(crate::bdev::open_problem)?,
        }))))
    }
}

struct OpenRam(Arc<Ram>);

impl Running for OpenRam {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.0.clone())
    }

    fn holds_only_copy(&self) -> bool {
        self.0.is_written()
    }

    fn save(&self) -> Result<HandoverState, Problem> {
        let cause = "it could not be made in a memfd, and so cannot be passed on";
        let remedy = "delete it, or restart the daemon with no limit on the size of files";
        HandoverState::of([self.0.memfd().ok_or_else(|| Problem::new(cause, remedy))?])
    }
}
