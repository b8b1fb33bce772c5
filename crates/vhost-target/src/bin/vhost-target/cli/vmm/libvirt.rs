//! libvirt's domain XML.

use super::{Disk, needs_server};
use crate::resources::device::Role;
use crate::topology::{Name, Problem};

/// libvirt's vhost-user disks need the guest's memory shared, which is set elsewhere in a domain.
pub(super) const MEMORY: &str = "\
<!-- The domain also needs:
<memoryBacking>
  <source type='memfd'/>
  <access mode='shared'/>
</memoryBacking>
-->
";

/// One `<disk>` element, so that `virsh attach-device` takes it as it is.
pub(super) fn xml(disk: &Disk, target: &Name) -> Result<String, Problem> {
    if disk.spec.mode == Role::Client {
        return Err(needs_server("libvirt"));
    }
    let memory = if disk.memory_mib.is_some() { MEMORY } else { "" };
    let queues = disk.spec.queues.map(|count| format!(" queues='{}'", count.0)).unwrap_or_default();
    let (path, target) = (escape(&disk.spec.socket.to_string_lossy()), escape(target.as_str()));
    Ok(format!(
        "{memory}<disk type='vhostuser' device='disk' snapshot='no'>
  <driver name='qemu' type='raw'{queues}/>
  <source type='unix' path='{path}'>
    <reconnect enabled='yes' timeout='1'/>
  </source>
  <target dev='{target}' bus='virtio'/>
</disk>"
    ))
}

/// For an attribute in single quotes. Names and paths have no control characters.
pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\'', "&apos;")
}
