//! How much memory this process may take. Linux would rather kill it than refuse it any.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

/// The names that one version of cgroups has for a group's limit and for what it cannot reclaim.
struct Version {
    mount: &'static str,
    limit: &'static str,
    /// The rest of what a group uses is mostly cache, which gives way.
    held: [&'static str; 2],
}

const V1: Version = Version {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    held: ["total_rss ", "total_shmem "],
};
const V2: Version =
    Version { mount: "sys/fs/cgroup", limit: "memory.max", held: ["anon ", "shmem "] };

/// A bound on the process's memory. It displays as the name of what sets it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemoryLimit {
    /// The most memory, swap aside.
    pub bytes: u64,
    /// The folder of the cgroup that sets the bound, or `None` if the host's memory does.
    pub cgroup: Option<PathBuf>,
    available: u64,
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.cgroup {
            Some(folder) => write!(f, "the cgroup {folder:?}"),
            None => f.write_str("the host"),
        }
    }
}

/// Reads the memory of the host, and the limits of the process's cgroup and of its ancestors.
#[derive(Debug)]
pub struct HostMemory {
    /// Where `proc` and `sys` are.
    root: PathBuf,
}

impl Default for HostMemory {
    fn default() -> Self {
        Self { root: "/".into() }
    }
}

impl HostMemory {
    /// The tightest limit, if the system shows any.
    pub fn limit(&self) -> io::Result<Option<MemoryLimit>> {
        Ok(self.limits()?.into_iter().min_by_key(|limit| limit.bytes))
    }

    /// The bytes that can be taken now, if that is known.
    pub fn available(&self) -> Option<u64> {
        self.limits().ok()?.into_iter().map(|limit| limit.available).min()
    }

    fn limits(&self) -> io::Result<Vec<MemoryLimit>> {
        let meminfo = read(&self.root.join("proc/meminfo"))?;
        let kib = |name| field(&meminfo, name).map(|kib| kib.saturating_mul(1024));
        let mut limits = Vec::from_iter(kib("MemTotal:").map(|bytes| MemoryLimit {
            bytes,
            cgroup: None,
            available: kib("MemAvailable:").unwrap_or(bytes),
        }));
        for line in read(&self.root.join("proc/self/cgroup"))?.lines() {
            let (version, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                ["0", "", own] => (V2, own),
                [_, names, own] if names.split(',').any(|name| name == "memory") => (V1, own),
                _ => continue,
            };
            // A container may have its own group mounted as the root, which is the last ancestor.
            for group in Path::new(own.trim_start_matches('/')).ancestors() {
                limits.extend(version.limit_of(self.root.join(version.mount).join(group))?);
            }
        }
        // Of two equal limits, the outer group is the one that sets it.
        limits.reverse();
        Ok(limits)
    }
}

impl Version {
    fn limit_of(&self, folder: PathBuf) -> io::Result<Option<MemoryLimit>> {
        let Ok(own) = read(&folder.join(self.limit))?.trim().parse::<u64>() else {
            return Ok(None);
        };
        let stat = read(&folder.join("memory.stat"))?;
        // Version 1 also shows the limits of ancestors that a container hides.
        let bytes = own.min(field(&stat, "hierarchical_memory_limit ").unwrap_or(own));
        let held = self.held.into_iter().filter_map(|name| field(&stat, name));
        let available = held.fold(bytes, u64::saturating_sub);
        Ok(Some(MemoryLimit { bytes, cgroup: Some(folder), available }))
    }
}

/// A file that is absent or forbidden reads as empty. A lack of descriptors must not hide a limit.
fn read(path: &Path) -> io::Result<String> {
    fs::read_to_string(path).or_else(|error| match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM) => Err(error),
        _ => Ok(String::new()),
    })
}

/// The number on the line that starts with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes a file under `root`, and returns the limit and the available memory in KiB.
    fn after(root: &Path, path: &str, text: &str) -> Option<(u64, u64)> {
        let (path, memory) = (root.join(path), HostMemory { root: root.into() });
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        Some((memory.limit().unwrap()?.bytes >> 10, memory.available()? >> 10))
    }

    #[test]
    fn the_tightest_of_the_host_and_the_cgroups_counts() {
        let root = tempfile::tempdir().unwrap();
        let after = |path, text| after(root.path(), path, text);
        assert_eq!(after("proc/self/cgroup", "1:cpu:/\n0::/vms/disks\n"), None);
        let meminfo = "MemTotal: 9900 kB\nMemFree: 1 kB\nMemAvailable:   9000 kB\n";
        assert_eq!(after("proc/meminfo", meminfo), Some((9900, 9000)));
        assert_eq!(after("sys/fs/cgroup/vms/disks/memory.max", "max\n"), Some((9900, 9000)));
        assert_eq!(after("sys/fs/cgroup/vms/memory.max", "1024000\n"), Some((1000, 1000)));
        let stat = "anon 102400\nfile 900000\nshmem 2048\nanon_thp 4096\n";
        assert_eq!(after("sys/fs/cgroup/vms/memory.stat", stat), Some((1000, 898)));
        // A container sees its own cgroup as the root.
        assert_eq!(after("sys/fs/cgroup/memory.max", "4096\n"), Some((4, 4)));
    }

    #[test]
    fn version_1_counts_with_the_ancestors_that_a_container_hides() {
        let root = tempfile::tempdir().unwrap();
        let after = |path: &str, text| after(root.path(), path, text);
        after("proc/self/cgroup", "4:hugetlb,memory:/vms/a:b\n0::/\n");
        let file = |name| format!("sys/fs/cgroup/memory/{name}");
        assert_eq!(after(&file("vms/a:b/memory.limit_in_bytes"), "8192\n"), Some((8, 8)));
        assert_eq!(after(&file("vms/memory.limit_in_bytes"), "6144\n"), Some((6, 6)));
        let stat = "rss 0\nhierarchical_memory_limit 4096\ntotal_rss 1024\ntotal_rss_huge 0\n";
        assert_eq!(after(&file("vms/memory.stat"), stat), Some((4, 3)));
    }
}
