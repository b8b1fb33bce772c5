//! The rules of how resources may be stacked, which hold on any host.

use std::collections::{BTreeMap, BTreeSet};

use super::{Id, Problem, Problems, Resource, Topology};
use crate::{Registry, Use};

const MAX_RESOURCES: usize = 4096;
/// A request passes through the layers by nested calls.
const MAX_LAYERS: usize = 16;

/// Checks the engine's own rules and those of the kinds in `registry`.
pub fn check(registry: &Registry, topology: &Topology) -> Result<(), Problems> {
    check_part(registry, topology, topology)
}

/// Checks a topology that was sound until `part` of it changed. That part has all that is above and
/// below what has changed, and whatever else uses the same bytes.
pub(crate) fn check_part(
    registry: &Registry,
    whole: &Topology,
    part: &Topology,
) -> Result<(), Problems> {
    if whole.resources.len() > MAX_RESOURCES {
        let cause = format!("there are more than {MAX_RESOURCES} resources");
        let problem = Problem::new(cause, "spread them over several daemons");
        let first_extra = whole.resources.keys().nth(MAX_RESOURCES);
        return Err(first_extra.into_iter().fold(problem, Problem::of).into());
    }
    let order = part.bottom_up();
    let mut problems = Problems::default();
    problems.extend(missing_bases(whole, part));
    problems.extend(cycle(part, &order));
    problems.extend(too_deep(&order));
    problems.extend(unsafe_sharing(&order));
    problems.extend(registry.stack_rules.iter().flat_map(|rule| rule(&order)));
    problems.extend(registry.rules.iter().flat_map(|rule| rule(whole)));
    problems.or(())
}

fn missing_bases(whole: &Topology, part: &Topology) -> impl Iterator<Item = Problem> {
    part.resources.iter().flat_map(move |(id, resource)| {
        let missing = move |used: &Use| Some(whole.find(&used.base).err()?.under(used.key).of(id));
        resource.bases().iter().filter_map(missing)
    })
}

/// Whatever could not be ordered uses something else that could not, so following those uses
/// must come round.
fn cycle(topology: &Topology, order: &[(&Id, &Resource)]) -> Option<Problem> {
    let mut stuck: BTreeSet<_> = topology.resources.keys().collect();
    for (id, _) in order {
        stuck.remove(id);
    }
    let mut trail = vec![(*stuck.first()?).clone()];
    loop {
        let id = trail.last()?;
        let used = topology.resources[id].uses().into_iter().find(|u| stuck.contains(&u.base))?;
        if let Some(start) = trail.iter().position(|seen| *seen == used.base) {
            let mut names: Vec<_> = trail[start..].iter().map(|id| id.name.as_str()).collect();
            if names.len() > MAX_LAYERS {
                names.splice(MAX_LAYERS.., ["..."]);
            }
            let cause = format!("the bdevs form a cycle, {} -> {}", names.join(" -> "), names[0]);
            let remedy = "base one of them on a bdev outside the cycle";
            return Some(Problem::new(cause, remedy).under(used.key).of(id));
        }
        trail.push(used.base);
    }
}

fn too_deep(order: &[(&Id, &Resource)]) -> Option<Problem> {
    let mut layers: BTreeMap<&Id, usize> = BTreeMap::new();
    for &(id, resource) in order.iter().filter(|(id, _)| !id.section.is_device()) {
        let below =
            resource.bases().iter().filter_map(|used| layers.get(&used.base)).max().copied();
        if below == Some(MAX_LAYERS) {
            let cause = format!("bdevs are stacked more than {MAX_LAYERS} deep");
            return Some(Problem::new(cause, "base this one lower down").of(id));
        }
        layers.insert(id, below.unwrap_or(0) + 1);
    }
    None
}

/// Two users may have the same bytes only if neither can write them.
fn unsafe_sharing(order: &[(&Id, &Resource)]) -> Problems {
    let mut problems = Problems::default();
    let mut read_only = BTreeSet::new();
    let mut earlier: BTreeMap<Id, Vec<(&Id, Use)>> = BTreeMap::new();
    for &(id, resource) in order {
        let uses = resource.uses();
        let on_read_only =
            !uses.is_empty() && uses.iter().all(|used| read_only.contains(&used.base));
        if on_read_only || resource.is_read_only() {
            read_only.insert(id);
        }
        for used in uses
            .into_iter()
            .filter(|used| !used.bytes.is_empty() && !read_only.contains(&used.base))
        {
            let others = earlier.entry(used.base.clone()).or_default();
            let clash = others
                .iter()
                .find(|(_, other)| (used.writes || other.writes) && used.overlaps(other));
            problems.extend(clash.map(|(rival, other)| sharing_problem(id, &used, rival, other)));
            others.push((id, used));
        }
    }
    problems
}

