//! A note that a file was cut short while it was served. If it has grown back, its length does not
//! tell the next daemon so.
//!
//! The note holds only until the file changes again, as when the operator restores it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bdev::File;

use super::pin::adoptable;
use crate::Context;
use engine::topology::Problem;

fn stamp(path: &Path) -> Option<String> {
    let found = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    Some(format!("{}:{}.{:09}\n", found.ino(), found.mtime(), found.mtime_nsec()))
}

/// Refuses `file` if there is such a note, and has it leave one when it is cut short.
pub(super) fn check_and_watch(file: &File, path: &Path, cx: &Context) -> Result<(), Problem> {
    let note = cx.state_dir.join(format!("file-{}.cut", cx.id.name.abbreviated(64)));
    if cx.handover.is_none() {
        let is_noted = fs::read_to_string(&note).is_ok_and(|noted| Some(noted) == stamp(path));
        if is_noted && cx.options.is_known && !cx.options.adopt && !cx.options.is_rebuilt_above {
            let cause = "was cut short or copied over while it was served";
            return Err(adoptable(path, cause, "put the right file back", cx.id));
        }
        // A note that stays is of a file that has changed since, or only asks for `--adopt` again.
        let _ = fs::remove_file(&note);
    }
    let (id, path) = (cx.id.clone(), path.to_owned());
    file.on_cut_short(move || {
        tracing::error!("{id}: {path:?} was cut short, so every request fails");
        if let Some(Err(cause)) = stamp(&path).map(|stamp| fs::write(&note, stamp)) {
            tracing::error!("a restart may hide that: {note:?}: {cause}");
        }
    });
    Ok(())
}
