//! Whether a topology can be served on this host. Metadata is read, and nothing is opened.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use bdev::Info;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

use super::{Id, Problem, Problems, Resource, Topology};
use crate::resource::{PreflightInput, StartOptions};

/// What a path leads to, whichever links or spelling lead there.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Identity {
    /// A block device, by its number.
    BlockDevice(u64),
    /// Any other file, by its filesystem and inode.
    Inode(u64, u64),
    /// A path with no file, with the links in its folder resolved.
    Absent(PathBuf),
}

impl Identity {
    /// Looks at `path`, which may hang with its filesystem.
    pub fn of(path: &Path) -> Self {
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

/// How one resource enters a [`preflight`].
pub(crate) enum PlannedState {
    /// The resource stays as it is. A bdev that is open has this shape.
    Settled(Option<Info>),
    /// The resource is about to be made, or changed from the shape that it is `running` with.
    Pending { options: StartOptions, running: Option<Info> },
}

/// Finds what would keep `topology` from starting, if none of it ran.
pub fn check(topology: &Topology) -> Result<(), Problems> {
    let options = StartOptions { may_create: true, ..StartOptions::default() };
    let mut problems = Problems::default();
    problems.note(preflight(topology, |_| PlannedState::Pending { options, running: None }));
    problems.extend(contested_paths(std::iter::empty(), topology.resources.iter()));
    problems.or(())
}

/// Finds what would keep the pending resources from starting.
pub(crate) fn preflight(
    topology: &Topology,
    state_of: impl Fn(&Id) -> PlannedState,
) -> Result<(), Problems> {
    let mut problems = Problems::default();
    let mut shapes: BTreeMap<&Id, Info> = BTreeMap::new();
    for (id, resource) in topology.bottom_up() {
        let shape = match state_of(id) {
            PlannedState::Settled(shape) => Ok(shape),
            PlannedState::Pending { options, running } => {
                let bases = resource.uses().iter().map(|u| shapes.get(&u.base).copied()).collect();
                let socket = resource.socket().map_or(Ok(()), |socket| socket.preflight());
                socket
                    .and_then(|()| resource.preflight(&PreflightInput { bases, options, running }))
            }
        };
        let shape = problems.note(shape.map_err(|problem| problem.of(id))).flatten();
        shapes.extend(shape.map(|shape| (id, shape)));
    }
    problems.or(())
}

/// The warnings of those of `ids` that are in `topology`.
pub fn warnings<'a>(topology: &Topology, ids: impl Iterator<Item = &'a Id>) -> Problems {
    let found = ids.filter_map(|id| Some((id, topology.resources.get(id)?.warnings())));
    found.flat_map(|(id, warnings)| warnings.into_iter().map(|warning| warning.of(id))).collect()
}

/// Why this user may not use `path` so. Any less certain answer, such as a sandbox's refusal of the
/// question itself, is left for the real attempt to confirm.
pub fn denial(path: &Path, wanted: Access) -> Option<&'static str> {
    match accessat(CWD, path, wanted, AtFlags::EACCESS).err()? {
        Errno::ACCESS => Some("Permission denied"),
        Errno::ROFS => Some("Read-only file system"),
        _ => None,
    }
}

/// Checks that there is a folder for `path` to be made in.
pub fn check_folder(path: &Path) -> Result<(), Problem> {
    let folder = path.parent().unwrap_or(path);
    let cause = match fs::metadata(folder) {
        Ok(found) if found.is_dir() => {
            return denial(folder, Access::WRITE_OK | Access::EXEC_OK).map_or(Ok(()), |why| {
                let cause = format!("cannot create files in {folder:?}: {why}");
                Err(Problem::new(
                    cause,
                    "let the daemon's user write there, or choose another path",
                )
                .passing())
            });
        }
        Ok(_) => "it is not a folder".to_owned(),
        Err(error) => error.to_string(),
    };
    let cause = format!("cannot use the folder {folder:?}: {cause}");
    Err(Problem::new(cause, "create it, or correct the path").passing())
}

/// A symbolic link is no socket, whatever it points to.
pub fn check_socket_or_absent(path: &Path) -> Result<(), Problem> {
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => Err(Problem::new(
            format_args!("{path:?} exists and is not a socket"),
            "move it away, or choose another path",
        )),
        _ => Ok(()),
    }
}

/// Finds the paths that two resources claim. Only the `pending` ones are blamed, so that an old clash
/// cannot block an unrelated change.
pub(crate) fn contested_paths<'a>(
    settled: impl Iterator<Item = (&'a Id, &'a Resource)>,
    pending: impl Iterator<Item = (&'a Id, &'a Resource)>,
) -> Problems {
    let mut problems = Problems::default();
    let mut holders = BTreeMap::new();
    for (is_pending, (id, resource)) in
        settled.map(|it| (false, it)).chain(pending.map(|it| (true, it)))
    {
        let Some(claim) = resource.claim() else { continue };
        let (holder, shared) =
            *holders.entry(Identity::of(claim.path)).or_insert((id, claim.shared));
        if holder != id && !(shared && claim.shared) && is_pending {
            let cause = format!("{:?} is already used by {holder}", claim.path);
            let remedy = format!("give each its own {}", claim.key);
            problems.push(Problem::new(cause, remedy).under(claim.key).of(id));
        }
    }
    problems
}
