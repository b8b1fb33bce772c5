//! The resources for which a request sets aside the guards on stored data, each by its name.

use std::collections::BTreeSet;

use crate::topology::{Id, Problem, Topology};
use control_api::text::{list, quoted};

/// The resources, by name, for which a request sets aside the guards on stored data.
#[derive(Clone, Debug, Default)]
pub struct Consent {
    /// These may be made afresh, which destroys whatever their storage holds instead.
    pub erase: Vec<String>,
    /// These may serve what their storage holds now, though that is another or an older copy.
    pub adopt: Vec<String>,
}

impl Consent {
    /// The resources that `names` stand for. Each is a name, or an id such as `pool.main`.
    pub(crate) fn resolve(
        flag: &str,
        names: &[String],
        current: &Topology,
        desired: &Topology,
    ) -> Result<BTreeSet<Id>, Problem> {
        let resolve = |name: &String| {
            let ids = current.resources.keys().chain(desired.resources.keys());
            let is_meant = |id: &&Id| id.name.as_str() == name || id.to_string() == *name;
            let found: BTreeSet<_> =
                ids.filter(|id| id.section.stores_data()).filter(is_meant).collect();
            let given = format!("--{flag} {}", quoted(name));
            match found.first() {
                Some(&id) if found.len() == 1 => Ok(id.clone()),
                Some(_) => Err(Problem::new(
                    format_args!("{given} could mean several things"),
                    format_args!("give one of {}", list(&found)),
                )),
                None => {
                    Err(Problem::new(format_args!("{given} names no bdev or pool"), "correct it"))
                }
            }
        };
        names.iter().map(resolve).collect()
    }
}
