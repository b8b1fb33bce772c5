//! libvirt's domain XML.

use engine::topology::{Name, Problem};
use resources::device::Role;

use super::{Disk, needs_server};

/// libvirt's vhost-user disks need the guest's memory shared, which is set elsewhere in a domain.
pub(super) const MEMORY: &str = "\
<!-- The domain also needs:
<memoryBacking>
  <source type='memfd'/>
  <access mode='shared'/>
</memoryBacking>
-->
";

/// A disk's name as libvirt's schema wants it.
pub(super) fn target(text: &str) -> Result<Name, String> {
    let rest = ["vd", "sd", "hd", "xvd"].iter().find_map(|prefix| text.strip_prefix(prefix));
    let is_plain = |rest: &str| rest.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    if !rest.is_some_and(|rest| !rest.is_empty() && is_plain(rest)) {
        return Err("libvirt takes names such as vda and vdb".to_owned());
    }
    Name::new(text).map_err(|problem| problem.message)
}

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

/// Escapes text for an attribute in single quotes. Names and paths have no control characters.
pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('\'', "&apos;")
}
