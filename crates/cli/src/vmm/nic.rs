//! A NIC, for each VMM.

use engine::topology::{Name, Problem};
use resources::device::Role;
use resources::port::vhost_user::NicSpec;
use vswitch::MacAddr;

use super::cloud_hypervisor;
use super::libvirt::{self, escape};
use super::qemu::{self, Version};

/// Before this version, QEMU crashes on a vhost-user NIC with MSI-X unless it runs under KVM.
const EMULATES_MSIX: Version = Version(8, 0);

/// The largest queue that QEMU takes for a vhost-user NIC. QEMU's default of 256 overflows in bursts.
const RING_SIZE: u16 = 1024;

/// One NIC, and the guest memory to go with it.
pub(super) struct Nic<'a> {
    pub(super) name: &'a Name,
    pub(super) spec: &'a NicSpec,
    pub(super) memory_mib: Option<u64>,
}

impl Nic<'_> {
    fn mac(&self) -> MacAddr {
        self.spec.mac(self.name)
    }

    fn pairs(&self) -> u16 {
        self.spec.queues.map_or(1, |count| count.0)
    }

    fn mtu(&self, format: impl Fn(u16) -> String) -> String {
        self.spec.mtu.map(|mtu| format(mtu.0)).unwrap_or_default()
    }

    pub(super) fn qemu(&self, version: Version, is_kvm: bool) -> Vec<String> {
        let (id, pairs) = (format!("net-{}", self.name.abbreviated(32)), self.pairs());
        let (queues, multiqueue) =
            if pairs > 1 { (format!(",queues={pairs}"), ",mq=on") } else { Default::default() };
        // There is one vector for each queue, the control queue and the configuration.
        let vectors = if is_kvm || version >= EMULATES_MSIX { 2 * pairs + 2 } else { 0 };
        let (mac, mtu) = (self.mac(), self.mtu(|mtu| format!(",host_mtu={mtu}")));
        let device = format!(
            "virtio-net-pci,netdev={id},mac={mac},rx_queue_size={RING_SIZE},vectors={vectors}{multiqueue}{mtu}"
        );
        let chardev = qemu::chardev(&id, &self.spec.socket, self.spec.mode, version);
        let netdev = format!("vhost-user,id={id},chardev={id}{queues}");
        let own = ["-chardev", &chardev, "-netdev", &netdev, "-device", &device].map(str::to_owned);
        [qemu::memory(self.memory_mib), own.into()].concat()
    }

    /// One `<interface>` element, so that `virsh attach-device` takes it as it is.
    pub(super) fn libvirt(&self) -> String {
        let memory = if self.memory_mib.is_some() { libvirt::MEMORY } else { "" };
        let path = escape(&self.spec.socket.to_string_lossy());
        let source = match self.spec.mode {
            Role::Client => "mode='server'/>",
            Role::Server => {
                "mode='client'>\n    <reconnect enabled='yes' timeout='1'/>\n  </source>"
            }
        };
        let (mac, pairs) = (self.mac(), self.pairs());
        let queues = if pairs > 1 { format!(" queues='{pairs}'") } else { String::new() };
        let mtu = self.mtu(|mtu| format!("\n  <mtu size='{mtu}'/>"));
        format!(
            "{memory}<interface type='vhostuser'>
  <mac address='{mac}'/>
  <source type='unix' path='{path}' {source}
  <model type='virtio'/>
  <driver rx_queue_size='{RING_SIZE}'{queues}/>{mtu}
</interface>"
        )
    }

    pub(super) fn cloud_hypervisor(&self) -> Result<Vec<String>, Problem> {
        let socket = cloud_hypervisor::socket(&self.spec.socket)?;
        let mode = if self.spec.mode == Role::Client { "server" } else { "client" };
        let (mac, queues, mtu) =
            (self.mac(), 2 * self.pairs(), self.mtu(|mtu| format!(",mtu={mtu}")));
        let device = format!(
            "vhost_user=on,socket={socket},vhost_mode={mode},mac={mac},num_queues={queues}{mtu}"
        );
        Ok(cloud_hypervisor::with_memory(self.memory_mib, "--net", device))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::render_in;

    fn render(keys: &str, flags: &str) -> String {
        let port =
            format!("port.eth0 = {{ kind = 'vhost-user', switch = 'br0', socket = 's', {keys} }}");
        render_in(&port, &format!("eth0 --no-memory {flags}")).unwrap()
    }

    #[test]
    fn only_an_old_qemu_without_kvm_goes_without_msix() {
        let keys = "queues = 2, mtu = 9000, macs = ['02:00:00:00:00:07']";
        assert_eq!(
            render(keys, "--qemu-version 10"),
            "-chardev socket,id=net-eth0,path=/vm/s,reconnect-ms=500 \
             -netdev vhost-user,id=net-eth0,chardev=net-eth0,queues=2 \
             -device virtio-net-pci,netdev=net-eth0,mac=02:00:00:00:00:07,rx_queue_size=1024,\
             vectors=6,mq=on,host_mtu=9000"
        );
        assert!(render(keys, "--qemu-version 7.2").contains(",vectors=0,"));
        assert!(render(keys, "--qemu-version 7.2 --kvm").contains(",vectors=6,"));
    }

    #[test]
    fn the_vmm_takes_the_other_end_of_the_socket_and_an_address_that_never_changes() {
        assert_eq!(
            render("mode = 'client'", "--format cloud-hypervisor"),
            "--net vhost_user=on,socket=/vm/s,vhost_mode=server,mac=02:f3:bf:e1:7a:60,num_queues=2"
        );
        assert!(
            render("mode = 'client'", "--format libvirt").contains("path='/vm/s' mode='server'/>")
        );
        assert!(
            render("mode = 'server'", "--format libvirt")
                .contains("mode='client'>\n    <reconnect")
        );
    }
}
