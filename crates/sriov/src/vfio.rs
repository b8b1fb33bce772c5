//! The checks and device nodes that passing a VF through needs (the kernel's
//! `Documentation/driver-api/vfio.rst`).

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use crate::Error;
use crate::config::{Owner, is_vfio};
use crate::pci::Device;
use crate::system::names;

/// The drivers besides VFIO's own that do no DMA, and so leave a group viable.
const HARMLESS: [&str; 2] = ["pci-stub", "pcieport"];

/// The nodes by which a VF can be opened, relative to the root: its group's, and since Linux 6.6
/// its own.
pub(crate) fn nodes(device: &Device) -> impl Iterator<Item = String> + use<> {
    let group = device.iommu_group().map(|group| format!("dev/vfio/{group}"));
    let own = names(device.path("vfio-dev")).into_iter();
    group.into_iter().chain(own.map(|name| format!("dev/vfio/devices/{name}")))
}

/// Checks that the group of the `vf`th VF will be viable once all that are `joining` are on VFIO.
pub(crate) fn check_group(device: &Device, vf: usize, joining: &[String]) -> Result<(), Error> {
    let group = device.iommu_group().ok_or(Error::NoIommu(vf))?;
    for other in names(device.path("iommu_group/devices")) {
        let member = Device { address: other.clone(), ..device.clone() };
        let is_harmless = |driver: &String| is_vfio(driver) || HARMLESS.contains(&&**driver);
        if let Some(driver) = member.driver().filter(|driver| !is_harmless(driver))
            && !joining.contains(&other)
        {
            return Err(Error::SharedGroup { vf, group, other, driver });
        }
    }
    Ok(())
}

pub(crate) fn owner(device: &Device) -> Option<Owner> {
    let node = fs::metadata(device.system.path(&nodes(device).next()?)).ok()?;
    Some(Owner { uid: node.uid(), gid: node.gid() })
}

pub(crate) fn set_owner(device: &Device, Owner { uid, gid }: Owner) -> Result<(), Error> {
    let mode = if gid == 0 { 0o600 } else { 0o660 };
    for (nth, node) in nodes(device).enumerate() {
        let path = device.system.path(&node);
        let changed = match fs::metadata(&path) {
            Ok(now) if (now.uid(), now.gid(), now.mode() & 0o777) == (uid, gid, mode) => Ok(()),
            // sysfs lists a function's own node even where the kernel makes none.
            Err(_) if nth > 0 => Ok(()),
            _ => chown(&path, Some(uid), Some(gid))
                .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(mode))),
        };
        let action = format!("changing the owner of /{node}");
        changed.map_err(|cause| Error::io_with(action, cause, "let this process see /dev/vfio"))?;
    }
    Ok(())
}
