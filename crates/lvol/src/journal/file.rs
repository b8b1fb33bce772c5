//! The journal's file: making it, and judging the one that the pool's last user left.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use guest_mem::{Mapping, Shared};
use uuid::Uuid;
use zerocopy::IntoBytes;

use super::version_1::{self, ClusterEntry};
use super::{
    BASE_EPOCH, BOOT, GENERATION, HAS_BASE_EPOCH, HEADER, HIGH_WATER, Journal, LOG_END, LOST,
    MAGIC, UNLISTED, WORDS,
};
use crate::format::{Entry, Geometry, Superblock};
use crate::{Error, Options};

pub(super) struct Mapped {
    pub(super) words: Shared<AtomicU64>,
    pub(super) mapping: Arc<Mapping>,
}

/// What is needed to make the journal's file.
pub(super) struct Place {
    dir: PathBuf,
    boot: [u64; 2],
    base_epoch: u64,
    /// The session of the pool's last user.
    last_session: u64,
    /// Whether the last user's journal is not taken over, and has yet to be removed.
    has_previous: bool,
}

/// What the pool's last user has left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Found {
    /// A journal that can be replayed.
    Sound,
    /// No journal of this boot.
    #[default]
    Nothing,
    /// A journal of writes that the base may have lost.
    Void,
}

/// What the journal of the pool's last user says.
#[derive(Default)]
pub(crate) struct Previous {
    pub(crate) found: Found,
    /// How many records of the log were flushed. It is far more than a log has if the journal knows
    /// only an older log.
    pub(crate) log_len: Option<u64>,
    /// No cluster from this one on was written, if the journal is sound and knows of any.
    pub(crate) high_water: u32,
    /// Whether any volume may have lost writes, though it has no entry that says so.
    pub(crate) has_unlisted_losses: bool,
    /// The entries of a sound journal of version 1.
    pub(crate) version_1: Vec<ClusterEntry>,
}

impl Place {
    fn path(&self, session: u64) -> PathBuf {
        self.dir.join(format!("pool-{session:016x}.journal"))
    }
}

impl Journal {
    /// Takes over the journal of the pool's last user if that can be replayed, or starts one.
    pub(crate) fn open(
        dir: &Path,
        pool: &Superblock,
        geometry: Geometry,
        base_epoch: u64,
        options: &Options,
    ) -> Result<(Self, Previous), Error> {
        let failed = |cause| Error::Journal { path: dir.to_owned(), cause };
        let fail_unless_resumed = |cause| match options.is_resumed {
            true => {
                tracing::warn!("{}: {}", options.label, failed(cause));
                Ok(())
            }
            false => Err(failed(cause)),
        };
        let boot = durable_file::boot_id().map_err(|error| failed(error.into()))?;
        let boot = Uuid::parse_str(&boot).map_err(|e| failed(io::Error::other(e)))?;
        let (boot, last_session) = (boot.as_u64_pair().into(), pool.session.get());
        let mut place =
            Place { dir: dir.into(), boot, base_epoch, last_session, has_previous: false };

        let (mut this, mut previous) = (Self::detached(), Previous::default());
        let old = place.path(last_session);
        if let Some(file) = take_over(&old).or_else(|it| fail_unless_resumed(it).map(|()| None))? {
            previous = read(&file, &place, pool, geometry, options.discards_journal);
            match previous.found {
                // The release that wrote the file needs it again if an upgrade fails.
                Found::Sound if pool.version() == 1 => place.has_previous = true,
                Found::Sound => {
                    this.session = last_session;
                    this.high_water = u64::from(previous.high_water).into();
                    this.log_end =
                        pool.log_id.get().wrapping_add(previous.log_len.unwrap_or(0)).into();
                    this.start(map(file).map_err(failed)?, &place, pool.generation.get());
                }
                // The file stays until the pool names another, so that no kill hides the loss.
                Found::Void if file.write_all_at(&[0; 8], 0).is_ok() => place.has_previous = true,
                _ => fs::remove_file(&old).or_else(fail_unless_resumed)?,
            }
        }
        if pool.version() == 1 {
            // Until the pool is converted it names no new journal, so each attempt uses the same.
            let path = place.path(!last_session);
            if !path.exists()
                || matches!(take_over(&path), Ok(Some(_))) && fs::remove_file(&path).is_ok()
            {
                this.session = !last_session;
            }
        }
        this.place = Some(place);
        this.make_file(pool.generation.get()).or_else(|error| match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Ok(()),
            _ => fail_unless_resumed(error),
        })?;
        Ok((this, previous))
    }

    /// Makes the file if one is wanted and there is none, unless it would lack an entry in use.
    pub(crate) fn make_file(&self, generation: u64) -> io::Result<()> {
        let Some(place) = self.place.as_ref().filter(|_| self.file.get().is_none()) else {
            return Ok(());
        };
        let path = place.path(self.session);
        let mapped = create(&path).inspect_err(|_| drop(fs::remove_file(&path)))?;
        let slots = self.slots.lock();
        if slots.in_use() == 0 {
            self.start(mapped, place, generation);
            drop(slots);
            self.count_unlisted(0);
            return Ok(());
        }
        drop(slots);
        fs::remove_file(&path)
    }

    fn start(&self, mapped: Mapped, place: &Place, generation: u64) {
        let store = |index: usize, value| mapped.words[index].store(value, Ordering::Release);
        store(GENERATION, generation);
        store(BASE_EPOCH, place.base_epoch);
        store(HAS_BASE_EPOCH, 1);
        store(LOG_END, self.log_end.load(Ordering::Relaxed));
        store(HIGH_WATER, self.high_water.load(Ordering::Relaxed));
        store(0, MAGIC);
        BOOT.zip(place.boot).for_each(|(index, half)| store(index, half));
        self.file.get_or_init(|| mapped);
    }

    /// An id of this boot, if a journal file is wanted.
    pub(crate) fn boot(&self) -> Option<u64> {
        self.place.as_ref().map(|place| place.boot[0] ^ place.boot[1])
    }

    /// The superblock's `write_through`: this boot's id if the journal has never had a file and a
    /// kill would hide no loss, or else 0.
    pub(crate) fn write_through(&self) -> u64 {
        self.boot().filter(|_| self.file.get().is_none() && *self.unlisted.lock() == 0).unwrap_or(0)
    }

    /// Whether this is the journal of the pool's last user, which the stored pool names already.
    pub(crate) fn is_inherited(&self) -> bool {
        self.place.as_ref().is_some_and(|place| place.last_session == self.session)
    }

    /// Removes the journal of the last user, if that is another, now that the pool names this one.
    pub(crate) fn remove_previous(&self) {
        if let Some(place) = self.place.as_ref().filter(|place| place.has_previous) {
            // A file that stays is never looked for again.
            let _ = fs::remove_file(place.path(place.last_session));
        }
    }

    pub(crate) fn remove(&self) {
        if let Some(place) = &self.place {
            // A file that stays is empty or out of date, and is not replayed.
            let _ = fs::remove_file(place.path(self.session));
        }
    }
}

