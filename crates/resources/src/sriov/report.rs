//! Physical functions in `status`.

use control_api::status::{Details, SriovStatus, VfStatus};
use sriov::Pf;

use super::SriovSpec;
use super::keys::VfKeys;
use engine::topology::value::Value;

pub(super) fn status(spec: &SriovSpec) -> Details {
    let pf = Pf::find(&spec.pf).ok();
    let vf = |(nth, keys): (usize, &VfKeys)| VfStatus {
        address: pf.as_ref().and_then(|pf| pf.vf_address(nth).ok()),
        driver: keys.driver.write().as_str().map(Into::into),
        port: spec.claims.get(&nth).map(|claim| claim.port.name.as_str().into()),
        passed_through: pf.as_ref().is_some_and(|pf| pf.is_passed_through(nth)),
    };
    let vfs: Vec<_> = spec.vfs().map(vf).collect();
    let vfs_passed_through = vfs.iter().filter(|vf| vf.passed_through).count();
    SriovStatus { vfs_present: pf.as_ref().map_or(0, Pf::vf_count), vfs_passed_through, vfs }.into()
}
