//! `[bdev.NAME]`: block devices. A kind is one module here and one line in [`KINDS`].

mod file;
mod null;
mod ram;
mod split;

use std::io;
use std::sync::Arc;

use bdev::{Bdev, Info, OpenError};

use super::plan::differences;
use super::resource::{Claim, Use};
use super::spec::{Folder, Key, Spec, Table};
use super::value::word;
use super::{Problem, Problems};
use crate::text::{closest, list, quoted};

pub(crate) const KINDS: &[Kind] = &[
    Kind::of::<file::FileSpec>("file", "A raw file or block device"),
    Kind::of::<null::NullSpec>("null", "A disk that drops what is written and reads as zeros"),
    Kind::of::<ram::RamSpec>("ram", "A disk in memory, which is empty after a restart"),
    Kind::of::<split::SplitSpec>("split", "A range of another bdev"),
];

/// What a kind's spec knows beyond its keys.
pub(crate) trait Backend: Spec + Send + Sync {
    /// The bdevs under it. The `bases` of the methods below come in this order.
    fn uses(&self) -> Vec<Use> {
        Vec::new()
    }

    /// The file that it locks while open.
    fn claim(&self) -> Option<Claim<'_>> {
        None
    }

    /// Whether it refuses writes even if its bases take them.
    fn is_read_only(&self) -> bool {
        false
    }

    /// Foresees what [`Self::open`] would do, and changes nothing. `None` is a shape that only
    /// opening would reveal.
    fn survey(&self, bases: &[Option<Info>], may_create: bool) -> Result<Option<Info>, Problem>;

    fn open(&self, bases: &[Arc<dyn Bdev>], may_create: bool) -> Result<Opened, OpenError>;
}

/// An open bdev, with what the control plane must know of it.
pub(crate) struct Opened {
    pub(crate) bdev: Arc<dyn Bdev>,
    /// Whether closing it now would lose data.
    pub(crate) holds_only_copy: Box<dyn Fn() -> bool + Send>,
    /// Takes back what opening did to the host, if the change that opened it fails.
    pub(crate) undo: Option<Box<dyn FnOnce() -> io::Result<()> + Send>>,
}

impl Opened {
    fn new(bdev: Arc<dyn Bdev>) -> Self {
        Self { bdev, holds_only_copy: Box::new(|| false), undo: None }
    }
}

type Reader = fn(&Table, Folder) -> Result<Arc<dyn Backend>, Problems>;

/// One value of the `kind` key.
pub(crate) struct Kind {
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) keys: fn() -> &'static [Key],
    read: Reader,
}

impl Kind {
    const fn of<B: Backend + 'static>(name: &'static str, about: &'static str) -> Self {
        let read: Reader = |table, folder| Ok(Arc::new(B::read(table, &["kind"], folder)?));
        Self { name, about, keys: B::keys, read }
    }

    /// The kind that `word` names, in any letter case.
    pub(crate) fn named(word: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.name.eq_ignore_ascii_case(word))
    }

    fn find(table: &Table) -> Result<&'static Self, Problem> {
        let names: Vec<_> = KINDS.iter().map(|kind| kind.name).collect();
        if let Some(json) = table.get("kind") {
            if json.is_null() {
                let remedy = format!("give one of {}, in quotes", list(names));
                return Err(Problem::new("a bdev needs a kind", remedy).under("kind"));
            }
            return Ok(&KINDS[word(json, &names).map_err(|problem| problem.under("kind"))?]);
        }
        let slip = table.keys().find(|&key| key == "type" || closest(key, ["kind"]).is_some());
        Err(match slip {
            Some(key) => {
                let cause = format!("unknown key {}", quoted(key));
                Problem::new(cause, "did you mean \"kind\"?").under(key)
            }
            None => {
                Problem::new("\"kind\" is missing", format_args!("give one of {}", list(names)))
            }
        })
    }
}

/// The spec of a bdev of any kind.
#[derive(Clone, Debug)]
pub(crate) struct BdevSpec {
    kind: &'static str,
    backend: Arc<dyn Backend>,
}

impl BdevSpec {
    pub(super) fn read(table: &Table, folder: Folder) -> Result<Self, Problems> {
        let kind = Kind::find(table)?;
        Ok(Self { kind: kind.name, backend: (kind.read)(table, folder)? })
    }

    pub(super) fn write(&self) -> Table {
        [("kind".to_owned(), self.kind.into())].into_iter().chain(self.backend.write()).collect()
    }

    pub(crate) fn differs_only_in(&self, other: &Self, keys: &[&str]) -> bool {
        differences(&self.write(), &other.write()).iter().all(|key| keys.contains(&key.as_str()))
    }

    pub(crate) fn kind(&self) -> &'static str {
        self.kind
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }
}

impl PartialEq for BdevSpec {
    fn eq(&self, other: &Self) -> bool {
        self.write() == other.write()
    }
}