fn read(
    file: &File,
    place: &Place,
    pool: &Superblock,
    geometry: Geometry,
    is_discarded: bool,
) -> Previous {
    let is_version_1 = pool.version() == 1;
    let (magic, len, header, stride) = match is_version_1 {
        true => (
            version_1::MAGIC,
            version_1::words(geometry),
            version_1::HEADER,
            version_1::stride(geometry),
        ),
        false => (MAGIC, WORDS, HEADER, Entry::WORDS),
    };
    let mut words = vec![0_u64; len];
    if file.read_exact_at(words.as_mut_bytes(), 0).is_err() || words[BOOT] != place.boot {
        return Previous::default();
    }
    // The process may have died between a commit and noting it.
    let is_current = pool.generation.get().wrapping_sub(words[GENERATION]) <= 1;
    let has_writes = words[header..].chunks(stride).any(|entry| ![0, LOST].contains(&entry[0]));
    let has_new_cache = words[HAS_BASE_EPOCH] == 1 && words[BASE_EPOCH] != place.base_epoch;
    let log_len = (!is_version_1).then(|| words[LOG_END].wrapping_sub(pool.log_id.get()));
    if words[0] != magic || !is_current || is_discarded || has_writes && has_new_cache {
        return Previous { found: Found::Void, log_len, ..Previous::default() };
    }
    let sound = Previous {
        found: Found::Sound,
        has_unlisted_losses: words[UNLISTED] != 0,
        ..Previous::default()
    };
    match is_version_1 {
        true => Previous { version_1: version_1::entries(&words, geometry), ..sound },
        false => Previous {
            log_len,
            high_water: words[HIGH_WATER].try_into().unwrap_or(u32::MAX),
            ..sound
        },
    }
}

fn create(path: &Path) -> io::Result<Mapped> {
    let mut file =
        File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    file.try_lock()?;
    // The file is written in full, so that no store into the mapping needs space.
    file.write_all(vec![0_u64; WORDS].as_bytes())?;
    map(file)
}

fn map(file: File) -> io::Result<Mapped> {
    let mapping = Arc::new(Mapping::shared(file, 0, WORDS * size_of::<u64>())?);
    let words = Shared::new(&mapping, 0, WORDS).map_err(io::Error::other)?;
    Ok(Mapped { words, mapping })
}

/// Opens and locks the last user's journal. Returns `None` if there is no such file, or if it stays
/// locked, as it does when this pool is a copy of an open one.
fn take_over(path: &Path) -> io::Result<Option<File>> {
    let file = match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    // A process that is being killed may let go of its base first.
    match durable_file::lock(&file, durable_file::LOCK_TIMEOUT) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        locked => locked.map(|()| Some(file)),
    }
}
