//! Cloud Hypervisor's command line.

use super::{Disk, needs_server};
use crate::resources::device::Role;
use crate::topology::Problem;

pub(super) fn arguments(disk: &Disk) -> Result<Vec<String>, Problem> {
    if disk.spec.mode == Role::Client {
        return Err(needs_server("Cloud Hypervisor"));
    }
    let mut socket = disk.spec.socket.to_string_lossy().into_owned();
    if socket.contains('"') {
        let cause = "not every Cloud Hypervisor can take a path with a double quote";
        return Err(Problem::new(cause, "choose another path").under("socket"));
    }
    if socket.contains([',', '=', '[', ']']) {
        socket = format!("\"{socket}\"");
    }
    let queues = disk.spec.queues.map(|count| format!(",num_queues={}", count.0));
    let memory =
        disk.memory_mib.map(|mib| ["--memory".to_owned(), format!("size={mib}M,shared=on")]);
    let device = format!("vhost_user=on,socket={socket}{}", queues.unwrap_or_default());
    Ok(memory.into_iter().flatten().chain(["--disk".to_owned(), device]).collect())
}
