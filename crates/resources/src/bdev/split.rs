//! `kind = "split"`.

use crate::ContextExt;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info, Split};

use crate::{Context, PreflightInput, ResourceSpec, Running, Use};
use engine::topology::size::Size;
use engine::topology::spec::spec;
use engine::topology::{Name, Problem};

spec! {
    struct SplitSpec {
        /// The bdev that it is a range of
        base: Name,
        /// Where the range starts [default: 0]
        offset: Size = Size(0),
        /// The length of the range [default: the rest of the base]
        size: Option<Size>,
    }
}

impl ResourceSpec for SplitSpec {
    fn is_filter(&self) -> bool {
        true
    }

    fn uses(&self) -> Vec<Use> {
        let end = self.size.map_or(u64::MAX, |size| self.offset.0.saturating_add(size.0));
        vec![Use {
            bytes: self.offset.0..end,
            ..Use::whole("base", crate::section::BDEV.id(&self.base))
        }]
    }

    fn preflight(
        &self,
        PreflightInput { bases, .. }: &PreflightInput,
    ) -> Result<Option<Info>, Problem> {
        let block = bases[0].map_or(BlockSize::B512, |base| base.block_size());
        self.offset.check_aligned(block).map_err(|problem| problem.under("offset"))?;
        let own = self.size.map(|size| size.capacity(block)).transpose()?;
        let Some(base) = bases[0] else { return Ok(None) };

        let past_the_end = |what| {
            format!(
                "the range {what} past the end of {:?}, at {}",
                self.base.as_str(),
                Size(base.size())
            )
        };
        let rest = Size(base.size().saturating_sub(self.offset.0));
        match own {
            _ if rest.0 == 0 => {
                Err(Problem::new(past_the_end("starts"), "lower the offset").under("offset"))
            }
            Some(own) if own.size() > rest.0 => {
                let remedy = format!("give at most {rest}, or leave the size out");
                Err(Problem::new(past_the_end("runs"), remedy).under("size"))
            }
            Some(own) => Ok(Some(own)),
            None => rest.capacity(block).map(Some),
        }
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let split = Split::new(cx.bdev(&self.base)?, self.offset.0, self.size.map(|size| size.0))
            .map_err(crate::bdev::open_problem)?;
        Ok(Box::new(OpenSplit(Arc::new(split))))
    }

    /// The size that it has may be spelled out, or left out, while it runs.
    fn update(&self, cx: &Context) -> Result<(), Problem> {
        cx.own().inspect(|OpenSplit(split)| split.set_follows(self.size.is_none()));
        Ok(())
    }

    /// This comes before the update if something new stands on it.
    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        self.update(cx)?;
        cx.refresh_own_bdev()
    }
}

struct OpenSplit(Arc<Split>);

impl Running for OpenSplit {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.0.clone())
    }
}
