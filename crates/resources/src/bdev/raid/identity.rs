//! Which array a name stands for, kept in the state directory.
//!
//! Device names can change places across a reboot. Without this, a disk would then be served from
//! whatever array of the same shape its members' paths lead to.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::Context;
use engine::topology::Problem;

/// One array's file, and what it held before the array started.
pub(super) struct Identity {
    path: PathBuf,
    before: Option<u128>,
}

impl Identity {
    pub(super) fn load(cx: &Context) -> Result<Self, Problem> {
        let path = cx.state_dir.join(format!("raid-{}.id", cx.id.name.abbreviated(64)));
        let parse = |text: String| u128::from_str_radix(text.trim(), 16).map_err(io::Error::other);
        // An array whose guests are waiting must not depend on the state directory.
        let inherited = cx.handover.as_ref().and_then(|state| state.facts["id"].as_str());
        let text = inherited.map_or_else(|| fs::read_to_string(&path), |id| Ok(id.to_owned()));
        let before = match text.and_then(parse) {
            Ok(id) => Some(id),
            Err(error) if error.kind() == io::ErrorKind::NotFound || !cx.options.is_known => None,
            Err(error) => {
                let remedy = "check that the members are the right ones, then remove that file";
                return Err(Problem::new(format_args!("cannot read {path:?}: {error}"), remedy));
            }
        };
        Ok(Self { path, before })
    }

    /// The state from which [`load`](Self::load) takes `id` in an upgrade.
    pub(super) fn to_handover(id: u128) -> engine::HandoverState {
        serde_json::json!({ "id": format!("{id:032x}") }).into()
    }

    /// A file may outlive its array, so it counts only for one that was declared before.
    pub(super) fn expected(&self, cx: &Context) -> Option<u128> {
        self.before.filter(|_| cx.options.is_known)
    }

    /// Where replicas note whether this host's are current.
    pub(super) fn witness(&self) -> PathBuf {
        self.path.with_extension("witness")
    }

    pub(super) fn save(&self, id: u128) -> Result<(), Problem> {
        if self.before == Some(id) { Ok(()) } else { self.write(id) }
    }

    /// Takes back a [`save`](Self::save) of `id`.
    pub(super) fn restore(&self, id: u128) -> Result<(), Problem> {
        self.before.filter(|&before| before != id).map_or(Ok(()), |before| self.write(before))
    }

    fn write(&self, id: u128) -> Result<(), Problem> {
        replace(&self.path, &format!("{id:032x}\n")).map_err(|error| {
            let cause = format!("cannot write {:?}: {error}", self.path);
            Problem::new(cause, "check the state directory's permissions and free space")
        })
    }
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let staged = path.with_extension("new");
    let mut file = File::create(&staged)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(staged, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
