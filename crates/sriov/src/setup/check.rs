//! What can be known to fail before anything is changed.

use super::vf::Step;
use crate::holder::Processes;
use crate::{Error, Holder, Pf, Vf, VfConfig, vfio};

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

    pub(super) fn check_holders(
        &self,
        found: &[Vf],
        before: &[VfConfig],
        wanted: &[VfConfig],
    ) -> Result<(), Error> {
        let processes = Processes::new(&*self.device.system);
        let (had, wants) = (found.len(), wanted.len());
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
            let holder = match (processes.holder(&self.vf(nth)?), user) {
                // It is the user that set the interface up.
                (None | Some(Holder::Interface(_)), Some(user)) => {
                    (stays && had != wants).then(|| Holder::User(user.clone()))
                }
                (holder, _) => holder,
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
