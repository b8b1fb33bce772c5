//! Cloud Hypervisor's command line.

use std::path::Path;

use engine::topology::Problem;
use resources::device::Role;

use super::{Disk, needs_server};

pub(super) fn arguments(disk: &Disk) -> Result<Vec<String>, Problem> {
    if disk.spec.mode == Role::Client {
        return Err(needs_server("Cloud Hypervisor"));
    }
    let socket = socket(&disk.spec.socket)?;
    let queues = disk.spec.queues.map(|count| format!(",num_queues={}", count.0));
    let device = format!("vhost_user=on,socket={socket}{}", queues.unwrap_or_default());
    Ok(with_memory(disk.memory_mib, "--disk", device))
}

pub(super) fn socket(path: &Path) -> Result<String, Problem> {
    let socket = path.to_string_lossy();
    if socket.contains('"') {
        let cause = "not every Cloud Hypervisor can take a path with a double quote";
        return Err(Problem::new(cause, "choose another path").under("socket"));
    }
    Ok(if socket.contains([',', '=', '[', ']']) { format!("\"{socket}\"") } else { socket.into() })
}

pub(super) fn with_memory(mib: Option<u64>, option: &str, device: String) -> Vec<String> {
    let memory = mib.map(|mib| ["--memory".to_owned(), format!("size={mib}M,shared=on")]);
    memory.into_iter().flatten().chain([option.to_owned(), device]).collect()
}
