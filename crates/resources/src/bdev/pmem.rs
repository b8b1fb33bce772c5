//! `kind = "pmem"`.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Info};
use control_api::status::{BdevKindStatus, Details, PmemStatus};
use pmem_raid::{Persistence, Pmem};
use serde_json::Value as Json;

use super::failed_flush::{self, Note};
use super::file::{FileSpec, Origin, Pin, check_and_pin};
use crate::{Claim, Context, HandoverState, PreflightInput, ResourceSpec, Running};
use engine::topology::Problem;
use engine::topology::size::Size;
use engine::topology::spec::spec;
use engine::topology::value::words;

words! {
    enum Persist { Auto = "auto", Cpu = "cpu" }
}

spec! {
    struct PmemSpec {
        /// A device-DAX node, a file on a DAX filesystem, or any other file
        path: PathBuf,
        /// The length that the device or file has, or that a missing file is created with
        size: Option<Size>,
        /// "auto", or "cpu" to flush only the processor's caches even without DAX, for measuring
        persist: Persist = Persist::Auto,
        /// 512 or 4096 [default: 512]
        block_size: Option<BlockSize>,
    }
}

impl ResourceSpec for PmemSpec {
    fn claim(&self) -> Option<Claim<'_>> {
        Some(Claim { key: "path", path: &self.path, shared: false })
    }

    fn preflight(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        if fs::metadata(&self.path).is_ok_and(|found| found.file_type().is_char_device()) {
            return Ok(None);
        }
        FileSpec::preflight_mapped(&self.path, (self.size, self.block_size), preflight.options)
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let mut options = (Pmem::options().block_size(self.block_size.unwrap_or_default()))
            .assume_persistent(self.persist == Persist::Cpu);
        if let Some(size) = self.size {
            options = options.size(size.0).create(cx.options.may_create);
        }
        let (origin, saved) = (Origin::of(&self.path), Pin::saved(&self.path, cx));
        let pmem = Arc::new(match cx.inherited()? {
            Some(fd) => options.adopt(fd, &self.path).map_err(crate::bdev::open_problem)?,
            None => options.open(&self.path).map_err(crate::bdev::open_problem)?,
        });
        pmem.file().map_or(Ok(()), |file| check_and_pin(file, &self.path, saved.as_ref(), cx))?;
        Ok(Box::new(OpenPmem { note: Note::keep(pmem.file(), cx)?, pmem, origin }))
    }

    fn status(&self, cx: &Context) -> Details {
        let pmem = cx.own().map(|OpenPmem { pmem, .. }| pmem);
        BdevKindStatus::Pmem(PmemStatus {
            persistence: pmem.map(|pmem| pmem.persistence().to_string()),
            node: pmem.and_then(|pmem| pmem.node()),
            bad_pages: pmem.map(|pmem| pmem.bad_pages()),
        })
        .into()
    }
}

pub(super) struct OpenPmem {
    pub(super) pmem: Arc<Pmem>,
    origin: Origin,
    note: Note,
}

impl Running for OpenPmem {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.pmem.clone())
    }

    fn warnings(&self) -> Vec<String> {
        let unsafe_mode = (self.pmem.persistence() == Persistence::Cpu).then(|| {
            "it is not persistent memory, so with persist = \"cpu\" a power failure loses \
             flushed data; use \"auto\" except to measure"
                .to_owned()
        });
        let faults = Some(self.pmem.bad_pages()).filter(|&pages| pages > 0).map(|pages| {
            format!("pages that have faulted: {pages}; check it for bad blocks and for space")
        });
        let failed_flush = self.pmem.file().and_then(|file| self.note.warning(file));
        unsafe_mode.into_iter().chain(faults).chain(failed_flush).collect()
    }

    fn save(&self) -> Result<HandoverState, Problem> {
        HandoverState::of([&self.pmem])
    }

    fn save_final(&self) -> Result<HandoverState, Problem> {
        Ok(self.pmem.file().map_or(Json::Null, failed_flush::save_final).into())
    }

    fn restore_final(&self, state: HandoverState) -> Result<Option<bdev::WriteClaim>, Problem> {
        self.pmem.file().inspect(|own| failed_flush::restore_final(own, &state.facts));
        Ok(None)
    }

    fn undo(self: Box<Self>) -> Result<(), Problem> {
        self.origin.restore(self.pmem.was_created())
    }
}
