//! The bdev under a `crypt`: where it is, whether it is blank, and erasing it.

use crate::ContextExt;
use crate::section;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use bdev::{Bdev, CryptError, Extent, File, IoError, Scan, SetupIo};
use serde_json::Value as Json;

use crate::Context;
use crate::bdev::file::OpenFile;
use engine::topology::{Name, Problem};

/// Erasing zeroes this much, which takes in any LUKS header and the signature of anything else.
/// The rest is noise under the new key.
const ERASED: u64 = 16 << 20;
const STEP: usize = 128 << 10;

/// The keys that say which disk a bdev with no file stands for.
const ADDRESS_KEYS: [&str; 8] =
    ["kind", "uri", "config", "pool", "namespace", "image", "snapshot", "volume"];

#[derive(Clone)]
pub(super) struct Base {
    pub(super) bdev: Arc<dyn Bdev>,
    /// The base's bytes as they are stored, which differ if the base is itself encrypted.
    pub(super) stored: Arc<dyn Bdev>,
    file: Option<Arc<File>>,
}

/// A start that fails for a cause that may pass, such as a lost server, is tried again.
pub(super) fn problem(error: CryptError) -> Problem {
    Problem { may_pass: may_pass(&error), ..Problem::from_error(error).under("base") }
}

fn may_pass(error: &CryptError) -> bool {
    match error {
        CryptError::Read(cause) | CryptError::Write(cause) => {
            cause.is_transient() || cause.is_exhaustion()
        }
        CryptError::Keyslot { cause, .. } => may_pass(cause),
        other => matches!(other, CryptError::NoMemory { .. }),
    }
}

pub(super) fn unreadable(error: IoError) -> Problem {
    problem(CryptError::Read(error))
}

fn unwritable(error: IoError) -> Problem {
    problem(CryptError::Write(error))
}

impl Base {
    pub(super) fn of(cx: &Context, name: &Name) -> Result<Self, Problem> {
        let bdev = cx.bdev(name)?;
        let stored = std::iter::successors(bdev.ciphertext(), |it| it.ciphertext()).last();
        let file = cx.base::<OpenFile>(&section::BDEV.id(name)).ok().map(|it| it.file.clone());
        Ok(Self { stored: stored.unwrap_or_else(|| bdev.clone()), bdev, file })
    }

    pub(super) fn scan(&self) -> Result<Scan, IoError> {
        let size = self.stored.info().size();
        SetupIo::new(self.stored.clone())?.scan(|offset| match &self.file {
            Some(file) => Extent::in_file(&**file, offset, size),
            None => self.stored.extent(offset),
        })
    }

    pub(super) fn erase(&self) -> Result<Undo, Problem> {
        let mut setup_io = SetupIo::new(self.stored.clone()).map_err(unreadable)?;
        let (len, mut before) = (ERASED.min(self.stored.info().size()), Vec::new());
        for offset in (0..len).step_by(STEP) {
            let step = usize::try_from(len - offset).map_or(STEP, |rest| rest.min(STEP));
            let bytes = setup_io.read(offset, step).map_err(unreadable)?.unwrap_or_default();
            before.extend((bytes != vec![0; step]).then_some((offset, bytes)));
        }
        let undo = Undo::Restore { len, before };
        match setup_io.zero(0..len) {
            Ok(()) => Ok(undo),
            Err(error) => undo.apply(self, false).and(Err(unwritable(error))),
        }
    }
}

/// How to take back what starting has written to a base.
pub(super) enum Undo {
    Nothing,
    /// The first `len` bytes were erased. `before` has those that were not zero.
    Restore {
        len: u64,
        before: Vec<(u64, Vec<u8>)>,
    },
    /// A LUKS2 header was written in the first `len` bytes of a base that `scan` had found blank.
    Unformat {
        len: u64,
        scan: Scan,
    },
}

impl Undo {
    /// `is_written` says whether something has written through the `crypt`, as a new pool does.
    pub(super) fn apply(&self, base: &Base, is_written: bool) -> Result<(), Problem> {
        let undo = |mut base: SetupIo| match *self {
            Self::Nothing => Ok(()),
            Self::Restore { len, ref before } => {
                base.zero(0..len)?;
                before.iter().try_for_each(|(offset, bytes)| base.write(*offset, bytes))
            }
            Self::Unformat { len, .. } if !is_written => base.unformat(len),
            Self::Unformat { scan: Scan::Blank, .. } => base.unformat(base.info().size()),
            // Zeroing might destroy what the scan passed over, and without its header the volume
            // would be in the way of the next attempt.
            Self::Unformat { .. } => Ok(()),
        };
        SetupIo::new(base.stored.clone()).and_then(undo).map_err(unwritable)
    }
}

/// Where the ciphertext is, whatever the bdevs on the way are called.
pub(super) struct Place {
    /// The disk and the offset, or `None` if only the base could tell, and that does not run.
    pub(super) address: Option<String>,
    /// The file that holds the base's bytes as they are, and their offset in it.
    pub(super) file: Option<(PathBuf, u64)>,
    /// Whether another daemon may have written there since this one stopped.
    pub(super) is_migratable: bool,
}

impl Place {
    pub(super) fn of(cx: &Context, base: &Name) -> Self {
        let (mut id, mut offset, mut layers) = (section::BDEV.id(base), 0_u64, String::new());
        while let Some(layer) = cx.stack.resources.get(&id)
            && let Some(kind @ ("split" | "crypt")) = layer.kind()
            && let Some(used) = layer.uses().pop()
        {
            (id, offset) = (used.base, offset.saturating_add(used.bytes.start));
            layers += if kind == "crypt" { ", decrypted" } else { "" };
        }
        let bottom = cx.stack.resources.get(&id);
        let spec = Json::from(bottom.map(|it| it.write()).unwrap_or_default());
        let path = bottom.and_then(|it| Some(it.claim()?.path.to_owned()));
        let disk = match (&path, cx.bdev(base).map(|base| base.disk_id())) {
            // What a block device's link leads to can change at each boot.
            (Some(path), _) if path.is_file() => {
                Some(fs::canonicalize(path).as_ref().unwrap_or(path).display().to_string())
            }
            (Some(path), _) => Some(path.display().to_string()),
            (None, Ok(Some(disk))) => Some(format!("disk {disk:016x}")),
            (None, Ok(None)) => {
                let keys = ADDRESS_KEYS.iter().filter_map(|&key| spec[key].as_str());
                let is_remote = bottom.is_some_and(|it| it.is_remote());
                let name = (!is_remote).then_some(id.name.as_str());
                Some(Vec::from_iter(keys.chain(name)).join(" "))
            }
            (None, Err(_)) => None,
        };
        Self {
            address: disk.map(|disk| format!("{disk} at {offset}{layers}")),
            file: path.filter(|_| layers.is_empty()).map(|path| (path, offset)),
            is_migratable: spec["migratable"] == true,
        }
    }
}
