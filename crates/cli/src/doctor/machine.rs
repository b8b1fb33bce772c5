//! Checks of the kernel and the hardware.

use control_api::text::list;
use executor::{Executor, PollMode};
use mbuf_crypto::{Cpu, Feature};

use super::Level::{Note, Warn};
use super::{Host, Verdict};

const NODES: &str = "/sys/devices/system/node";
const HUGE_PAGES: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

/// Checks io_uring by making a ring, as a core does when it starts.
pub(super) fn try_io_uring() -> Result<(), String> {
    let executor = Executor::new(PollMode::Adaptive).map_err(|error| error.to_string())?;
    executor.local().handle().io_uring_error().map_or(Ok(()), |error| Err(error.to_string()))
}

pub(super) fn io_uring(host: &Host, attempt: Result<(), String>) -> Verdict {
    let release = host.read("/proc/sys/kernel/osrelease").unwrap_or_default();
    let Err(cause) = attempt else { return Verdict::ok(format!("works, on Linux {release}")) };
    let is_filtered = host.field("/proc/self/status", "Seccomp:").is_some_and(|mode| mode != "0");
    let remedy = match host.read("/proc/sys/kernel/io_uring_disabled").as_deref() {
        Some("1") => {
            "join the group in kernel.io_uring_group, or run `sysctl kernel.io_uring_disabled=0`"
        }
        Some("2") => "run `sysctl kernel.io_uring_disabled=0`",
        _ if is_filtered => {
            "allow io_uring_setup, io_uring_enter and io_uring_register in the seccomp profile of \
             this container or service"
        }
        _ => "use Linux 5.11 or later, built with CONFIG_IO_URING",
    };
    Warn.verdict(format!("{cause}, so files are served by slower helper threads"), remedy)
}

pub(super) fn features(cpu: Cpu) -> Verdict {
    let all = [
        (Feature::AesNi, "AES-NI", true),
        (Feature::Avx2, "AVX2", true),
        (Feature::ShaNi, "SHA", false),
        (Feature::Vaes, "VAES", false),
        (Feature::Vpclmulqdq, "VPCLMULQDQ", false),
        (Feature::Avx512, "AVX-512", false),
    ];
    let missing = all.iter().filter(|&&(feature, _, matters)| matters && !cpu.has(feature));
    let missing = list(missing.map(|(_, name, _)| name));
    if missing.is_empty() {
        return Verdict::ok(list(all.iter().filter(|it| cpu.has(it.0)).map(|(_, name, _)| name)));
    }
    Note.verdict(
        format!("no {missing}, so encryption and parity are slower"),
        "turn them on in the firmware; if this host is itself a VM, give it `-cpu host`",
    )
}

pub(super) fn cpu_time(host: &Host) -> Verdict {
    let cpus = host.field("/proc/self/status", "Cpus_allowed_list:").unwrap_or_default();
    let group = host.field("/proc/self/cgroup", "0::").unwrap_or_default();
    let quota = |group: &std::path::Path| {
        let limit = host.read(&format!("/sys/fs/cgroup{}/cpu.max", group.display()))?;
        let (quota, period) = limit.split_once(' ')?;
        Some(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?)
    };
    match std::path::Path::new(&group).ancestors().filter_map(quota).min_by(f64::total_cmp) {
        Some(quota) => Warn.verdict(
            format!("a quota of {quota:.1} CPUs can pause a core, and all of its guests' I/O"),
            "limit the daemon by a cpuset (AllowedCPUs=, --cpuset-cpus) and not by a quota",
        ),
        None if cpus.parse::<usize>().is_ok() => Note.verdict(
            format!("only CPU {cpus} is allowed, which a busy core leaves to nothing else"),
            "run guests on other CPUs, or widen the affinity with taskset",
        ),
        None => Verdict::ok(format!("CPUs {cpus}, with no quota")),
    }
}

pub(super) fn huge_pages(host: &Host) -> Verdict {
    match host.read(HUGE_PAGES) {
        Some(modes) if !modes.contains("[never]") => {
            Verdict::ok("transparent ones are on; none need be reserved")
        }
        _ => Note.verdict(
            "transparent ones are off, so RAM disks are slower",
            format!("write madvise to {HUGE_PAGES}"),
        ),
    }
}

