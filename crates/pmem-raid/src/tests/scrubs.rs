//! What a scrub overwrites, and what it only reports.

use std::time::Duration;

use super::fixture::*;
use crate::geometry::ROW_BYTES;
use crate::{Array, Level, Quorum, Trust};

const SIZE: usize = MIB / 2;
const ROW: u64 = 5;

/// Damages one row on each of `members`, each in its own way, and returns the row's offset there.
fn rot(disks: &Disks, array: &Array, members: &[usize]) -> u64 {
    let at = array.shared.geometry.data_start + ROW * ROW_BYTES;
    members.iter().for_each(|&n| disks.0[n].write(at, &noise(9 + n as u64, 512)));
    at
}

fn data_areas(disks: &Disks, array: &Array) -> Vec<Vec<u8>> {
    let start = array.shared.geometry.data_start as usize;
    disks.0.iter().map(|disk| disk.image().split_off(start)).collect()
}

fn settle(array: &Array, trust: &Trust) {
    array.scrub_trusting(trust).unwrap();
    assert_eq!((await_rest(array).mismatches, scrub(array, false)), (Vec::new(), 0));
}

fn names(members: &[usize]) -> Vec<String> {
    members.iter().map(usize::to_string).collect()
}

#[test]
fn a_majority_of_mirrors_and_raid_6_put_any_one_member_right() {
    for (level, members) in [(Level::Raid1, 3), (Level::Raid6, 6)] {
        let disks = Disks::mapped(members, SIZE);
        let (array, data) = disks.filled(&options(level), members);
        let start = array.shared.geometry.data_start;
        (0..members).for_each(|n| disks.0[n].write(start + n as u64 * ROW_BYTES, &noise(9, 512)));
        let found = [false, true, false].map(|repair| scrub(&array, repair));
        assert_eq!(found, [members as u64, members as u64, 0], "{level}");
        assert!(contents(&array) == Ok(data));
    }
}

#[test]
fn what_is_not_proven_is_reported_and_left_until_the_operator_decides() {
    use Level::{Raid1, Raid5, Raid6, Raid10};
    for (level, members, rotten, trust) in [
        (Raid1, 2, &[0][..], Trust::Mirrors(names(&[1]))),
        (Raid1, 3, &[0, 1], Trust::Mirrors(names(&[2]))),
        (Raid1, 4, &[0, 1], Trust::AllBut(names(&[0, 1]))),
        (Raid10, 4, &[2], Trust::Mirrors(names(&[0, 3]))),
        (Raid5, 3, &[1], Trust::AllBut(names(&[1]))),
        (Raid5, 3, &[0], Trust::Data),
        (Raid6, 5, &[0, 1], Trust::AllBut(names(&[0, 1]))),
    ] {
        let disks = Disks::block(members, SIZE);
        let (array, data) = disks.filled(&options(level), members);
        let (intact, at) = (data_areas(&disks, &array), rot(&disks, &array, rotten));
        let before = data_areas(&disks, &array);
        assert_eq!(scrub(&array, true), 1, "{level}");
        assert!(data_areas(&disks, &array) == before, "{level}");
        drop(array);

        let array = disks.open(&options(level), !0).unwrap();
        let [mismatch] = &array.status().mismatches[..] else { panic!("{level}") };
        assert_eq!(mismatch.member_bytes, at..at + ROW_BYTES);
        assert!(rotten.iter().all(|slot| mismatch.slots.contains(slot)));
        let read = contents(&array).unwrap();
        let mut wrong = (0..data.len()).filter(|&at| read[at] != data[at]);
        assert!(wrong.all(|at| mismatch.bytes.contains(&(at as u64))), "{level}");
        settle(&array, &trust);
        assert!(data_areas(&disks, &array) == intact, "{level}");
    }
}

#[test]
fn a_row_that_cannot_be_read_is_not_written_from_members_that_disagree() {
    for (level, members) in [(Level::Raid1, 3), (Level::Raid6, 5)] {
        let disks = Disks::block(members, SIZE);
        let (array, _) = disks.filled(&options(level), members);
        let at = rot(&disks, &array, &[0]);
        let before = data_areas(&disks, &array);
        disks.0[1].spoil(at);
        assert_eq!(scrub(&array, true), 1);
        contents(&array).unwrap();
        disks.0[1].fail_if(|_| false);
        assert!(data_areas(&disks, &array) == before, "{level}");
    }
}

