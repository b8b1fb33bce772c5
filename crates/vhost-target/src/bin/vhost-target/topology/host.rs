//! Whether a topology can be served on this host. Metadata is read, and nothing is opened.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use bdev::Info;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};

use super::{Id, Problem, Problems, Topology};
use crate::resources::{Intent, Survey};

/// What a path leads to, whichever links or spelling lead there.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Identity {
    BlockDevice(u64),
    Inode(u64, u64),
    Absent(PathBuf),
}

impl Identity {
    pub(crate) fn of(path: &Path) -> Self {
        match fs::metadata(path) {
            Ok(file) if file.file_type().is_block_device() => Self::BlockDevice(file.rdev()),
            Ok(file) => Self::Inode(file.dev(), file.ino()),
            Err(_) => {
                let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
                let resolved = folder.zip(path.file_name()).map(|(folder, name)| folder.join(name));
                Self::Absent(resolved.unwrap_or_else(|| path.to_owned()))
            }
        }
    }
}

/// How one resource enters a [`survey`].
pub(crate) enum Standing {
    /// It stays as it is. A bdev that is open has this shape.
    Settled(Option<Info>),
    /// It is about to be made, or changed from the shape that it is `running` with.
    Pending { intent: Intent, running: Option<Info> },
}

/// Finds what would keep the pending resources from starting.
pub(crate) fn survey(
    topology: &Topology,
    standing: impl Fn(&Id) -> Standing,
) -> Result<(), Problems> {
    let mut problems = Problems::default();
    let mut shapes: BTreeMap<&Id, Info> = BTreeMap::new();
    for (id, resource) in topology.bottom_up() {
        let shape = match standing(id) {
            Standing::Settled(shape) => Ok(shape),
            Standing::Pending { intent, running } => {
                let bases = resource.uses().iter().map(|u| shapes.get(&u.base).copied()).collect();
                let socket = resource.socket().map_or(Ok(()), |socket| socket.survey());
                socket.and_then(|()| resource.survey(&Survey { bases, intent, running }))
            }
        };
        let shape = problems.note(shape.map_err(|problem| problem.of(id))).flatten();
        shapes.extend(shape.map(|shape| (id, shape)));
    }
    problems
        .extend(contested_paths(topology, |id| matches!(standing(id), Standing::Pending { .. })));
    problems.or(())
}

/// What `check` and changes warn of, for those of `ids` that are in `topology`.
pub(crate) fn cautions<'a>(topology: &Topology, ids: impl Iterator<Item = &'a Id>) -> Problems {
    let found = ids.filter_map(|id| Some((id, topology.resources.get(id)?.cautions())));
    found.flat_map(|(id, cautions)| cautions.into_iter().map(|caution| caution.of(id))).collect()
}

/// Why this user may not use `path` so. Any less certain answer, such as a sandbox's refusal of the
/// question itself, is left for the real attempt to confirm.
pub(crate) fn denial(path: &Path, wanted: AccessFlags) -> Option<&'static str> {
    let errno = faccessat(AT_FDCWD, path, wanted, AtFlags::AT_EACCESS).err()?;
    matches!(errno, Errno::EACCES | Errno::EROFS).then(|| errno.desc())
}

/// Checks that there is a folder for `path` to be made in.
pub(crate) fn check_folder(path: &Path) -> Result<(), Problem> {
    let folder = path.parent().unwrap_or(path);
    let cause = match fs::metadata(folder) {
        Ok(found) if found.is_dir() => {
            return denial(folder, AccessFlags::W_OK | AccessFlags::X_OK).map_or(Ok(()), |why| {
                let cause = format!("cannot create files in {folder:?}: {why}");
                Err(Problem::new(
                    cause,
                    "let the daemon's user write there, or choose another path",
                ))
            });
        }
        Ok(_) => "it is not a folder".to_owned(),
        Err(error) => error.to_string(),
    };
    let cause = format!("cannot use the folder {folder:?}: {cause}");
    Err(Problem::new(cause, "create it, or correct the path"))
}

/// A symbolic link is no socket, whatever it points to.
pub(crate) fn check_socket_or_absent(path: &Path) -> Result<(), Problem> {
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => Err(Problem::new(
            format_args!("{path:?} exists and is not a socket"),
            "move it away, or choose another path",
        )),
        _ => Ok(()),
    }
}

/// Blames only pending resources, so that an old clash cannot block an unrelated change.
fn contested_paths(topology: &Topology, is_pending: impl Fn(&Id) -> bool) -> Problems {
    let (pending, settled): (Vec<_>, Vec<_>) =
        topology.resources.iter().partition(|(id, _)| is_pending(id));
    let mut problems = Problems::default();
    if pending.is_empty() {
        return problems;
    }
    let mut holders = BTreeMap::new();
    for (id, resource) in settled.into_iter().chain(pending) {
        let Some(claim) = resource.claim() else { continue };
        let (holder, shared) =
            *holders.entry(Identity::of(claim.path)).or_insert((id, claim.shared));
        if holder != id && !(shared && claim.shared) && is_pending(id) {
            let cause = format!("{:?} is already used by {holder}", claim.path);
            let remedy = format!("give each its own {}", claim.key);
            problems.push(Problem::new(cause, remedy).under(claim.key).of(id));
        }
    }
    problems
}
