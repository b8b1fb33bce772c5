//! Assembly, and members that fail, return, diverge and are replaced.

use bdev::{Bdev, Op};

use super::fixture::*;
use crate::MemberState::{Active, Failed, Foreign, Missing, Replaced, Spare};
use crate::geometry::{ROW_BYTES, bit};
use crate::{Health, Level, Member, Task};

const SIZE: usize = 2 * MIB;

#[test]
fn nothing_is_created_over_data_without_force_wherever_that_data_lies() {
    for at in [0, 1024, MIB, SIZE - 512] {
        let disks = Disks::block(3, SIZE);
        disks.0[1].write(at as u64, &[7; 512]);
        let before: Vec<_> = disks.0.iter().map(Disk::image).collect();
        let refusal = format!("\"1\" is not blank: it has data at byte {at};");
        assert_refused(disks.open(&options(Level::Raid5), !0), &refusal);
        assert!(disks.0.iter().map(Disk::image).eq(before));

        let array = disks.open(&options(Level::Raid5).force(true), !0).unwrap();
        assert!(contents(&array).unwrap().iter().all(|&byte| byte == 0));
        assert_eq!((array.was_created(), array.status().progress), (true, None));
    }
}

#[test]
fn an_array_that_should_exist_is_never_created_and_force_keeps_one_that_does() {
    let disks = Disks::block(2, SIZE);
    let known = options(Level::Raid1).existing(true).force(true);
    assert_refused(disks.open(&known, !0), "it is not made afresh");
    let (array, data) = disks.filled(&options(Level::Raid1), 2);
    let id = array.id();
    drop(array);
    let array = disks.open(&options(Level::Raid1).force(true), !0).unwrap();
    assert!(array.id() == id && !array.was_created() && contents(&array) == Ok(data));
}

#[test]
fn an_erased_array_leaves_blank_members() {
    let disks = Disks::mapped(3, SIZE);
    disks.open(&options(Level::Raid5), !0).unwrap().erase().unwrap();
    assert!(disks.0.iter().all(|disk| disk.image() == vec![0; SIZE]));
}

#[test]
fn a_wrong_shape_is_refused() {
    let disks = Disks::block(4, SIZE);
    assert_refused(disks.open(&options(Level::Raid5), 0b11), "raid5 takes 3 to 32 members, not 2");
    assert_refused(disks.open(&options(Level::Raid10), 0b111), "an even number of 4");
    assert_refused(disks.open(&options(Level::Raid0).stripe(6000), !0), "a power of two");
    assert_refused(disks.open(&options(Level::Raid0).stripe(2 << 20), !0), "no room for the logs");
    assert_refused(options(Level::Raid1).open([0, 0].map(|n| disks.member(n))), "listed twice");
    let lame = [disks.member(0), Member::missing("gone", "no such file")];
    assert_refused(options(Level::Raid1).open(lame), "\"gone\" is missing: no such file");
    drop(disks.open(&options(Level::Raid5), 0b111).unwrap());
    assert_refused(disks.open(&options(Level::Raid0), 0b111), "level raid5, not raid0");
    assert_refused(disks.open(&options(Level::Raid5), !0), "3 members, not 4");
    assert_refused(disks.open(&options(Level::Raid5).stripe(4096), 0b111), "8192 bytes, not 4096");
}

#[test]
fn a_linear_array_uses_all_of_members_that_differ_in_size() {
    let disks = Disks([MIB, 3 * MIB].map(|size| Disks::mapped(1, size).0.remove(0)).into());
    let (array, data) = disks.filled(&options(Level::Linear), 2);
    assert!(data.len() > 4 * MIB - MIB / 4 && contents(&array) == Ok(data));
}

