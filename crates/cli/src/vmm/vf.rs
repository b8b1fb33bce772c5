//! A VF that is passed through, for each VMM. It needs no shared memory, so none is printed.

use control_api::text::{list, quoted};
use engine::topology::{Id, Problem, Topology};
use resources::sriov::{SriovSpec, in_vf, problem};
use sriov::Pf;

use super::{Vmm, VmmArgs, shell_line};

impl VmmArgs {
    /// The arguments for `PF/NUMBER`, or for a `PF` with one VF on VFIO. Any other name gives `None`.
    pub(super) fn render_vf(&self, topology: &Topology) -> Option<Result<String, Problem>> {
        let name = self.name.as_str();
        let (pf, number) = name.split_once('/').map_or((name, None), |(pf, n)| (pf, Some(n)));
        let found = topology.resources.iter().find_map(|(id, resource)| {
            let is_named = [Some(pf), pf.strip_prefix("sriov.")].contains(&Some(id.name.as_str()));
            Some((id, resource.spec::<SriovSpec>().filter(|_| is_named)?))
        });
        let Some((id, card)) = found else {
            let cause = format!("there is no sriov named {}", quoted(pf));
            let is_vf = number.is_some_and(|it| it.parse::<usize>().is_ok());
            return is_vf.then(|| Err(Problem::new(cause, "correct the name, or define it first")));
        };
        let rendered = choose(id, card, number).and_then(|nth| {
            let address = Pf::find(id.name.as_str()).and_then(|pf| pf.vf_address(nth));
            let device = format!("vf-{}-{nth}", id.name.abbreviated(32));
            Ok(arguments(self.format, &address.map_err(problem)?, &device))
        });
        Some(rendered.map_err(|problem| problem.of(id)))
    }
}

fn choose(id: &Id, card: &SriovSpec, number: Option<&str>) -> Result<usize, Problem> {
    let passed: Vec<_> =
        card.vfs().filter(|(_, vf)| vf.driver.0.is_vfio()).map(|it| it.0).collect();
    let nth =
        number.map_or(passed.first().copied().filter(|_| passed.len() == 1), |it| it.parse().ok());
    match nth.filter(|&nth| nth < card.count()) {
        Some(nth) if passed.contains(&nth) => Ok(nth),
        Some(nth) => Err(in_vf(
            Problem::new("the VF is not bound to VFIO", "give it driver = \"vfio-pci\""),
            nth,
        )),
        None if passed.is_empty() => Err(Problem::new(
            "none of the card's VFs is bound to VFIO",
            "give one driver = \"vfio-pci\"",
        )),
        None => {
            let names = list(passed.iter().map(|nth| format!("{}/{nth}", id.name.as_str())));
            Err(Problem::new("the name does not choose one VF", format_args!("use one of {names}")))
        }
    }
}

/// The arguments for the VF at a PCI `address` such as `0000:01:10.2`.
fn arguments(vmm: Vmm, address: &str, id: &str) -> String {
    match vmm {
        Vmm::Qemu => shell_line(&["-device".into(), format!("vfio-pci,host={address},id={id}")]),
        Vmm::CloudHypervisor => {
            shell_line(&["--device".into(), format!("path=/sys/bus/pci/devices/{address}/")])
        }
        // The VF is unmanaged and no `<interface>`, or libvirt would rebind it and set its address.
        Vmm::Libvirt => {
            let parts = ["domain", "bus", "slot", "function"].iter().zip(address.split([':', '.']));
            let parts: Vec<_> = parts.map(|(name, hex)| format!("{name}='0x{hex}'")).collect();
            format!(
                "<hostdev mode='subsystem' type='pci' managed='no'>
  <driver name='vfio'/>
  <source>
    <address {}/>
  </source>
</hostdev>",
                parts.join(" ")
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::render_in;
    use super::*;

    #[test]
    fn each_vmm_gets_the_address_in_its_own_form() {
        let line = |vmm| arguments(vmm, "0000:3b:10.2", "vf-e-1");
        assert_eq!(line(Vmm::Qemu), "-device vfio-pci,host=0000:3b:10.2,id=vf-e-1");
        assert_eq!(line(Vmm::CloudHypervisor), "--device path=/sys/bus/pci/devices/0000:3b:10.2/");
        let address = "<address domain='0x0000' bus='0x3b' slot='0x10' function='0x2'/>";
        assert!(line(Vmm::Libvirt).contains(address));
    }

    #[test]
    fn a_vf_must_be_named_and_on_vfio() {
        let refusal =
            |name| render_in("sriov.e.vfs = ';driver=vfio;driver=vfio'", name).unwrap_err();
        assert!(refusal("e/0").starts_with("sriov.e.vfs.0: the VF is not bound to VFIO"));
        assert!(refusal("f/0").starts_with("there is no sriov named \"f\""));
        for name in ["e", "sriov.e/3", "e/x"] {
            assert!(refusal(name).ends_with("use one of e/1, e/2"), "{name}");
        }
    }

    #[test]
    fn a_guest_that_is_wired_to_a_vf_gets_the_address_of_that() {
        let toml = "sriov.e.vfs = 'mac=02:00:00:00:00:10'
            port.vm = { kind = 'vf', pf = 'e', vf = 0, socket = 's' }";
        let line = render_in(toml, "vm --qemu-version 10").unwrap();
        assert!(line.contains("virtio-net-pci,netdev=net-vm,mac=02:00:00:00:00:10,"), "{line}");
    }
}
