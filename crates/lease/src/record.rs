//! What this host remembers of a lease, in a mapped file that outlives the process.
//!
//! A counter is recorded only once the storage has it, so a record that lags refuses nothing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::UNIX_EPOCH;

use guest_mem::{Mapping, Shared};
use uuid::Uuid;

use crate::Error;

const MAGIC: u64 = u64::from_le_bytes(*b"VHTLREC\x01");
const WORDS: usize = 8;

/// The words after the magic number.
#[derive(Clone, Copy)]
enum Word {
    Nonce = 1,
    /// The highest counter that a flush has covered.
    Flushed,
    /// The highest counter that has been written. It counts only in the boot that `Boot` names.
    Written,
    Boot,
    /// Not 0 from finding that writes are lost until the user has dealt with that.
    Loss,
}

pub(crate) struct Record {
    /// The file is locked for as long as it is open.
    file: Option<(File, Shared<AtomicU64>)>,
    /// This differs for a copy of the file, so that a copied state directory is another host.
    pub(crate) holder: u64,
}

fn random() -> u64 {
    Uuid::new_v4().as_u64_pair().1
}

fn hash_of(path: &str) -> u64 {
    crc32fast::hash(&fs::read(path).unwrap_or_default()).into()
}

impl Record {
    /// A record that remembers nothing.
    pub(crate) fn none() -> Self {
        Self { file: None, holder: random() }
    }

    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        match Self::map(path) {
            Ok(record) => Ok(record),
            Err(cause) => match cause.kind() {
                io::ErrorKind::WouldBlock => Err(Error::AlreadyOpen),
                // Only a new record needs space, and it has nothing to refuse yet.
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    tracing::warn!("{path:?} cannot be made until the next start: {cause}");
                    Ok(Self::none())
                }
                _ => Err(Error::Record { path: path.to_owned(), cause }),
            },
        }
    }

    fn map(path: &Path) -> io::Result<Self> {
        let mut file =
            File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        // A process that is being killed may let go of its storage before its record.
        durable_file::lock(&file, durable_file::LOCK_TIMEOUT)?;
        if file.metadata()?.len() == 0 {
            let mut words = [0; WORDS];
            (words[0], words[Word::Nonce as usize]) = (MAGIC, random());
            file.write_all(&words.map(u64::to_le_bytes).concat())?;
            file.sync_all()?;
            durable_file::sync_parent(path)?;
        }
        let mapping = Mapping::shared(file.try_clone()?, 0, WORDS * size_of::<u64>())?;
        let words =
            Shared::<AtomicU64>::new(&Arc::new(mapping), 0, WORDS).map_err(io::Error::other)?;
        if u64::from_le(words[0].load(Ordering::Acquire)) != MAGIC {
            return Err(io::Error::other("it is damaged, or from a newer version"));
        }
        let metadata = file.metadata()?;
        let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let born = born.map_or(0, |born| born.subsec_nanos().into());
        let place = metadata.ino() ^ (hash_of("/etc/machine-id") ^ born) << 32;
        let mut record = Self { file: Some((file, words)), holder: 0 };
        record.holder = record.get(Word::Nonce) ^ place;

        let boot = crc32fast::hash(durable_file::boot_id_line()?.as_bytes()).into();
        if record.get(Word::Boot) != boot {
            record.set(Word::Written, record.flushed());
            record.set(Word::Loss, 0);
            record.set(Word::Boot, boot);
        }
        Ok(record)
    }

    fn get(&self, word: Word) -> u64 {
        let load =
            |(_, words): &(_, Shared<AtomicU64>)| words[word as usize].load(Ordering::Acquire);
        u64::from_le(self.file.as_ref().map_or(0, load))
    }

    fn set(&self, word: Word, value: u64) {
        if let Some((_, words)) = &self.file {
            words[word as usize].store(value.to_le(), Ordering::Release);
        }
    }

    pub(crate) fn flushed(&self) -> u64 {
        self.get(Word::Flushed)
    }

    pub(crate) fn written(&self) -> u64 {
        self.get(Word::Written)
    }

    pub(crate) fn has_loss(&self) -> bool {
        self.get(Word::Loss) != 0
    }

    pub(crate) fn set_flushed(&self, counter: u64) {
        self.set(Word::Flushed, counter);
    }

    pub(crate) fn set_written(&self, counter: u64) {
        self.set(Word::Written, counter);
    }

    pub(crate) fn set_loss(&self, has_loss: bool) {
        self.set(Word::Loss, has_loss.into());
    }

    /// A record that was lowered must be durable, or it would refuse the storage after a power cut.
    pub(crate) fn sync(&self) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), |(file, _)| file.sync_data())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_after_a_reboot_only_what_was_flushed_counts() {
        let folder = tempfile::tempdir().unwrap();
        let [path, copy] = ["record", "copy"].map(|name| folder.path().join(name));
        let words = [9_u64, 5, 7, u64::MAX, 1, 0, 0].map(u64::to_le_bytes).concat();
        fs::write(&path, [&b"VHTLREC\x01"[..], &words].concat()).unwrap();
        let record = Record::open(&path).unwrap();
        assert_eq!((record.flushed(), record.written(), record.has_loss()), (5, 5, false));
        let holder = record.holder;
        drop(record);
        fs::copy(&path, &copy).unwrap();
        assert_eq!(Record::open(&path).unwrap().holder, holder);
        assert_ne!(Record::open(&copy).unwrap().holder, holder);
    }
}
