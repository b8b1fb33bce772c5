//! Which array a name stands for, kept in the state directory.
//!
//! Device names can change places across a reboot. Without the file, a disk would then be served from
//! whatever array of the same shape its members' paths lead to.

use std::path::PathBuf;
use std::{fs, io};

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

    /// The id that the array must have. A file may outlive its array, so it counts only for
    /// an array that was declared before.
    pub(super) fn expected(&self, cx: &Context) -> Option<u128> {
        self.before.filter(|_| cx.options.is_known)
    }

    /// The file in which an array records that this host's replicas are current.
    pub(super) fn last_primary_file(&self) -> PathBuf {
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
        let text = format!("{id:032x}\n");
        durable_file::replace(&self.path, text.as_bytes()).map_err(|error| {
            Problem::new(error, "check the state directory's permissions and free space")
        })
    }
}
