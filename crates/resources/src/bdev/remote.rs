//! One writer for each remote disk. NBD and Ceph keep out no second one, so the topology has to.

use std::collections::BTreeMap;
use std::path::Path;

use super::nbd::NbdSpec;
use super::rbd::RbdSpec;
use engine::topology::{Id, Problem, Resource, Topology};

/// A disk, as far as its spelling tells.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Disk<'a> {
    Export(String),
    Image([Option<&'a Path>; 2], String),
}

/// A resource's remote disk, with the key that names it.
fn disk_of(resource: &Resource) -> Option<(&'static str, Disk<'_>)> {
    let export = |spec: &NbdSpec| ("uri", Disk::Export(spec.source()));
    let image = resource.spec::<RbdSpec>();
    let image = image.map(|spec| ("image", Disk::Image(spec.cluster(), spec.source())));
    image.or_else(|| resource.spec().map(export))
}

pub fn conflicts(topology: &Topology) -> Vec<Problem> {
    let (mut users, mut problems) = (BTreeMap::<_, (&Id, bool)>::new(), Vec::new());
    for (id, resource) in topology.section(crate::section::BDEV) {
        let Some((key, disk)) = disk_of(resource) else { continue };
        let (first, only_reads) = *users.entry(disk).or_insert((id, resource.is_read_only()));
        if first != id && !(only_reads && resource.is_read_only()) {
            let remedy = "give each its own disk, or make both read_only";
            let problem = Problem::new(format_args!("{first} is the same disk"), remedy);
            problems.push(problem.under(key).of(id));
        }
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::topology;

    #[test]
    fn a_remote_disk_is_shared_only_among_readers() {
        let verdict = |kind: &str, a: &str, b: &str| {
            let toml = format!("[bdev.a]\nkind = '{kind}'\n{a}\n[bdev.b]\nkind = '{kind}'\n{b}");
            conflicts(&topology(&toml)).iter().map(ToString::to_string).collect::<String>()
        };
        let (export, reader) = ("uri = 'nbd://b/x'", "uri = 'nbd://b:10809/x'\nread_only = true");
        for (a, b) in [(export, export), (export, reader), (reader, export)] {
            assert!(verdict("nbd", a, b).starts_with("bdev.b.uri: bdev.a is the same disk"));
        }
        assert_eq!(verdict("nbd", reader, reader), "");
        assert_eq!(verdict("nbd", export, "uri = 'nbd://b/y'"), "");

        let with = |more| verdict("rbd", "image = 'x'", &format!("image = 'x'\n{more}"));
        assert!(with("pool = 'rbd'").starts_with("bdev.b.image: bdev.a is the same disk"));
        for other in ["pool = 'p'", "namespace = 'n'", "snapshot = 's'", "config = 'c'"] {
            assert_eq!(with(other), "", "{other}");
        }
    }
}
