//! The record of a topology file as it was last applied, in the state directory.

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};
use std::{fs, io};

use durable_file::Staged;
use serde::{Deserialize, Serialize};

use crate::Registry;
use crate::topology::spec::{Spec, Table};
use crate::topology::{Id, Name, Resource, Topology};

const FOLDER: &str = "applied";
const VERSION: u64 = 1;

/// The records of so many files are kept, besides that of the file which the daemon was run with.
const MAX_RECORDS: usize = 32;

/// The name under which a topology file is recorded: its absolute path. A symbolic link to the file
/// is not followed, since a new version of the file may be installed by changing the link.
pub fn file_key(path: &Path) -> String {
    let folder = path.parent().and_then(|folder| Path::new(".").join(folder).canonicalize().ok());
    let resolved = folder.zip(path.file_name()).map(|(folder, name)| folder.join(name));
    let resolved = resolved.or_else(|| path::absolute(path).ok());
    let is_stream = path == Path::new("-") || path.starts_with("/dev") && !path.is_file();
    resolved.filter(|_| !is_stream).map_or("-".into(), |path| path.to_string_lossy().into_owned())
}

/// A resource that a start has found changed in the file, and has not applied yet.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(super) struct Unapplied {
    /// The resource's keys in the file. There are none if it is to be pruned.
    pub(super) file: Option<Table>,
    /// The resource's saved keys at that start. If they differ now, a command has overruled the file.
    pub(super) saved: Option<Table>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Record {
    pub(super) file: String,
    /// Whether the file has been applied with `prune` since the last orderly stop.
    pub(super) has_pruned: bool,
    pub(super) settings: Table,
    pub(super) resources: BTreeMap<Id, Table>,
    pub(super) unapplied: BTreeMap<Id, Unapplied>,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    version: u64,
    file: String,
    has_pruned: bool,
    settings: Table,
    resources: BTreeMap<String, Table>,
    unapplied: BTreeMap<String, Unapplied>,
}

fn with_names<T: Clone>(entries: &BTreeMap<Id, T>) -> BTreeMap<String, T> {
    let name = |id: &Id| format!("{}.{}", id.section.key(), id.name.as_str());
    entries.iter().map(|(id, entry)| (name(id), entry.clone())).collect()
}

fn with_ids<T>(registry: &Registry, entries: BTreeMap<String, T>) -> BTreeMap<Id, T> {
    let id = |name: &str| {
        let (section, name) = name.split_once('.')?;
        Some(registry.section(section).ok()?.id(&Name::new(name).ok()?))
    };
    entries.into_iter().filter_map(|(name, entry)| Some((id(&name)?, entry))).collect()
}

impl Record {
    /// The record of a file that has `topology`, all of which is applied.
    pub(super) fn of(file: &str, topology: &Topology) -> Self {
        let resources = topology.resources.iter().map(|(id, it)| (id.clone(), it.write()));
        let (file, settings) = (file.to_owned(), topology.settings.write());
        Self { file, settings, resources: resources.collect(), ..Self::default() }
    }

    pub(super) fn mark_applied(&mut self, id: &Id) {
        if let Some(Unapplied { file, .. }) = self.unapplied.remove(id) {
            self.resources.remove(id);
            self.resources.extend(file.map(|keys| (id.clone(), keys)));
        }
    }

    /// Counts as applied each resource that has changed since the start which could not apply it.
    pub(super) fn drop_overruled(&mut self, declared: &Topology) {
        let is_overruled = |(id, entry): &(&Id, &Unapplied)| {
            declared.resources.get(*id).map(Resource::keys) != entry.saved.as_ref()
        };
        let ids = self.unapplied.iter().filter(is_overruled).map(|(id, _)| id.clone());
        ids.collect::<Vec<_>>().iter().for_each(|id| self.mark_applied(id));
    }

    fn encode(&self) -> serde_json::Result<Vec<u8>> {
        serde_json::to_vec(&Stored {
            version: VERSION,
            file: self.file.clone(),
            has_pruned: self.has_pruned,
            settings: self.settings.clone(),
            resources: with_names(&self.resources),
            unapplied: with_names(&self.unapplied),
        })
    }

