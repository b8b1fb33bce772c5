//! The checks that are made before anything is changed.

use super::vf::Step;
use crate::holder::Processes;
use crate::{Driver, Error, Holder, Pf, Vf, VfConfig, vfio};

impl Pf {
    /// Foresees what [`apply`](Self::apply) would refuse, and changes nothing. Which settings a card
    /// takes, and the IOMMU groups of VFs that do not exist yet, show only by trying.
    pub fn check(&self, before: &[VfConfig], wanted: &[VfConfig]) -> Result<(), Error> {
        if wanted.len() > self.max_vfs() {
            let (pf, most) = (self.name().into(), self.max_vfs());
            return Err(Error::TooMany { pf, most, wanted: wanted.len() });
        }
        if let Some(vf) = wanted.iter().position(|config| config.driver.is_vfio()) {
            self.device.iommu_group().ok_or(Error::NoIommu(vf))?;
        }
        let found = self.vfs()?;
        self.check_holders(&found, before, wanted)?;
        if found.len() == wanted.len() { self.check_groups(wanted) } else { Ok(()) }
    }

    /// Whether the card's VFs are still as [`apply`](Self::apply) would leave them. A VF that no
    /// driver of the kernel's has taken counts, since there may be none.
    pub fn has(&self, wanted: &[VfConfig]) -> Result<bool, Error> {
        let found = self.vfs()?;
        let is_kept = |(nth, (found, wanted)): (usize, (&Vf, &VfConfig))| {
            let (step, bound) = (Step { nth, found, before: None, wanted }, &found.function.driver);
            let owner = || self.vf(nth).ok().and_then(|vf| vfio::owner(&vf));
            (wanted.driver.is_met_by(bound.as_deref())
                || wanted.driver == Driver::Kernel && bound.is_none())
                && step.settings() == found.settings
                && (wanted.owner.is_none() || !wanted.is_vfio() || wanted.owner == owner())
        };
        Ok(found.len() == wanted.len() && found.iter().zip(wanted).enumerate().all(is_kept))
    }

    pub(super) fn check_holders(
        &self,
        found: &[Vf],
        before: &[VfConfig],
        wanted: &[VfConfig],
    ) -> Result<(), Error> {
        let processes = Processes::new(&*self.device.system);
        let (had, wants) = (found.len(), wanted.len());
        // If their number has been changed from outside, no user has been given these.
        let are_lent = before.len() == had;
        for (nth, found) in found.iter().enumerate() {
            let (before, wanted) = (before.get(nth), wanted.get(nth));
            let change = match wanted {
                _ if wants == 0 => "the VFs would be destroyed".into(),
                Some(wanted) if had == wants => match (Step { nth, found, before, wanted }) {
                    step if step.resets() => "this change resets a VF".into(),
                    _ => continue,
                },
                _ => format!("Linux destroys all {had} VFs to make {wants}"),
            };
            let user = before.and_then(|before| before.user.as_ref());
            let stays = wanted.is_some_and(|wanted| wanted.user.as_ref() == user);
            let holder = processes.holder(&self.vf(nth)?);
            // The calling program's own user has set the interface up.
            let holder = match user.filter(|_| holder.as_ref().is_none_or(Holder::is_interface)) {
                Some(_) if !stays || had == wants => None,
                Some(user) if are_lent => Some(Holder::user(user)),
                _ => holder,
            };
            if let Some(holder) = holder {
                return Err(Error::InUse { vf: nth, holder, change });
            }
        }
        Ok(())
    }

    pub(super) fn check_groups(&self, wanted: &[VfConfig]) -> Result<(), Error> {
        let passed = || (0..wanted.len()).filter(|&nth| wanted[nth].driver.is_vfio());
        let joining = passed().map(|nth| self.vf_address(nth)).collect::<Result<Vec<_>, _>>()?;
        passed().try_for_each(|nth| vfio::check_group(&self.vf(nth)?, nth, &joining))
    }
}