#[test]
fn a_foreign_member_is_refused_or_left_out_and_never_written() {
    let disks = Disks::block(6, SIZE);
    let (own, data) = disks.filled(&options(Level::Raid5), 3);
    drop((own, disks.open(&options(Level::Raid5), 0b111_000).unwrap()));
    let before = disks.0[3].image();
    assert_refused(disks.open(&options(Level::Raid5), 0b1011), "a member of the raid5 array");
    let known = options(Level::Raid5).existing(true);
    assert_refused(disks.open(&known, 0b1001), "hold different arrays");
    let array = disks.open(&known, 0b1011).unwrap();
    assert_eq!((state(&array, 3), array.status().health), (Foreign, Health::Degraded));
    assert_refused(array.add(disks.member(3), false), "is not blank");
    assert!(disks.0[3].image() == before);
    array.add(disks.member(3), true).unwrap();
    assert!(scrub(&array, false) == 0 && contents(&array) == Ok(data));
}

#[test]
fn an_array_with_an_id_is_never_outvoted_or_replaced_by_another() {
    let disks = Disks::block(6, SIZE);
    let (own, data) = disks.filled(&options(Level::Raid1), 3);
    let known = options(Level::Raid1).id(own.id()).force(true);
    drop((own, disks.open(&options(Level::Raid1), 0b111_000).unwrap()));
    assert_refused(disks.open(&known, 0b111_000), "holds another");
    let array = disks.open(&known, 0b011_001).unwrap();
    assert_eq!([0, 3, 4].map(|n| state(&array, n)), [Active, Foreign, Foreign]);
    assert!(contents(&array) == Ok(data));
}

#[test]
fn a_clean_stop_leaves_the_logs_blank_and_the_next_start_writes_nothing() {
    for (level, members) in SHAPES {
        for disks in Disks::both(members, SIZE) {
            let geometry = disks.filled(&options(level), members).0.shared.geometry.clone();
            let before: Vec<_> = disks.0.iter().map(Disk::image).collect();
            let headers = geometry.header(0, 0) as usize..geometry.payload(0) as usize;
            let is_blank = |image: &Vec<u8>| image[headers.clone()].chunks(4096).all(|h| h[0] == 0);
            assert!(before.iter().all(is_blank), "{level}");
            drop(disks.open(&options(level), !0).unwrap());
            assert!(disks.0.iter().map(Disk::image).eq(before), "{level}");
        }
    }
}

#[test]
fn a_member_that_was_missing_catches_up_by_itself_on_only_what_changed() {
    for (level, members) in SHAPES.into_iter().filter(|(level, _)| level.is_redundant()) {
        for disks in Disks::both(members, SIZE) {
            let (array, mut data) = disks.filled(&options(level), members);
            drop(array);
            let others = (1..members).map(|n| disks.member(n));
            let array = options(level).open(others.chain([Member::missing("0", "gone")])).unwrap();
            assert_eq!((state(&array, 0), array.status().health), (Missing, Health::Degraded));
            [0, MIB].into_iter().for_each(|at| change(&array, &mut data, at, 65536));
            drop(array);

            let array = disks.open(&options(level), !0).unwrap();
            let copied = await_rest(&array).rebuilt;
            assert!((1..=2 * 65536 + 16384).contains(&copied), "{level} copied {copied}");
            assert_eq!(scrub(&array, false), 0);
            array.fail("1").unwrap();
            assert!(contents(&array) == Ok(data));
        }
    }
}

#[test]
fn an_old_copy_of_a_member_is_recognised_and_rebuilt_whole() {
    let disks = Disks::mapped(3, SIZE);
    let (array, mut data) = disks.filled(&options(Level::Raid5), 3);
    drop(array);
    let old = disks.0[1].image();
    change(&disks.open(&options(Level::Raid5), !0).unwrap(), &mut data, 0, MIB);
    disks.0[1].write(0, &old);
    assert_refused(disks.open(&options(Level::Raid5), 0b11), "\"1\" is stale (it is an old copy");
    let array = disks.open(&options(Level::Raid5), !0).unwrap();
    assert!(contents(&array) == Ok(data) && scrub(&array, false) == 0);
    assert_eq!(array.status().rebuilt, array.shared.geometry.rows[0] * ROW_BYTES);
}

