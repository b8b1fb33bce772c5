//! What Linux says of the machine and of this process.

use std::fs;
use std::path::PathBuf;

use rustix::fs::{Access, access};
use rustix::io::Errno;

/// Numbers from `<linux/capability.h>`.
#[derive(Clone, Copy)]
pub(super) enum Capability {
    NetAdmin = 12,
    NetRaw = 13,
    IpcLock = 14,
    SysAdmin = 21,
    Bpf = 39,
}

/// `/proc`, `/sys` and `/dev`. What cannot be read counts as absent.
pub(super) struct Host {
    root: PathBuf,
}

impl Host {
    pub(super) fn this() -> Self {
        Self { root: "/".into() }
    }

    /// A host that has only these files.
    #[cfg(test)]
    pub(super) fn with<T>(files: &[(&str, &str)], check: impl FnOnce(&Self) -> T) -> T {
        let dir = tempfile::tempdir().unwrap();
        let host = Self { root: dir.path().to_owned() };
        for (path, contents) in files {
            fs::create_dir_all(host.path(path).parent().unwrap()).unwrap();
            fs::write(host.path(path), contents).unwrap();
        }
        check(&host)
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub(super) fn read(&self, path: &str) -> Option<String> {
        Some(fs::read_to_string(self.path(path)).ok()?.trim().to_owned())
    }

    /// The rest of the line that starts with `key`.
    pub(super) fn field(&self, path: &str, key: &str) -> Option<String> {
        Some(self.read(path)?.lines().find_map(|line| line.strip_prefix(key))?.trim().to_owned())
    }

    /// The names in a folder, sorted.
    pub(super) fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        names
    }

    /// Whether a device could be opened. The check does not open it, as that can load a module.
    pub(super) fn may_open(&self, device: &str) -> Result<(), Errno> {
        access(self.path(device), Access::READ_OK | Access::WRITE_OK)
    }

    pub(super) fn has(&self, capability: Capability) -> bool {
        let mask = self.field("/proc/self/status", "CapEff:");
        let mask = mask.and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        mask.is_some_and(|mask| mask >> capability as u32 & 1 == 1)
    }

    /// The soft and the hard value of a line of `/proc/self/limits`.
    pub(super) fn limit(&self, name: &str) -> Option<[u64; 2]> {
        let line = self.field("/proc/self/limits", name)?;
        let mut values = line.split_whitespace().map(|word| word.parse().unwrap_or(u64::MAX));
        Some([values.next()?, values.next()?])
    }
}
