//! Physical functions in `status`.

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use sriov::Pf;

use super::SriovSpec;
use super::keys::VfKeys;
use control_api::Health;
use control_api::tables::{Rows, table};
use engine::topology::value::Value;

#[derive(Deserialize, Serialize)]
struct PfStatus {
    /// How many the card has now.
    vfs_present: usize,
    vfs_passed_through: usize,
    /// Those that it should have.
    vfs: Vec<VfStatus>,
}

#[derive(Deserialize, Serialize)]
struct VfStatus {
    address: Option<String>,
    driver: Json,
    port: Option<String>,
    passed_through: bool,
}

pub(super) fn status(spec: &SriovSpec) -> Json {
    let pf = Pf::find(&spec.pf).ok();
    let vf = |(nth, keys): (usize, &VfKeys)| VfStatus {
        address: pf.as_ref().and_then(|pf| pf.vf_address(nth).ok()),
        driver: keys.driver.write(),
        port: spec.loans.get(&nth).map(|loan| loan.port.name.as_str().into()),
        passed_through: pf.as_ref().is_some_and(|pf| pf.is_passed_through(nth)),
    };
    let vfs: Vec<_> = spec.vfs().map(vf).collect();
    let vfs_passed_through = vfs.iter().filter(|vf| vf.passed_through).count();
    json!(PfStatus { vfs_present: pf.as_ref().map_or(0, Pf::vf_count), vfs_passed_through, vfs })
}

pub(super) fn status_table(rows: &Rows) -> String {
    let pfs = rows.with_health().map(|(name, health, pf): (_, Health, PfStatus)| {
        [
            name,
            health.describe("running", &[]),
            pf.vfs_present.to_string(),
            pf.vfs_passed_through.to_string(),
            pf.vfs.iter().filter(|vf| vf.port.is_some()).count().to_string(),
        ]
    });
    table(["SRIOV", "STATE", "VFS", "PASSED THROUGH", "PORTS"], pfs)
}
