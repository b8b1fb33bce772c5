//! Changes the VFs that a physical function has into those that it should have.

mod check;
mod count;
#[cfg(test)]
mod tests;
mod vf;

use std::thread;
use std::time::{Duration, Instant};

use self::vf::Step;
use crate::holder::Processes;
use crate::pci::require_driver;
use crate::{Driver, Error, Pf, Settings, Vf, VfConfig, vfio};

/// How long a card or a driver may take over what it does in the background.
const TIMEOUT: Duration = Duration::from_secs(8);

/// Asks until `is_done`, or until [`TIMEOUT`] runs out.
fn wait_until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < TIMEOUT {
        thread::sleep(Duration::from_millis(20));
    }
}

/// Reverts a change that has succeeded.
#[derive(Debug)]
pub struct Undo {
    pf: Pf,
    found: Vec<VfConfig>,
    /// The settings that each VF was last given, or was about to be.
    reached: Vec<VfConfig>,
    was_up: bool,
}

impl Undo {
    /// Puts the VFs back as they were found. One that has come into use since is not destroyed.
    pub fn run(mut self) -> Result<(), Error> {
        self.pf.converge(&mut self.reached, &self.found)?;
        if self.pf.is_up() == self.was_up { Ok(()) } else { self.pf.set_up(self.was_up) }
    }
}

impl Pf {
    /// Gives the card the `wanted` VFs, entirely or not at all. Whatever is already so is not
    /// touched, and then no privilege is needed.
    ///
    /// `before` is what was last applied, or empty if that is not known. It tells an address or an
    /// owner that is no longer wanted from one that others chose, and which VFs are being released.
    /// A VF that is released or changes its driver is reset, and keeps no address.
    pub fn apply(&self, before: &[VfConfig], wanted: &[VfConfig]) -> Result<Undo, Error> {
        self.check(before, wanted)?;
        for config in wanted {
            if let Driver::Named(name) = &config.driver {
                require_driver(&*self.device.system, name)?;
            }
        }
        let found = self.vfs()?;
        // If their number has been changed from outside, these are other VFs.
        let known = if found.len() == before.len() { before } else { &[] };
        let found = found.iter().enumerate();
        let found = found.map(|(nth, vf)| self.as_found(nth, vf, known.get(nth))).collect();
        let mut undo =
            Undo { pf: self.clone(), found, reached: before.to_vec(), was_up: self.is_up() };
        match self.converge(&mut undo.reached, wanted) {
            Ok(()) => Ok(undo),
            Err(error) => Err(match undo.run() {
                Ok(()) => error,
                Err(second) => Error::Stranded(error.into(), second.into()),
            }),
        }
    }

    /// Clears the address that a guest chose for a VF which its VMM has closed, and which the
    /// physical function would otherwise keep.
    pub fn reclaim(&self, vf: usize, config: &VfConfig) -> Result<(), Error> {
        let found = self.vfs()?.get(vf).map_or(config.settings, |vf| vf.settings);
        if self.is_passed_through(vf) { Ok(()) } else { self.set(vf, &found, &config.settings) }
    }

    /// The settings that would bring a VF back to its present state.
    fn as_found(&self, nth: usize, vf: &Vf, before: Option<&VfConfig>) -> VfConfig {
        let driver = Driver::of(vf.function.driver.as_deref());
        let is_own_choice = before.is_some_and(|before| before.settings.mac.is_none());
        VfConfig {
            settings: Settings { mac: vf.settings.mac.filter(|_| !is_own_choice), ..vf.settings },
            owner: self.vf(nth).ok().filter(|_| driver.is_vfio()).and_then(|vf| vfio::owner(&vf)),
            driver,
            user: before.and_then(|before| before.user.clone()),
        }
    }

    fn converge(&self, reached: &mut Vec<VfConfig>, wanted: &[VfConfig]) -> Result<(), Error> {
        // A VMM may have started since the first look.
        self.check_holders(&self.vfs()?, reached, wanted)?;
        if self.vf_count() != wanted.len() {
            self.destroy()?;
            reached.clear();
            self.create(wanted)?;
            self.check_groups(wanted)?;
        }
        let processes = Processes::new(&*self.device.system);
        for (nth, (found, wanted)) in self.vfs()?.iter().zip(wanted).enumerate() {
            let before = reached.get(nth).cloned();
            match reached.get_mut(nth) {
                Some(config) => config.clone_from(wanted),
                None => reached.push(wanted.clone()),
            }
            self.take(&Step { nth, found, before: before.as_ref(), wanted }, &processes)?;
        }
        // Some drivers, such as iavf, make the interface well after they have taken the VF.
        let lent = (0..wanted.len()).filter(|&nth| wanted[nth].user.is_some());
        let lent = lent.map(|nth| self.vf(nth)).collect::<Result<Vec<_>, _>>()?;
        wait_until(|| lent.iter().all(|vf| vf.driver().is_none() || vf.path("net").exists()));
        Ok(())
    }
}
