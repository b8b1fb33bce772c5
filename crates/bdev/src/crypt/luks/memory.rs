//! How much memory Argon2 may take. Linux would rather kill the process than refuse it any.

use std::fs;
use std::path::Path;

/// The least that the host and each cgroup (version 2) above us has to spare, if any says.
/// `root` is where `proc` and `sys` are.
pub(super) fn available_kib(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let host = field(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let cgroups = read(&root.join("proc/self/cgroup"));
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let spare = Path::new(own).ancestors().filter_map(|group| {
        let folder = root.join("sys/fs/cgroup").join(group);
        let limit: u64 = read(&folder.join("memory.max")).trim().parse().ok()?;
        // The rest of what it uses is mostly cache, which gives way.
        let stat = read(&folder.join("memory.stat"));
        let held = ["anon ", "shmem "].into_iter().filter_map(|name| field(&stat, name));
        Some(held.fold(limit, u64::saturating_sub) >> 10)
    });
    spare.chain(host).min()
}

/// The number on the line that starts with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_host_and_the_cgroups_counts() {
        let root = tempfile::tempdir().unwrap();
        let after = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            available_kib(root.path())
        };
        assert_eq!(after("proc/self/cgroup", "1:cpu:/\n0::/vms/disks\n"), None);
        assert_eq!(after("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   9000 kB\n"), Some(9000));
        assert_eq!(after("sys/fs/cgroup/vms/disks/memory.max", "max\n"), Some(9000));
        assert_eq!(after("sys/fs/cgroup/vms/memory.max", "1024000\n"), Some(1000));
        let stat = "anon 102400\nfile 900000\nshmem 2048\nanon_thp 4096\n";
        assert_eq!(after("sys/fs/cgroup/vms/memory.stat", stat), Some(898));
        // A container sees its own cgroup as the root.
        assert_eq!(after("sys/fs/cgroup/memory.max", "4096\n"), Some(4));
    }
}
