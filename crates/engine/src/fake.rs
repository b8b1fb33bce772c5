//! Kinds for the engine's own tests, which touch no socket and no storage.

use std::path::PathBuf;

use control_api::SectionInfo;

use crate::topology::access::Mode;
use crate::topology::size::Size;
use crate::topology::{Name, Problem, Section};
use crate::{Claim, Context, Kind, Registry, ResourceSpec, Running, SectionKinds, Use, spec};

const BDEV: Section = Section::new(&SectionInfo {
    key: "bdev",
    about: "",
    rank: 0,
    is_device: false,
    stores_data: true,
});
const BLK: Section = Section::new(&SectionInfo {
    key: "blk",
    about: "",
    rank: 1,
    is_device: true,
    stores_data: false,
});

pub(crate) fn registry() -> Registry {
    let bdevs = [
        Kind::of::<Memory>("ram", ""),
        Kind::of::<Memory>("null", ""),
        Kind::of::<File>("file", ""),
        Kind::of::<Split>("split", ""),
    ];
    Registry::default()
        .with_section(SectionKinds::new(BDEV, bdevs))
        .with_section(SectionKinds::new(BLK, [Kind::only::<Blk>()]))
}

struct Instance;

impl Running for Instance {}

fn start(_: &Context) -> Result<Box<dyn Running>, Problem> {
    Ok(Box::new(Instance))
}

spec! {
    struct Memory {
        /// Its size
        size: Size,
    }
}

impl ResourceSpec for Memory {
    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        start(cx)
    }
}

spec! {
    struct File {
        /// Its path
        path: PathBuf,
        /// Its size
        size: Option<Size>,
        /// A key with no effect
        direct: bool = false,
        /// Whether it refuses writes
        read_only: bool = false,
    }
}

impl ResourceSpec for File {
    fn claim(&self) -> Option<Claim<'_>> {
        Some(Claim { key: "path", path: &self.path, shared: self.read_only })
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        start(cx)
    }
}

spec! {
    struct Split {
        /// Its base
        base: Name,
        /// Its first byte
        offset: Size = Size(0),
        /// Its size
        size: Option<Size>,
    }
}

impl ResourceSpec for Split {
    fn uses(&self) -> Vec<Use> {
        let bytes = self.offset.0..self.size.map_or(u64::MAX, |size| self.offset.0 + size.0);
        vec![Use { bytes, ..Use::whole("base", BDEV.id(&self.base)) }]
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        start(cx)
    }
}

spec! {
    struct Blk {
        /// Its disk
        bdev: Name,
        /// A path that it claims, and does not make
        socket: PathBuf,
        /// A key that changes while it runs
        socket_mode: Option<Mode>,
        /// Whether it only reads
        read_only: bool = false,
    }
}

impl ResourceSpec for Blk {
    fn uses(&self) -> Vec<Use> {
        vec![Use { writes: !self.read_only, ..Use::whole("bdev", BDEV.id(&self.bdev)) }]
    }

    fn claim(&self) -> Option<Claim<'_>> {
        Some(Claim { key: "socket", path: &self.socket, shared: false })
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        start(cx)
    }
}
