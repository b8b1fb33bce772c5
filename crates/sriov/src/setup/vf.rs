//! Gives one VF its settings and its driver.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};

use super::wait_until;
use crate::config::{Owner, Setting};
use crate::holder::Processes;
use crate::pci::Device;
use crate::system::text;
use crate::{Driver, Error, Pf, Settings, Vf, VfConfig, vfio};

/// An address for a card that refuses to forget one. The VF's next driver will use it.
fn random_address() -> [u8; 6] {
    const LOCALLY_ADMINISTERED: u8 = 2;
    let [a, b, c, d, e, ..] = RandomState::new().hash_one(()).to_le_bytes();
    [LOCALLY_ADMINISTERED, a, b, c, d, e]
}

pub(super) struct Step<'a> {
    pub(super) nth: usize,
    pub(super) found: &'a Vf,
    pub(super) before: Option<&'a VfConfig>,
    pub(super) wanted: &'a VfConfig,
}

impl Step<'_> {
    fn bound(&self) -> Option<&str> {
        self.found.function.driver.as_deref()
    }

    /// Whether the VF changes hands.
    pub(super) fn resets(&self) -> bool {
        let user = self.before.and_then(|before| before.user.as_ref());
        user.is_some_and(|user| Some(user) != self.wanted.user.as_ref())
            || self.bound().is_some() && !self.wanted.driver.is_met_by(self.bound())
    }

    /// An address that the VF's driver chose stays for as long as that driver does.
    pub(super) fn settings(&self) -> Settings {
        let given = self.before.and_then(|before| before.settings.mac);
        let own = self.found.settings.mac.filter(|&mac| Some(mac) != given && !self.resets());
        Settings { mac: self.wanted.settings.mac.or(own), ..self.wanted.settings }
    }
}

impl Pf {
    pub(super) fn take(&self, step: &Step, processes: &Processes) -> Result<(), Error> {
        let (device, settings) = (self.vf(step.nth)?, step.settings());
        // Most drivers read the address only as they start.
        let restarts = settings.mac != step.found.settings.mac
            && Driver::of(step.bound()) == Driver::Kernel
            && (processes.holder(&device))
                .is_none_or(|holder| holder.is_interface() && step.wanted.user.is_some());
        if step.resets() || restarts {
            device.unbind()?;
        }
        if step.resets() {
            device.reset()?;
        }
        self.set(step.nth, &step.found.settings, &settings)?;
        self.bind(step.nth, &device, &step.wanted.driver)?;
        let given_up = step.before.and_then(|before| before.owner).map(|_| Owner::default());
        match step.wanted.owner.or(given_up) {
            Some(owner) if step.wanted.driver.is_vfio() => vfio::set_owner(&device, owner),
            _ => Ok(()),
        }
    }

    /// Makes the requests by which `wanted` differs from `found`.
    pub(super) fn set(&self, vf: usize, found: &Settings, wanted: &Settings) -> Result<(), Error> {
        let (found, defaults) = (found.requests(), Settings::default().requests());
        for setting in wanted.requests().into_iter().filter(|it| !found.contains(it)) {
            let (index, number) = (self.index()?, u32::try_from(vf).unwrap_or(u32::MAX));
            let ask = |setting| self.request(index, number, setting);
            let cause = match ask(setting) {
                Ok(()) => continue,
                Err(_)
                    if setting == Setting::Mac(None)
                        && ask(Setting::Mac(Some(random_address()))).is_ok() =>
                {
                    continue;
                }
                // A card may refuse a setting that is only a default, since no one asked for it.
                Err(e) if e.kind() == ErrorKind::Unsupported && defaults.contains(&setting) => {
                    continue;
                }
                Err(cause) => cause,
            };
            let (setting, remedy) = setting.describe();
            if cause.kind() == ErrorKind::PermissionDenied {
                return Err(Error::Privilege { action: format!("setting {setting} for VF {vf}") });
            }
            let driver = self.device.driver().unwrap_or_default();
            return Err(Error::Refused { vf, driver, setting, cause, remedy });
        }
        Ok(())
    }

    /// Some cards, such as Intel's 700 and 800 series, take no request while they reset the VF.
    /// And they hold a rate against the link's speed, which they find anew when VFs are made, at
    /// times while sysfs still shows the old one.
    fn request(&self, index: u32, vf: u32, setting: Setting) -> io::Result<()> {
        let is_busy = |error: &io::Error| match (error.kind(), setting) {
            (ErrorKind::WouldBlock | ErrorKind::ResourceBusy, _) => true,
            (ErrorKind::InvalidInput, Setting::Rate { min, max }) if min > 0 || max > 0 => {
                let may_fit = |speed| min == 0 && max <= speed;
                self.is_up() && self.line_rate().is_none_or(may_fit)
            }
            _ => false,
        };
        let mut result = Ok(());
        wait_until(|| {
            result = self.device.system.set(index, vf, setting);
            !result.as_ref().is_err_and(is_busy)
        });
        result
    }

    fn bind(&self, vf: usize, device: &Device, driver: &Driver) -> Result<(), Error> {
        let is_met = || driver.is_met_by(device.driver().as_deref());
        if is_met() && *driver != Driver::Unbound {
            return Ok(());
        }
        device.reserve_for(driver)?;
        // A module that udev has just loaded takes every VF that is unbound.
        if !is_met() {
            device.unbind()?;
        }
        match driver {
            Driver::Unbound => Ok(()),
            Driver::Named(name) => {
                device.probe()?;
                if is_met() { Ok(()) } else { Err(Error::NotBound { vf, driver: name.clone() }) }
            }
            Driver::Kernel => self.with_autoprobe(true, || {
                device.probe()?;
                if let Some(alias) = text(device.path("modalias")).filter(|_| !is_met()) {
                    device.system.load_module(&alias);
                }
                Ok(())
            }),
        }
    }
}
