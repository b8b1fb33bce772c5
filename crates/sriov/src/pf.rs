//! Physical functions, and the present state of their VFs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use crate::holder::Processes;
use crate::pci::Device;
use crate::system::{Linux, System, is_up, names, number, text};
use crate::{Error, Function, Holder, Interface, PcieLink, Settings};

/// The most VFs of one physical function. Linux cannot report many more in one attribute.
pub const MAX_VFS: usize = 256;

/// A network card's physical function. Each method asks the kernel anew.
#[derive(Clone, Debug)]
pub struct Pf {
    name: String,
    pub(crate) device: Device,
}

/// A virtual function, at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Vf {
    /// The PCI function.
    pub function: Function,
    /// The settings that the physical function keeps for the VF. The address may be one that its
    /// driver chose.
    pub settings: Settings,
}

impl Pf {
    /// The physical functions with an interface in this network namespace, by name.
    pub fn all() -> Vec<Self> {
        Self::all_in(&(Arc::new(Linux) as _))
    }

    /// The physical function whose interface is `name`.
    pub fn find(name: &str) -> Result<Self, Error> {
        Self::find_in(&(Arc::new(Linux) as _), name)
    }

    pub(crate) fn all_in(system: &Arc<dyn System>) -> Vec<Self> {
        let interfaces = names(system.path("sys/class/net"));
        let all = interfaces.iter().filter_map(|name| Self::find_in(system, name).ok());
        let mut seen = BTreeSet::new();
        all.filter(|pf| seen.insert(pf.device.address.clone())).collect()
    }

    pub(crate) fn find_in(system: &Arc<dyn System>, name: &str) -> Result<Self, Error> {
        let folder = system.path("sys/class/net").join(name);
        if name.contains('/') || !folder.join("ifindex").exists() {
            return Err(Error::Missing(name.into()));
        }
        // In switchdev mode, each VF's representor is an interface of the same device.
        let is_representor =
            text(folder.join("phys_port_name")).is_some_and(|it| it.contains("vf"));
        Device::linked(system, folder.join("device"))
            .filter(|device| device.path("sriov_totalvfs").exists() && !is_representor)
            .map(|device| Self { name: name.into(), device })
            .ok_or_else(|| Error::NotCapable(name.into()))
    }

    /// The name of the physical function's interface.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The PCI function.
    pub fn function(&self) -> Function {
        Function { interface: Some(self.name.clone()), ..self.device.describe() }
    }

    /// The PCIe link that the physical function and its VFs share.
    pub fn pcie_link(&self) -> Option<PcieLink> {
        self.device.link()
    }

    /// The wire's speed in Mbit/s, while there is one.
    pub fn line_rate(&self) -> Option<u32> {
        number(self.folder().join("speed")).filter(|&speed| speed > 0)
    }

    /// Whether the physical function's interface is set up. Most cards' VFs have no link while it
    /// is not.
    pub fn is_up(&self) -> bool {
        is_up(&self.folder())
    }

    /// The most VFs that the card can have.
    pub fn max_vfs(&self) -> usize {
        number(self.device.path("sriov_totalvfs")).unwrap_or(0).min(MAX_VFS)
    }

    /// How many VFs the card has. Unlike [`vfs`](Self::vfs), this waits for no change in progress.
    pub fn vf_count(&self) -> usize {
        (0..).take_while(|&vf| self.vf(vf).is_ok()).count()
    }

    /// The card's VFs, in order.
    pub fn vfs(&self) -> Result<Vec<Vf>, Error> {
        let devices: Vec<_> = (0..).map_while(|vf| self.vf(vf).ok()).collect();
        if devices.is_empty() {
            return Ok(Vec::new());
        }
        let settings = self.device.system.settings(self.index()?);
        let settings =
            settings.map_err(|e| Error::io(format!("reading {}'s VFs", self.name), e))?;
        // A driver that reports no settings has none but the defaults.
        let settings = settings.into_iter().chain(std::iter::repeat(Settings::default()));
        let vf = |(device, settings): (&Device, _)| Vf { function: device.describe(), settings };
        Ok(devices.iter().zip(settings).map(vf).collect())
    }

    /// The holder of each VF. Naming another user's process takes root.
    pub fn holders(&self) -> Vec<Option<Holder>> {
        let processes = Processes::new(&*self.device.system);
        (0..).map_while(|vf| self.vf(vf).ok()).map(|vf| processes.holder(&vf)).collect()
    }

    /// Whether a VMM has this VF open through VFIO. This is cheap enough to poll.
    pub fn is_passed_through(&self, vf: usize) -> bool {
        self.vf(vf).is_ok_and(|vf| vf.is_open())
    }

    /// A VF's PCI address.
    pub fn vf_address(&self, vf: usize) -> Result<String, Error> {
        self.vf(vf).map(|vf| vf.address)
    }

    /// A VF's interface.
    pub fn vf_interface(&self, vf: usize) -> Result<Interface, Error> {
        Interface::of(&self.vf(vf)?).ok_or(Error::NoInterface(vf))
    }

    pub(crate) fn vf(&self, vf: usize) -> Result<Device, Error> {
        Device::linked(&self.device.system, self.device.path(&format!("virtfn{vf}")))
            .ok_or_else(|| Error::NoSuchVf { pf: self.name.clone(), vf })
    }

    pub(crate) fn index(&self) -> Result<u32, Error> {
        number(self.folder().join("ifindex")).ok_or_else(|| Error::Missing(self.name.clone()))
    }

    fn folder(&self) -> PathBuf {
        self.device.path("net").join(&self.name)
    }
}