    fn decode(registry: &Registry, bytes: &[u8]) -> io::Result<Self> {
        let Stored { version, file, has_pruned, settings, resources, unapplied } =
            serde_json::from_slice(bytes)?;
        if version != VERSION {
            return Err(io::Error::other(format!("it has version {version}")));
        }
        let (resources, unapplied) = (with_ids(registry, resources), with_ids(registry, unapplied));
        Ok(Self { file, has_pruned, settings, resources, unapplied })
    }
}

/// The folder of records. A state directory without it may have had any file applied.
pub(super) struct Records(PathBuf);

impl Records {
    pub(super) fn new(state_dir: &Path) -> Self {
        Self(state_dir.join(FOLDER))
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.join(format!("{:016x}.json", twox_hash::XxHash3_64::oneshot(file.as_bytes())))
    }

    /// Notes that no file has been applied.
    pub(super) fn reset(&self) {
        // Without the folder, a start only takes more care.
        let _ = fs::remove_dir_all(&self.0);
        let _ = durable_file::create_folder(&self.0);
    }

    /// An empty record for a file that was never applied, and `None` if that is not known.
    pub(super) fn load(&self, registry: &Registry, file: &str) -> Option<Record> {
        let path = self.path(file);
        match fs::read(&path).and_then(|bytes| Record::decode(registry, &bytes)) {
            Ok(record) => Some(record).filter(|record| record.file == file),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.0.is_dir().then(|| Record { file: file.into(), ..Record::default() })
            }
            Err(error) => {
                tracing::warn!("cannot read {path:?}, the record of {file:?}: {error}");
                None
            }
        }
    }

    pub(super) fn save(&self, record: &Record) -> io::Result<()> {
        let (path, bytes) = (self.path(&record.file), record.encode()?);
        if fs::read(&path).is_ok_and(|stored| stored == bytes) {
            return Ok(());
        }
        // The folder must not bring back a state directory that was deleted.
        if fs::create_dir(&self.0).is_ok() {
            durable_file::sync_parent(&self.0)?;
        }
        let saved = Staged::write(&path, &bytes).and_then(Staged::commit);
        if saved.is_err() && !path.exists() {
            // An empty folder would say that the file was never applied.
            let _ = fs::remove_file(path.with_added_extension("spare"));
            let _ = fs::remove_dir(&self.0);
        }
        Ok(saved?)
    }

    /// Removes the oldest records that are too many, but not that of `kept`.
    pub(super) fn trim(&self, kept: Option<&str>) {
        let kept = kept.map(|file| self.path(file));
        let paths = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|it| it.path());
        let mut paths: Vec<_> =
            paths.filter(|path| path.extension().is_some_and(|it| it == "json")).collect();
        paths.retain(|path| Some(path) != kept.as_ref());
        paths.sort_by_cached_key(|path| path.metadata().and_then(|it| it.modified()).ok());
        for path in paths.iter().rev().skip(MAX_RECORDS) {
            // A record that stays is only clutter.
            let _ = fs::remove_file(path).and(fs::remove_file(path.with_added_extension("spare")));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::registry;
    use crate::topology::examples::{id, topology};

    #[test]
    fn version_1_never_changes() {
        let golden = concat!(
            r#"{"version":1,"file":"/etc/host.toml","has_pruned":true,"settings":{"poll":"busy"},"#,
            r#""resources":{"bdev.a.b":{"kind":"ram","size":"1MiB"}},"#,
            r#""unapplied":{"bdev.c":{"file":null,"saved":{"kind":"ram","size":"1MiB"}}}}"#
        );
        let file = topology("poll = 'busy'\nbdev.'a.b' = { kind = 'ram', size = '1M' }");
        let mut record = Record { has_pruned: true, ..Record::of("/etc/host.toml", &file) };
        let saved = record.resources.values().next().cloned();
        record.unapplied.insert(id("bdev.c"), Unapplied { file: None, saved });
        assert_eq!(String::from_utf8(record.encode().unwrap()).unwrap(), golden);
        assert_eq!(Record::decode(&registry(), golden.as_bytes()).unwrap(), record);
        assert!(Record::decode(&registry(), golden.replacen('1', "2", 1).as_bytes()).is_err());
        let path = Records::new(Path::new("/state")).path(&record.file);
        assert_eq!(path, Path::new("/state/applied/d6177d94c3362ce9.json"));
    }
}
