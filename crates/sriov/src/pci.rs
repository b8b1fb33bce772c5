//! One PCI function in sysfs (the kernel's `Documentation/ABI/testing/sysfs-bus-pci`).

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use crate::system::{System, link_name, names, number, text};
use crate::{Driver, Error};

/// A PCI function, at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Function {
    /// The PCI address, such as `0000:01:10.0`.
    pub address: String,
    /// The driver that the function is bound to.
    pub driver: Option<String>,
    /// The function's interface, if that is in this network namespace.
    pub interface: Option<String>,
    /// The NUMA node that the function is attached to, if the firmware says.
    pub numa_node: Option<u32>,
    /// The function's IOMMU group. There is none while the IOMMU is off.
    pub iommu_group: Option<u32>,
}

/// A PCIe link, as it was negotiated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PcieLink {
    /// The PCIe generation, from 1.
    pub generation: u8,
    /// The number of lanes.
    pub lanes: u8,
}

#[derive(Clone, Debug)]
pub(crate) struct Device {
    pub(crate) system: Arc<dyn System>,
    pub(crate) address: String,
}

impl Device {
    /// The function that the symbolic link at `path` leads to.
    pub(crate) fn linked(system: &Arc<dyn System>, path: PathBuf) -> Option<Self> {
        Some(Self { system: system.clone(), address: link_name(path)? })
    }

    pub(crate) fn path(&self, attribute: &str) -> PathBuf {
        self.system.path("sys/bus/pci/devices").join(&self.address).join(attribute)
    }

    pub(crate) fn driver(&self) -> Option<String> {
        link_name(self.path("driver"))
    }

    pub(crate) fn iommu_group(&self) -> Option<u32> {
        link_name(self.path("iommu_group"))?.parse().ok()
    }

    pub(crate) fn interface(&self) -> Option<String> {
        names(self.path("net")).into_iter().next()
    }

    pub(crate) fn describe(&self) -> Function {
        Function {
            address: self.address.clone(),
            driver: self.driver(),
            interface: self.interface(),
            numa_node: number(self.path("numa_node")),
            iommu_group: self.iommu_group(),
        }
    }

    pub(crate) fn link(&self) -> Option<PcieLink> {
        const GIGATRANSFERS: [f32; 6] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];
        let speed = text(self.path("current_link_speed"))?;
        let speed: f32 = speed.split(' ').next()?.parse().ok()?;
        let (generation, _) = (1..).zip(GIGATRANSFERS).find(|&(_, rate)| rate == speed)?;
        let lanes = number(self.path("current_link_width")).filter(|n| (1..=32).contains(n))?;
        Some(PcieLink { generation, lanes })
    }

    pub(crate) fn write(&self, attribute: &str, value: &str) -> Result<(), Error> {
        let written = self.system.write(&self.path(attribute), value);
        written.map_err(|cause| Error::io(format!("writing {}/{attribute}", self.address), cause))
    }

    pub(crate) fn unbind(&self) -> Result<(), Error> {
        self.driver().map_or(Ok(()), |_| self.write("driver/unbind", &self.address))
    }

    /// A function-level reset, which leaves nothing of its last driver, if it has one.
    pub(crate) fn reset(&self) -> Result<(), Error> {
        match self.write("reset", "1") {
            Err(Error::Io { cause, .. })
                if cause.kind() == ErrorKind::NotFound
                    || cause.raw_os_error() == Some(libc::ENOTTY) =>
            {
                Ok(())
            }
            result => result,
        }
    }

    /// Has the function match `driver` alone from now on.
    pub(crate) fn reserve_for(&self, driver: &Driver) -> Result<(), Error> {
        let (shown, written) = match driver {
            Driver::Kernel => ("(null)", "\n"),
            Driver::Unbound => ("none", "none"),
            Driver::Named(name) => (&**name, &**name),
        };
        if text(self.path("driver_override")).is_some_and(|now| now == shown) {
            return Ok(());
        }
        self.write("driver_override", written)
    }

    /// Offers the function to the drivers that are loaded. It is no error if none takes it.
    pub(crate) fn probe(&self) -> Result<(), Error> {
        let probed =
            self.system.write(&self.system.path("sys/bus/pci/drivers_probe"), &self.address);
        probed.map_err(|cause| Error::io(format!("binding {}", self.address), cause))
    }
}

/// Loads the driver `name` if need be.
pub(crate) fn require_driver(system: &dyn System, name: &str) -> Result<(), Error> {
    let is_loaded = || names(system.path("sys/bus/pci/drivers")).iter().any(|it| it == name);
    if !is_loaded() {
        system.load_module(name);
    }
    if is_loaded() { Ok(()) } else { Err(Error::NoDriver(name.into())) }
}