#[test]
fn mirrors_that_diverged_are_refused_until_one_is_given_up() {
    let (disks, options) = (Disks::block(2, SIZE), options(Level::Raid1));
    let (array, mut data) = disks.filled(&options, 2);
    drop(array);
    change(&disks.open(&options, bit(1)).unwrap(), &mut data.clone(), 4096, 512);
    for rounds in [1, 3] {
        (0..rounds)
            .for_each(|_| change(&disks.open(&options, bit(0)).unwrap(), &mut data, MIB, 512));
        assert_refused(disks.open(&options.clone().force(true), !0), "have diverged");
    }
    let array = disks.open(&options, bit(0)).unwrap();
    assert_refused(array.add(disks.member(1), false), "\"0\" and \"1\" have diverged");
    array.add(disks.member(1), true).unwrap();
    await_rest(&array);
    array.fail("0").unwrap();
    assert!(contents(&array) == Ok(data));
}

#[test]
fn a_failed_member_stays_out_across_a_restart_and_the_last_copy_cannot_be_failed() {
    let disks = Disks::mapped(3, SIZE);
    let (array, data) = disks.filled(&options(Level::Raid5), 3);
    array.fail("2").unwrap();
    assert_refused(array.fail("0"), "without \"0\" the array would lose data");
    assert_refused(array.fail("9"), "no member \"9\"; it has \"0\", \"1\", \"2\"");
    assert_refused(array.add(disks.member(0), true), "in service already");
    assert_refused(array.scrub(true), "degraded");
    drop(array);
    let array = disks.open(&options(Level::Raid5), !0).unwrap();
    assert_eq!(state(&array, 2), Failed);
    array.add(disks.member(2), false).unwrap();
    assert_eq!((await_rest(&array).rebuilt, state(&array, 2)), (0, Active));
    assert!(contents(&array) == Ok(data));
}

#[test]
fn an_idle_array_lets_go_of_a_member_that_is_removed() {
    let disks = Disks::mapped(3, SIZE);
    let (array, _) = disks.filled(&options(Level::Raid5), 3);
    array.fail("2").and_then(|()| array.remove("2")).unwrap();
    let Disk::Mapped(pmem) = &disks.0[2] else { panic!() };
    await_status(&array, |_| std::sync::Arc::strong_count(pmem) == 1);
}

#[test]
fn a_spare_takes_the_place_of_a_member_that_fails_a_write() {
    let disks = Disks::block(4, SIZE);
    let options = options(Level::Raid5).spare(disks.member(3));
    let (array, mut data) = disks.filled(&options, 3);
    assert_eq!(state(&array, 3), Spare);
    disks.0[0].fail_if(|request| request.op() == Op::Write);
    change(&array, &mut data, 0, 65536);
    await_status(&array, |status| status.health == Health::Healthy);
    drop(array);
    let array = disks.open(&options, 0b111).unwrap();
    assert_eq!([0, 3].map(|n| state(&array, n)), [Replaced, Active]);
    array.fail("1").unwrap();
    assert!(contents(&array) == Ok(data));
}

#[test]
fn a_rebuild_is_throttled_shows_its_time_left_and_resumes_after_a_restart() {
    let disks = Disks::mapped(3, SIZE);
    let (array, data) = disks.filled(&options(Level::Raid1), 2);
    array.fail("1").unwrap();
    array.set_rebuild_rate(4096);
    array.add(disks.member(2), false).unwrap();
    let started = await_status(&array, |status| status.progress.as_ref().unwrap().done > 0);
    let progress = started.progress.unwrap();
    assert_eq!((progress.task, progress.total), (Task::Rebuild, data.len() as u64));
    assert!(progress.time_left.unwrap().as_secs() > 300 && started.health == Health::Rebuilding);
    drop(array);

    let array = disks.open(&options(Level::Raid1), 0b101).unwrap();
    assert!(await_rest(&array).rebuilt <= progress.total - progress.done);
    array.fail("0").unwrap();
    assert!(contents(&array) == Ok(data));
}

