//! What may stand on a file that passes between daemons.

use crate::section;
use std::collections::BTreeMap;

use super::file::is_migratable;
use engine::topology::{Id, Problem, Resource};

/// The kinds of bdev that keep nothing of their base in memory, and write it only for a guest.
const STATELESS: [&str; 2] = ["split", "crypt"];

/// `order` has each resource after its bases.
pub fn conflicts(order: &[(&Id, &Resource)]) -> Vec<Problem> {
    let (mut files, mut problems) = (BTreeMap::<&Id, &Id>::new(), Vec::new());
    for &(id, resource) in order {
        if is_migratable(resource) {
            files.insert(id, id);
        }
        let mut uses = resource.uses().into_iter();
        let Some((key, file)) = uses.find_map(|used| Some((used.key, *files.get(&used.base)?)))
        else {
            continue;
        };
        if resource.kind().is_some_and(|kind| STATELESS.contains(&kind)) {
            files.insert(id, file);
        } else if ![section::BLK, section::SCSI].contains(&id.section) {
            let cause = format!(
                "{file} is migratable, and this would not notice another daemon writing it"
            );
            let remedy = "put only split, crypt, blk and scsi on that file, or turn migratable off";
            problems.push(Problem::new(cause, remedy).under(key).of(id));
        }
    }
    problems
}