fn sharing_problem(id: &Id, used: &Use, rival: &Id, other: &Use) -> Problem {
    let bdev = &used.base;
    let problem = if id.section == bdev.section && rival.section == bdev.section {
        let from = used.bytes.start.max(other.bytes.start);
        Problem::new(
            format_args!("it overlaps {rival} on the writable {bdev}, from byte {from}"),
            "give each an offset and a size that keep them apart",
        )
    } else {
        Problem::new(
            format_args!("the writable {bdev} is already used by {rival}"),
            "give each its own bdev or split, or make every user read_only",
        )
    };
    problem.under(used.key).of(id)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::examples::topology;

    const RAM: &str = "bdev.disk = { kind = 'ram', size = '1M' }\n";

    fn verdict(toml: &str) -> String {
        check(&crate::fake::registry(), &topology(toml))
            .err()
            .map(|problems| problems.to_string())
            .unwrap_or_default()
    }

    fn split(name: impl std::fmt::Display, base: impl std::fmt::Display, more: &str) -> String {
        format!("bdev.{name} = {{ kind = 'split', base = '{base}'{more} }}\n")
    }

    fn blk(name: &str, bdev: &str, read_only: bool) -> String {
        format!("blk.{name} = {{ bdev = '{bdev}', socket = '{name}', read_only = {read_only} }}\n")
    }

    #[test]
    fn a_missing_base_gets_the_nearest_name() {
        assert_eq!(
            verdict(&[RAM, &split("a", "dsik", "")].concat()),
            "bdev.a.base: there is no bdev named \"dsik\"; did you mean \"disk\"?"
        );
    }

    #[test]
    fn a_cycle_is_spelled_out_without_those_that_only_hang_on_it() {
        let toml = [split("a", "b", ""), split("b", "c", ""), split("c", "b", "")].concat();
        assert!(verdict(&toml).contains("cycle, b -> c -> b;"));
        assert!(verdict(&split("a", "a", "")).contains("cycle, a -> a;"));
    }

    #[test]
    fn a_bdev_is_shared_only_among_readers() {
        let pair = |a, b| verdict(&[RAM, &blk("a", "disk", a), &blk("b", "disk", b)].concat());
        assert_eq!(pair(true, true), "");
        for (a, b) in [(true, false), (false, true), (false, false)] {
            assert!(pair(a, b).starts_with("blk.b.bdev: the writable bdev.disk is already used"));
        }
    }

    #[test]
    fn everything_on_a_read_only_file_is_a_reader() {
        let file = "bdev.disk = { kind = 'file', path = 'f', read_only = true }\n";
        let users = [split("a", "disk", ""), split("b", "disk", ""), blk("x", "a", false)];
        assert_eq!(verdict(&[file, &users.concat(), &blk("y", "a", false)].concat()), "");
    }

    #[test]
    fn splits_may_touch_but_not_overlap() {
        let pair = |a, b| verdict(&[RAM, &split("a", "disk", a), &split("b", "disk", b)].concat());
        assert_eq!(pair(", size = '4K'", ", offset = '4K'"), "");
        assert!(pair(", size = '8K'", ", offset = '4K'").contains("overlaps bdev.a"));
        assert!(pair("", ", offset = '4K', size = '4K'").contains("from byte 4096"));
        let under_a_split = [RAM, &split("a", "disk", ""), &blk("x", "disk", true)].concat();
        assert!(verdict(&under_a_split).contains("already used by bdev.a"));
    }

    #[test]
    fn depth_and_count_are_bounded() {
        let tower = |top: usize| {
            let splits = (1..=top).map(|n| split(n, n - 1, ""));
            verdict(&splits.chain([RAM.replace("disk", "0")]).collect::<String>())
        };
        assert_eq!(tower(MAX_LAYERS - 1), "");
        assert!(tower(MAX_RESOURCES - 1).starts_with("bdev.16: bdevs are stacked more than 16"));
        assert!(tower(MAX_RESOURCES).contains("more than 4096 resources"));
    }
}
