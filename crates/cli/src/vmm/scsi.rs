//! A SCSI controller, for which only QEMU has a device.

use engine::topology::{Name, Problem};
use resources::device::Role;
use resources::scsi::ScsiSpec;

use super::libvirt::{MEMORY, escape};
use super::qemu::{self, Version};

/// Before this version of QEMU, the device needs its back end at once, and never connects again.
const RECONNECTS: Version = Version(8, 2);

pub(super) fn arguments(name: &Name, spec: &ScsiSpec, version: Version) -> Vec<String> {
    let id = format!("scsi-{}", name.abbreviated(32));
    let chardev = match spec.mode {
        Role::Server if version < RECONNECTS => qemu::plain_chardev(&id, &spec.socket),
        role => qemu::chardev(&id, &spec.socket, role, version),
    };
    let queues = spec.queues.map(|count| format!(",num_queues={}", count.0)).unwrap_or_default();
    let device = format!("vhost-user-scsi-pci,chardev={id}{queues}");
    vec!["-chardev".to_owned(), chardev, "-device".to_owned(), device]
}

/// libvirt has no element for the device, and passes these on to QEMU.
pub(super) fn xml(arguments: &[String], with_memory: bool) -> String {
    let element = |word: &String| format!("  <qemu:arg value='{}'/>\n", escape(word));
    format!(
        "{}<qemu:commandline xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>\n\
         {}</qemu:commandline>",
        if with_memory { MEMORY } else { "" },
        arguments.iter().map(element).collect::<String>()
    )
}

pub(super) fn cloud_hypervisor() -> Problem {
    Problem::new("Cloud Hypervisor has no SCSI device", "serve each of its bdevs as a blk instead")
}