pub(super) fn numa(host: &Host) -> Verdict {
    let nodes: Vec<_> = (host.names(NODES).into_iter())
        .filter_map(|node| Some((host.read(&format!("{NODES}/{node}/cpulist"))?, node)))
        .filter(|(cpus, _)| !cpus.is_empty())
        .map(|(cpus, node)| format!("{node} has CPUs {cpus}"))
        .collect();
    if nodes.len() < 2 {
        return Verdict::ok("one node");
    }
    let (found, advice) = (nodes.join("; "), "list in `cores` a CPU of each node that has guests");
    if host.read("/proc/sys/kernel/numa_balancing").is_some_and(|mode| mode != "0") {
        let found = format!("{found}; automatic balancing makes polling cores take page faults");
        return Warn.verdict(found, format!("run `sysctl kernel.numa_balancing=0`, and {advice}"));
    }
    Note.verdict(format!("{found}; by default one core serves them all"), advice)
}

pub(super) fn iommu(host: &Host) -> Verdict {
    let has_vfs = |nic: &String| {
        let most = host.read(&format!("/sys/class/net/{nic}/device/sriov_totalvfs"));
        most.is_some_and(|most| most != "0")
    };
    let nics = list(host.names("/sys/class/net").into_iter().filter(has_vfs));
    let remedy = match host.field("/proc/cpuinfo", "vendor_id") {
        Some(vendor) if vendor.contains("Intel") => {
            "turn on VT-d in the firmware, and boot with intel_iommu=on iommu=pt"
        }
        _ => "turn on the IOMMU (AMD-Vi, SMMU) in the firmware, and boot with iommu=pt",
    };
    match (host.names("/sys/kernel/iommu_groups").len(), nics.is_empty()) {
        (0, true) => Note.verdict("off; only passing a VF to a guest needs it", remedy),
        (0, false) => Warn.verdict(format!("off, so no guest can have a VF of {nics}"), remedy),
        (groups, true) => Verdict::ok(format!("on, with {groups} groups; no NIC has SR-IOV")),
        (groups, false) => Verdict::ok(format!("on, with {groups} groups; SR-IOV on {nics}")),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[track_caller]
    fn expect(verdict: Verdict, level: Level, words: &str) {
        let text = format!("{} {}", verdict.found, verdict.remedy.unwrap_or_default());
        assert!(verdict.level == level && text.contains(words), "{:?}: {text}", verdict.level);
    }

    #[test]
    fn the_remedy_for_io_uring_follows_what_forbids_it() {
        let refused = |files| Host::with(files, |host| io_uring(host, Err("refused".into())));
        expect(refused(&[("/proc/sys/kernel/io_uring_disabled", "2\n")]), Warn, "sysctl");
        expect(refused(&[("/proc/self/status", "Seccomp:\t2\n")]), Warn, "seccomp profile");
        expect(refused(&[]), Warn, "5.11");
    }

    #[test]
    fn a_processor_without_aes_is_named() {
        expect(features(Cpu::PORTABLE), Note, "no AES-NI, AVX2");
    }

    #[test]
    fn the_tightest_quota_above_the_process_is_found() {
        let files = [
            ("/proc/self/cgroup", "0::/a/b\n"),
            ("/sys/fs/cgroup/a/b/cpu.max", "max 100000"),
            ("/sys/fs/cgroup/a/cpu.max", "50000 100000"),
        ];
        expect(Host::with(&files, cpu_time), Warn, "0.5 CPUs");
        expect(Host::with(&files[..2], cpu_time), Level::Ok, "no quota");
    }

    #[test]
    fn nodes_count_only_if_they_have_cpus() {
        let files = [
            ("/sys/devices/system/node/node0/cpulist", "0-3"),
            ("/sys/devices/system/node/node2/cpulist", "\n"),
            ("/sys/devices/system/node/node1/cpulist", "4-7"),
            ("/proc/sys/kernel/numa_balancing", "1"),
        ];
        expect(Host::with(&files[..2], numa), Level::Ok, "one node");
        expect(Host::with(&files[..3], numa), Note, "node1 has CPUs 4-7");
        expect(Host::with(&files, numa), Warn, "numa_balancing=0");
    }

    #[test]
    fn a_missing_iommu_matters_where_a_nic_has_vfs() {
        let files = [
            ("/proc/cpuinfo", "vendor_id\t: GenuineIntel"),
            ("/sys/class/net/eth1/device/sriov_totalvfs", "7"),
            ("/sys/kernel/iommu_groups/0/type", "DMA"),
        ];
        expect(Host::with(&files[..1], iommu), Note, "intel_iommu=on");
        expect(Host::with(&files[..2], iommu), Warn, "a VF of eth1");
        expect(Host::with(&files, iommu), Level::Ok, "SR-IOV on eth1");
    }
}
