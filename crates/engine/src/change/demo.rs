//! How a demo makes room for real work.

use std::collections::BTreeSet;

use crate::Declared;
use crate::topology::{Id, Topology};

/// Whether `file` has the whole demo just as `config` prints it, and builds nothing on it.
pub(super) fn is_only_echoed(Declared { topology, demo }: &Declared, file: &Topology) -> bool {
    if demo.is_empty() {
        return true;
    }
    let others = file.resources.keys().filter(|id| !demo.contains(id)).cloned().collect();
    demo.iter().all(|id| file.resources.get(id) == topology.resources.get(id))
        && file.with_bases(&others).is_disjoint(demo)
}

/// Whatever of the demo the `named` resources replace or stand on becomes the user's, and is saved
/// from now on. The rest of it goes if it is in their way: a demo must never be the reason for a
/// refusal, nor come to serve a user's own bdev.
pub(super) fn give_way(declared: &mut Declared, named: &BTreeSet<Id>) {
    let Declared { topology, demo } = declared;
    let taken = topology.with_bases(named);
    demo.retain(|id| !taken.contains(id));

    let path = |id| Some(topology.resources.get(id)?.claim()?.path);
    let in_the_way: Vec<_> = (demo.iter())
        .filter(|&id| {
            topology.resources[id].bases().iter().any(|used| taken.contains(&used.base))
                || path(id).is_some_and(|own| named.iter().any(|other| path(other) == Some(own)))
        })
        .cloned()
        .collect();
    for id in in_the_way {
        demo.remove(&id);
        topology.resources.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use control_api::text::list;
    use serde_json::json;

    use super::*;
    use crate::Request;
    use crate::fake::registry;
    use crate::topology::examples::{self, id};

    fn demo() -> Topology {
        examples::topology(
            "bdev.demo = { kind = 'ram', size = '1M' }
             blk.demo = { bdev = 'demo', socket = 'demo.sock' }",
        )
    }

    /// What is served, then what is saved, once `request` follows the demo.
    fn after(request: Request) -> [String; 2] {
        let demo = Request::Demo { topology: demo() };
        let demo = demo.goal(&registry(), &Declared::default()).unwrap().declared;
        assert_eq!(demo.saved(), Topology::default());
        let declared = request.goal(&registry(), &demo).unwrap().declared;
        [&declared.topology, &declared.saved()].map(|it| list(it.resources.keys()))
    }

    fn after_applying(toml: &str) -> [String; 2] {
        after(Request::Apply { topology: examples::topology(toml), prune: false })
    }

    #[test]
    fn unrelated_resources_are_saved_without_the_demo() {
        assert_eq!(
            after_applying("bdev.a = { kind = 'ram', size = '1M' }"),
            ["bdev.a, bdev.demo, blk.demo", "bdev.a"]
        );
    }

    #[test]
    fn building_on_the_demos_bdev_adopts_it_and_ends_the_demos_device() {
        assert_eq!(
            after_applying("blk.a = { bdev = 'demo', socket = 's' }"),
            ["bdev.demo, blk.a"; 2]
        );
    }

    #[test]
    fn a_users_bdev_named_demo_is_not_served_on_the_demos_socket() {
        let keys = serde_json::from_value(json!({ "kind": "file", "path": "/secret" })).unwrap();
        assert_eq!(after(Request::Create { id: id("bdev.demo"), keys }), ["bdev.demo"; 2]);
    }

    #[test]
    fn a_users_device_may_take_the_demos_socket() {
        let toml = "bdev.a = { kind = 'ram', size = '1M' }
                    blk.a = { bdev = 'a', socket = 'demo.sock' }";
        assert_eq!(after_applying(toml), ["bdev.a, bdev.demo, blk.a", "bdev.a, blk.a"]);
    }

    #[test]
    fn applying_the_printed_config_does_not_save_the_demo() {
        for prune in [false, true] {
            let topology = demo();
            assert_eq!(after(Request::Apply { topology, prune }), ["bdev.demo, blk.demo", ""]);
        }
    }

    #[test]
    fn editing_the_demo_adopts_all_of_it() {
        let keys = serde_json::from_value(json!({ "size": "1G" })).unwrap();
        assert_eq!(
            after(Request::Set { id: id("bdev.demo"), kind: None, keys }),
            ["bdev.demo, blk.demo"; 2]
        );
    }
}
