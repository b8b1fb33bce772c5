//! Making and destroying VFs, which Linux does only for all of them at once.

use crate::system::text;
use crate::{Error, Pf, Settings, VfConfig};

const AUTOPROBE: &str = "sriov_drivers_autoprobe";

impl Pf {
    pub(super) fn destroy(&self) -> Result<(), Error> {
        let found = self.vfs()?;
        for (nth, vf) in found.iter().enumerate() {
            // Some cards would hand these to the next VF of that number. The others forget them.
            let _ = self.set(nth, &vf.settings, &Settings::default());
        }
        if found.is_empty() { Ok(()) } else { self.device.write("sriov_numvfs", "0") }
    }

    /// The new VFs are unbound, so that no driver sees one before its settings.
    pub(super) fn create(&self, wanted: &[VfConfig]) -> Result<(), Error> {
        if wanted.is_empty() {
            return Ok(());
        }
        let count = wanted.len().to_string();
        self.with_autoprobe(false, || {
            self.device.system.write(&self.device.path("sriov_numvfs"), &count).map_err(|cause| {
                let remedy = match cause.raw_os_error() {
                    Some(libc::ENOMEM | libc::ENOSPC) => {
                        "enable SR-IOV in the host's firmware, or boot with pci=realloc,assign-busses"
                    }
                    _ => "`dmesg` may say why",
                };
                Error::io_with(format!("creating {count} VFs on {}", self.name()), cause, remedy)
            })
        })?;
        if self.is_up() { Ok(()) } else { self.set_up(true) }
    }

    pub(super) fn set_up(&self, up: bool) -> Result<(), Error> {
        let state = if up { "up" } else { "down" };
        let set = self.device.system.set_up(self.index()?, up);
        set.map_err(|cause| Error::io(format!("setting {} {state}", self.name()), cause))
    }

    /// While autoprobe is off, a VF binds only to a driver that it is reserved for.
    pub(super) fn with_autoprobe(
        &self,
        on: bool,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (during, after) = if on { ("1", "0") } else { ("0", "1") };
        if text(self.device.path(AUTOPROBE)).is_none_or(|now| now == during) {
            return work();
        }
        self.device.write(AUTOPROBE, during)?;
        work().and(self.device.write(AUTOPROBE, after))
    }
}