#[test]
fn a_member_that_was_rebuilt_from_damage_does_not_outvote_the_good_copy() {
    for (level, members) in [(Level::Raid1, 3), (Level::Raid6, 5)] {
        let disks = Disks::block(members + 1, SIZE);
        let (array, data) = disks.filled(&options(level), members);
        array.fail("1").unwrap();
        rot(&disks, &array, &[0]);
        array.add(disks.member(members), false).unwrap();
        assert_eq!(await_rest(&array).mismatches.len(), 1);
        let before = data_areas(&disks, &array);
        assert!(scrub(&array, true) == 1 && data_areas(&disks, &array) == before, "{level}");
        settle(&array, &Trust::AllBut(names(&[0, members])));
        assert!(contents(&array) == Ok(data));
    }
}

#[test]
fn trust_that_can_settle_nothing_is_refused() {
    let (mirror, _) = Disks::block(2, SIZE).filled(&options(Level::Raid1), 2);
    let (parity, _) = Disks::block(3, SIZE).filled(&options(Level::Raid5), 3);
    for (array, trust, words) in [
        (&mirror, Trust::Data, "no parity"),
        (&mirror, Trust::Mirrors(names(&[0, 1])), "only one"),
        (&mirror, Trust::Mirrors(names(&[7])), "no member"),
        (&parity, Trust::Mirrors(names(&[0])), "no one member"),
        (&parity, Trust::AllBut(names(&[0, 1])), "distrust fewer"),
    ] {
        assert_refused(array.scrub_trusting(&trust), words);
    }
}

#[test]
fn a_replica_that_was_copied_from_another_has_no_vote_until_a_scrub_has_checked_it() {
    let disks = Disks::block(4, SIZE);
    let options = options(Level::Raid1).quorum(Quorum::new(2).max_lag(Duration::MAX));
    let (array, data) = disks.filled(&options, 3);
    array.fail("2").unwrap();
    array.add(disks.member(3), false).unwrap();
    await_status(&array, |status| status.active == 3);
    // It would have this damage if its source had had it.
    let at = rot(&disks, &array, &[0]);
    disks.0[3].write(at, &disks.0[0].read(at, 512));
    drop(array);
    let slots = disks.0[1].read(2048, 512);
    let last_words = Vec::from_iter(slots.chunks(64).take(3).map(|slot| &slot[56..]));
    assert_eq!(last_words, [0_u64, 0, 1].map(u64::to_le_bytes));

    let array = disks.open(&options, 0b1011).unwrap();
    let before = data_areas(&disks, &array);
    assert!(scrub(&array, true) == 1 && data_areas(&disks, &array) == before);
    settle(&array, &Trust::Mirrors(names(&[1])));
    rot(&disks, &array, &[0]);
    assert_eq!([scrub(&array, true), scrub(&array, false)], [1, 0]);
    assert!(contents(&array) == Ok(data));
}

#[test]
fn a_majority_overwrites_no_trusted_mirror_and_a_distrusted_one_has_no_vote() {
    let disks = Disks::block(3, SIZE);
    let (array, data) = disks.filled(&options(Level::Raid1), 3);
    let at = rot(&disks, &array, &[0]);
    disks.0[1].write(at, &disks.0[0].read(at, 512));
    let before = data_areas(&disks, &array);
    array.scrub_trusting(&Trust::Mirrors(names(&[2]))).unwrap();
    assert!(await_rest(&array).mismatches.len() == 1 && data_areas(&disks, &array) == before);
    settle(&array, &Trust::AllBut(names(&[0, 1])));
    assert!(contents(&array) == Ok(data));
}

#[test]
fn recovery_from_a_kill_leaves_the_rows_that_a_scrub_has_listed() {
    let disks = Disks::block(2, SIZE);
    let (array, data) = disks.filled(&options(Level::Raid1), 2);
    rot(&disks, &array, &[0]);
    assert_eq!(scrub(&array, true), 1);
    let killed: Vec<_> = disks.0.iter().map(Disk::image).collect();
    drop(array);
    disks.0.iter().zip(&killed).for_each(|(disk, image)| disk.write(0, image));

    let array = disks.open(&options(Level::Raid1), !0).unwrap();
    assert_eq!(array.status().mismatches.len(), 1);
    settle(&array, &Trust::Mirrors(names(&[1])));
    assert!(contents(&array) == Ok(data));
}
