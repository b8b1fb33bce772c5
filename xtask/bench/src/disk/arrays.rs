//! Writes to arrays whose members are files of one disk, against one such file.

use anyhow::Result;

use super::files::{Caching, Files, Load};
use super::turns::against_best;
use super::{MIB, SPAN, row};
use crate::pairs::Pair;
use crate::{Bench, Comparison};

/// This is more than a member's superblocks and log take.
const METADATA: usize = 20 * MIB;

#[derive(Clone, Copy)]
struct Array {
    level: &'static str,
    members: &'static [&'static str],
}

const RAID1: Array = Array { level: "raid1", members: &["a", "b"] };
const RAID5: Array = Array { level: "raid5", members: &["a", "b", "c"] };

pub(super) fn comparisons() -> Vec<Comparison> {
    let cases: [(_, _, _, _, Load); 3] = [
        ("array1-write", "IOPS", [0.42, 0.5], RAID1, |disk| disk.overwrite()),
        ("array5-write", "IOPS", [0.18, 0.25], RAID5, |disk| disk.overwrite()),
        ("array5-write-1m", "MiB/s", [0.5, 0.66], RAID5, |disk| disk.write_in_order()),
    ];
    let with = |(suffix, against, caching)| {
        cases.map(|(name, unit, targets, array, load)| {
            let name = format!("{name}{suffix}");
            row(&name, against, unit, targets, move |it| measure(it, array, caching, load))
        })
    };
    let cachings =
        [("", "one file", Caching::Default), ("-direct", "one direct file", Caching::Direct)];
    cachings.into_iter().flat_map(with).collect()
}

fn measure(bench: &Bench, array: Array, caching: Caching, load: Load) -> Result<Vec<Pair>> {
    let Array { level, members } = array;
    let bdev = format!("bdev.disk = {{ kind = 'raid', level = '{level}', members = {members:?} }}");
    // Both levels give one member's worth to redundancy.
    let size = SPAN / (members.len() - 1) + METADATA;
    let array = Files::new(bench, caching, members, size, &bdev)?;
    let file = Files::one(bench, caching)?;
    against_best(bench, || load(array.disk()), &[file], |file| load(file.disk()))
}
