//! Reading as much of a topology file as is sound.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value as Json;

use crate::Registry;
use crate::topology::file::{FileError, Source, TopologyFile};
use crate::topology::{Id, Name, Problem, Problems, Topology, rules};

/// Makes a topology of a file's values, given the folder that its relative paths start at.
pub type Interpret = dyn Fn(&Json, &Path) -> Result<Topology, Problems> + Send + Sync;

/// The topology file that an engine is started with.
#[derive(Clone)]
pub struct RunFile {
    /// The file's path, or `-` for standard input.
    pub path: PathBuf,
    /// Whether to delete the saved resources that the file does not have.
    pub prune: bool,
    /// This is usually a call of [`Topology::read`].
    pub interpret: Arc<Interpret>,
}

/// A file, less its entries that have mistakes.
pub(super) struct Loaded {
    pub(super) key: String,
    pub(super) topology: Topology,
    pub(super) source: Arc<Source>,
    /// The mistakes, each with its line.
    pub(super) mistakes: Option<String>,
    /// The resources that were left out for their mistakes.
    pub(super) faulty: BTreeSet<Id>,
    /// Whether a resource that the file lacks is meant to be absent from it.
    pub(super) is_complete: bool,
    metadata: Option<Metadata>,
}

impl RunFile {
    /// Reads the whole file, and fails for any mistake.
    pub fn load(&self) -> Result<TopologyFile, FileError> {
        TopologyFile::load(&self.path, self.prune, &*self.interpret)
    }

    /// Whether reading the file again could give more. A pipe is read once.
    pub(super) fn can_be_reread(&self) -> bool {
        self.path != Path::new("-") && !self.path.starts_with("/dev/fd")
    }

    pub(super) fn load_sound_part(
        &self,
        registry: &Registry,
        key: String,
    ) -> Result<Loaded, FileError> {
        let (mut problems, mut is_blank) = (Vec::new(), false);
        let TopologyFile { topology, source, .. } =
            TopologyFile::load(&self.path, self.prune, |json, folder| {
                is_blank = json.as_object().is_some_and(|top| top.is_empty());
                let mut json = json.clone();
                loop {
                    let found = match (self.interpret)(&json, folder) {
                        Ok(topology) => return Ok(topology),
                        Err(found) => Vec::from_iter(found),
                    };
                    let removed = found.iter().filter(|it| remove_entry(&mut json, it)).count();
                    problems.extend(found);
                    if removed == 0 {
                        return Err(problems.drain(..).collect());
                    }
                }
            })?;
        let id = |problem: &Problem| match problem.place.as_slice() {
            [section, name, ..] => Some(registry.section(section).ok()?.id(&Name::new(name).ok()?)),
            _ => None,
        };
        let faulty = problems.iter().filter_map(id).collect();
        // With `prune`, the file may rely on nothing that was saved.
        if self.prune && problems.is_empty() {
            problems.extend(rules::check(registry, &topology).err().into_iter().flatten());
        }
        let is_sound = problems.is_empty();
        let mistakes =
            (!is_sound).then(|| source.locate(problems.into_iter().collect()).to_string());
        let metadata = Path::new(&key).metadata().ok().filter(|it| key != "-" && it.is_file());
        let (source, is_complete) = (Arc::new(source), is_sound && !is_blank);
        Ok(Loaded { key, topology, source, mistakes, faulty, is_complete, metadata })
    }
}

/// Removes the resource or the top-level key that has `problem`. Returns whether there was one.
fn remove_entry(json: &mut Json, problem: &Problem) -> bool {
    let (table, key) = match problem.place.as_slice() {
        [key, ..] if key == "version" => return false,
        [section, name, ..] if json[section].is_object() => (&mut json[section], name),
        [key, ..] => (json, key),
        [] => return false,
    };
    table.as_object_mut().is_some_and(|table| table.shift_remove(key).is_some())
}

impl Loaded {
    /// Whether the file is known to be unchanged since `other` was last written.
    pub(super) fn is_older_than(&self, other: &Path) -> bool {
        self.metadata.as_ref().zip(other.metadata().ok()).is_some_and(|(file, other)| {
            (file.ctime(), file.ctime_nsec()) < (other.mtime(), other.mtime_nsec())
        })
    }
}