#[test]
fn a_rebuild_waits_at_a_row_that_cannot_be_read() {
    let disks = Disks::block(3, SIZE);
    let (array, mut data) = disks.filled(&options(Level::Raid1), 2);
    array.fail("1").unwrap();
    disks.0[0].spoil(array.shared.geometry.data_start + MIB as u64);
    array.add(disks.member(2), false).unwrap();
    await_status(&array, |status| status.progress.as_ref().unwrap().problem.is_some());
    assert_eq!(contents(&array), Err(EIO));
    change(&array, &mut data, MIB, 4096);
    array.set_rebuild_rate(1 << 40);
    assert!(scrub(&array, false) == 0 && contents(&array) == Ok(data));
}

#[test]
fn what_cannot_be_read_is_worked_out_and_written_again() {
    for (level, members) in SHAPES.into_iter().filter(|(level, _)| level.is_redundant()) {
        let disks = Disks::block(members, MIB / 2);
        let (array, data) = disks.filled(&options(level), members);
        let start = array.shared.geometry.data_start;
        (0..members).for_each(|n| disks.0[n].spoil(start + n as u64 * ROW_BYTES));
        assert!(contents(&array) == Ok(data.clone()));
        assert!(array.status().members.iter().any(|member| member.repaired == 1), "{level}");
        assert_eq!(scrub(&array, false), 0);
        let is_repaired =
            |m: &crate::MemberStatus| (m.state, m.read_errors, m.repaired) == (Active, 1, 1);
        assert!(array.status().members.iter().all(is_repaired), "{:#?}", array.status());
    }
}

#[test]
fn members_too_large_to_examine_are_protected_while_their_first_sync_runs() {
    for disks in Disks::both(5, MIB / 2) {
        let array = disks.open(&options(Level::Raid6).rebuild_rate(1), !0).unwrap();
        let start = array.shared.geometry.data_start + 4 * ROW_BYTES;
        (0..5).for_each(|n| disks.0[n].write(start, &noise(n as u64, MIB / 4)));
        let mut state = array.shared.state();
        state.table.synced = 0;
        array.shared.change(&mut state);
        drop(state);
        let (mut session, data, mut seen) = (array.session().unwrap(), noise(7, 5120), [0; 5120]);
        session.write(200 << 10, &data).unwrap();
        assert_eq!(array.status().progress.unwrap().task, Task::Sync);
        drop((session, array));
        for present in [0b00111, 0b11100, 0b10101, 0b11010] {
            let array = disks.open(&options(Level::Raid6), present).unwrap();
            array.session().unwrap().read(200 << 10, &mut seen).unwrap();
            assert!(seen == *data);
        }
        assert_eq!(scrub(&disks.open(&options(Level::Raid6), !0).unwrap(), false), 0);
    }
}

#[test]
fn what_a_start_after_a_crash_reads_does_not_grow_with_the_capacity() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::stepped::SteppedArray;

    let read_at_start = |level, size: u64| {
        let folder = tempfile::tempdir().unwrap();
        let path = |n: usize| folder.path().join(n.to_string());
        let open =
            |n| Arc::new(bdev::File::options().size(size).create(true).open(&path(n)).unwrap());
        drop(options(level).open((0..3).map(|n| Member::file(&n.to_string(), open(n)))).unwrap());
        let disks =
            Disks((0..3).map(|n| Disk::Block(Arc::new(bdev::Faulty::new(open(n))))).collect());
        let members = || (0..3).map(|n| disks.member(n)).collect();
        let mut stepped = SteppedArray::open(&options(level), members()).unwrap();
        let end = stepped.array.info().size();
        stepped.run(Op::Write, end - 4096, &guest_mem::Scatter::allocate(4096).unwrap()).unwrap();
        drop(stepped);
        let total = Arc::new(AtomicU64::new(0));
        for (disk, total) in disks.0.iter().zip(std::iter::repeat(total.clone())) {
            disk.fail_if(move |request| total.fetch_add(request.size(), Relaxed) == u64::MAX);
        }
        drop(SteppedArray::open(&options(level), members()).unwrap());
        total.load(Relaxed)
    };
    for level in [Level::Raid1, Level::Raid5] {
        let (small, large) = (read_at_start(level, 1 << 30), read_at_start(level, 1 << 40));
        assert!(small == large && small < 8 << 20, "{level}: {small} and {large}");
    }
}
