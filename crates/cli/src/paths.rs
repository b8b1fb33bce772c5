//! Where the control socket and the state go when no flag says.

use std::env;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;
use uzers::os::unix::UserExt;

const APP: &str = "vhost-target";
pub(super) const CONTROL: &str = "control.sock";

#[derive(Debug, thiserror::Error)]
pub(crate) enum FolderError {
    #[error("cannot create {0:?}: {1}; give --control and --state-dir")]
    Create(PathBuf, io::Error),
    #[error("{0:?} is not a folder of yours alone; remove it, or give --control and --state-dir")]
    NotPrivate(PathBuf),
}

/// A default folder.
#[derive(Debug, PartialEq)]
pub(crate) enum Folder {
    /// Root's folder. Others may look inside, so that a socket's own group and mode decide.
    System(PathBuf),
    /// A folder inside one that the user owns.
    Own(PathBuf),
    /// A folder in a place where anyone may have made it first.
    Contested(PathBuf),
}

/// The user's folders. A folder that belongs to someone else, as after `su`, counts as absent.
#[derive(Default)]
pub(crate) struct Defaults {
    uid: u32,
    runtime: Option<PathBuf>,
    state: Option<PathBuf>,
    home: Option<PathBuf>,
}

impl Defaults {
    pub(crate) fn of_this_user() -> Self {
        let uid = geteuid();
        // A folder that does not exist yet is ours once we have made it.
        let is_ours = |path: &PathBuf| {
            let nearest = path.ancestors().find_map(|folder| fs::metadata(folder).ok());
            let may_make = |folder: &fs::Metadata| !path.exists() && folder.mode() & 0o002 != 0;
            path.is_absolute() && nearest.is_some_and(|f| f.uid() == uid.as_raw() || may_make(&f))
        };
        let variable = |name| env::var_os(name).map(PathBuf::from).filter(is_ours);
        let from_passwd =
            || Some(uzers::get_user_by_uid(uid.as_raw())?.home_dir().to_owned()).filter(is_ours);
        Self {
            uid: uid.as_raw(),
            runtime: variable("XDG_RUNTIME_DIR"),
            state: variable("XDG_STATE_HOME"),
            home: variable("HOME").or_else(from_passwd),
        }
    }

    pub(super) fn runtime(&self) -> Folder {
        match &self.runtime {
            _ if self.uid == 0 => Folder::System(Path::new("/run").join(APP)),
            Some(runtime) => Folder::Own(runtime.join(APP)),
            None => Folder::Contested(format!("/tmp/{APP}-{}", self.uid).into()),
        }
    }

    pub(crate) fn state(&self) -> Folder {
        match (&self.state, &self.home) {
            _ if self.uid == 0 => Folder::System(Path::new("/var/lib").join(APP)),
            (Some(state), _) => Folder::Own(state.join(APP)),
            (None, Some(home)) => Folder::Own(home.join(".local/state").join(APP)),
            (None, None) => Folder::Contested(format!("/var/tmp/{APP}-{}", self.uid).into()),
        }
    }
}

impl Folder {
    /// The path, unless someone else could have planted a socket or a topology there.
    pub(crate) fn trusted(self) -> Result<PathBuf, FolderError> {
        let is_private = |found: fs::Metadata| {
            found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0
        };
        match self {
            Self::Contested(path) if !fs::symlink_metadata(&path).map_or(true, is_private) => {
                Err(FolderError::NotPrivate(path))
            }
            Self::System(path) | Self::Own(path) | Self::Contested(path) => Ok(path),
        }
    }

    pub(super) fn create(self) -> Result<PathBuf, FolderError> {
        let (path, mode) = match &self {
            Self::System(path) => (path, 0o755),
            Self::Own(path) | Self::Contested(path) => (path, 0o700),
        };
        let made = DirBuilder::new().recursive(true).mode(mode).create(path);
        made.map_err(|error| FolderError::Create(path.clone(), error))?;
        self.trusted()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn with_everything(uid: u32) -> Defaults {
        let [runtime, state, home] = ["/r", "/s", "/h"].map(|path| Some(path.into()));
        Defaults { uid, runtime, state, home }
    }

    #[test]
    fn root_gets_the_system_folders_whatever_its_environment() {
        assert_eq!(with_everything(0).runtime(), Folder::System("/run/vhost-target".into()));
        assert_eq!(with_everything(0).state(), Folder::System("/var/lib/vhost-target".into()));
    }

    #[test]
    fn a_user_gets_xdg_folders_then_home_then_a_temporary_one() {
        let user = with_everything(7);
        assert_eq!(user.runtime(), Folder::Own("/r/vhost-target".into()));
        assert_eq!(user.state(), Folder::Own("/s/vhost-target".into()));
        let user = Defaults { state: None, ..user };
        assert_eq!(user.state(), Folder::Own("/h/.local/state/vhost-target".into()));
        let user = Defaults { uid: 7, ..Defaults::default() };
        assert_eq!(user.runtime(), Folder::Contested("/tmp/vhost-target-7".into()));
        assert_eq!(user.state(), Folder::Contested("/var/tmp/vhost-target-7".into()));
    }

    #[test]
    fn a_contested_folder_is_refused_if_it_is_a_link_or_open_to_others() {
        let dir = tempfile::tempdir().unwrap();
        let ours = Folder::Contested(dir.path().join("ours")).create().unwrap();
        symlink(&ours, dir.path().join("link")).unwrap();
        assert!(Folder::Contested(dir.path().join("link")).create().is_err());
        fs::set_permissions(&ours, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(Folder::Contested(ours).trusted().is_err());
    }
}
