//! Arrays in service: conformance, many writers, and members lost in every combination.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use bdev::{Bdev, Fault, Op, Request};
use conformance::{Keeps, User};
use guest_mem::{GuestAddr, Mapping, MemoryMap, Region, Scatter};

use super::fixture::*;
use crate::geometry::{bit, each};
use crate::pmem::host::current_node;
use crate::{Error, Health, Level, MemberState};

fn conforms(level: Level, members: usize) {
    let size = if level == Level::Raid1 { 9 * MIB } else { 5 * MIB };
    for disks in Disks::both(members, size) {
        for disk in &disks.0 {
            if let Disk::Block(faulty) = disk {
                let mut rng = fastrand::Rng::with_seed(1);
                faulty.set_rule(move |_| (rng.u8(..4) == 0).then(|| Fault::Delay(rng.u32(..4))));
            }
        }
        let array = disks.open(&options(level), !0).unwrap();
        assert_eq!(array.status().direct, matches!(disks.0[0], Disk::Mapped(_)));
        conformance::check(&array, Keeps::Data);
        assert!(!level.is_redundant() || scrub(&array, false) == 0);
    }
}

#[test]
fn every_level_conforms_on_mapped_and_on_reordering_members() {
    SHAPES.into_iter().for_each(|(level, members)| conforms(level, members));
}

#[test]
fn a_degraded_array_conforms_and_so_does_one_with_atomic_sectors() {
    let disks = Disks::mapped(5, 3 * MIB);
    let array = disks.open(&options(Level::Raid6), !0).unwrap();
    ["1", "2"].into_iter().for_each(|member| array.fail(member).unwrap());
    conformance::check(&array, Keeps::Data);
    let atomic = options(Level::Raid10).atomic_sectors(true);
    conformance::check(&Disks::mapped(4, 5 * MIB).open(&atomic, !0).unwrap(), Keeps::Data);
}

#[test]
fn every_tolerable_loss_at_a_start_keeps_the_data_and_any_other_is_refused() {
    for (level, members) in SHAPES {
        for disks in Disks::both(members, MIB / 4) {
            let (array, data) = disks.filled(&options(level), members);
            let geometry = array.shared.geometry.clone();
            drop(array);
            for present in 1..=geometry.all() {
                match disks.open(&options(level), present) {
                    Ok(array) => {
                        assert!(contents(&array) == Ok(data.clone()), "{level} {present:b}")
                    }
                    Err(error) => assert!(matches!(error, Error::TooFew { .. }), "{error}"),
                }
                let lost = members as u32 - present.count_ones();
                let is_tolerable = match level {
                    Level::Raid1 => true,
                    Level::Raid5 => lost <= 1,
                    Level::Raid6 => lost <= 2,
                    Level::Raid10 => present & 0b11 != 0 && present & 0b1100 != 0,
                    _ => lost == 0,
                };
                assert_eq!(disks.open(&options(level), present).is_ok(), is_tolerable);
            }
        }
    }
}

#[test]
fn every_tolerable_loss_in_service_keeps_reads_and_writes_right_and_any_other_gives_errors() {
    for (level, members) in SHAPES {
        for lost in (1..1_u32 << members).filter(|lost| lost.count_ones() <= 3) {
            let disks = Disks::block(members, MIB / 4);
            let (array, mut data) = disks.filled(&options(level), members);
            each(lost).for_each(|member| disks.0[member].fail_if(|_| true));
            let geometry = &array.shared.geometry;
            if geometry.survives_on(geometry.all() & !lost) {
                assert!(contents(&array) == Ok(data.clone()), "{level} without {lost:b}");
                let len = data.len();
                [(512, 512), (4096, 4096), (9216, len / 2)]
                    .into_iter()
                    .for_each(|(at, len)| change(&array, &mut data, at, len));
                array.session().unwrap().persist().unwrap();
                assert_eq!(array.status().active, members - lost.count_ones() as usize);
                assert!(contents(&array) == Ok(data), "{level} without {lost:b}, after writes");
                continue;
            }
            let (mut session, mut block, mut errors) = (array.session().unwrap(), [0; 4096], 0);
            for (index, expected) in data.chunks(4096).enumerate() {
                match session.read(index as u64 * 4096, &mut block) {
                    Ok(()) => assert!(block == expected, "{level} without {lost:b} made data up"),
                    Err(_) => errors += 1,
                }
            }
            assert!(errors > 0 && session.write(0, &data).is_err() && session.persist().is_err());
        }
    }
}

#[test]
fn a_failed_flush_is_never_followed_by_one_that_succeeds() {
    for level in [Level::Raid0, Level::Raid1] {
        let disks = Disks::block(2, MIB);
        let (array, _) = disks.filled(&options(level), 2);
        let mut session = array.session().unwrap();
        disks.0.iter().for_each(|disk| disk.fail_if(|request| request.op() == Op::Flush));
        assert_eq!(session.persist(), Err(EIO));
        disks.0.iter().for_each(|disk| disk.fail_if(|_| false));
        assert_eq!(array.session().unwrap().persist(), Err(EIO));
    }
}

#[test]
fn a_mirror_that_fails_a_flush_is_out_for_good_before_the_flush_succeeds() {
    let disks = Disks::block(2, MIB);
    let (array, _) = disks.filled(&options(Level::Raid1), 2);
    disks.0[0].fail_if(|request| request.op() == Op::Flush);
    array.session().unwrap().persist().unwrap();
    let copies = Disks::block(2, MIB);
    (0..2).for_each(|n| copies.0[n].write(0, &disks.0[n].image()));
    assert_eq!(state(&copies.open(&options(Level::Raid1), !0).unwrap(), 0), MemberState::Failed);
}

#[test]
fn threads_that_write_the_same_rows_through_a_rebuild_keep_the_redundancy_right() {
    for (level, members) in [(Level::Raid5, 3), (Level::Raid6, 5), (Level::Raid10, 4)] {
        for disks in Disks::both(members + 1, MIB / 4) {
            let (array, mut data) = disks.filled(&options(level), members);
            let stop = AtomicBool::new(false);
            let mut shares: [Vec<_>; 3] = Default::default();
            data.chunks_mut(1024).enumerate().for_each(|(n, part)| shares[n % 3].push((n, part)));
            thread::scope(|scope| {
                for (seed, mut share) in shares.into_iter().enumerate() {
                    let (array, stop, mut rng) =
                        (&array, &stop, fastrand::Rng::with_seed(seed as u64));
                    scope.spawn(move || {
                        let (mut session, count, mut seen) =
                            (array.session().unwrap(), share.len(), [0; 1024]);
                        for round in 0.. {
                            let (n, part) = &mut share[rng.usize(..count)];
                            session.read(*n as u64 * 1024, &mut seen).unwrap();
                            assert!(seen == **part);
                            rng.fill(part);
                            session.write(*n as u64 * 1024, part).unwrap();
                            if round > 300 && stop.load(Relaxed) {
                                break;
                            }
                        }
                    });
                }
                for (out, back) in [(0, 0), (1, members), (2, 2)] {
                    array.fail(&out.to_string()).unwrap();
                    array.add(disks.member(back), false).unwrap();
                    await_rest(&array);
                }
                stop.store(true, Relaxed);
            });
            assert_eq!((array.status().health, scrub(&array, false)), (Health::Healthy, 0));
            assert!(contents(&array) == Ok(data));
        }
    }
}

#[test]
fn a_guest_that_changes_its_buffer_during_a_write_cannot_make_members_disagree() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(MIB as u64 / 16).unwrap();
    let region = Region::new(GuestAddr(0), Mapping::shared(file, 0, MIB / 16).unwrap());
    let (memory, stop) =
        (Arc::new(MemoryMap::new().with(region).unwrap()), Arc::new(AtomicBool::new(false)));
    let buffer = |memory: &MemoryMap| {
        let mut buffer = Scatter::new();
        buffer.reset(&memory.lease());
        buffer.push(GuestAddr(0), MIB / 16).unwrap();
        buffer
    };
    let (guests, stopped) = (memory.clone(), stop.clone());
    let guest = thread::spawn(move || {
        let (buffer, patterns) = (buffer(&guests), [noise(1, MIB / 16), noise(2, MIB / 16)]);
        for pattern in patterns.iter().cycle().take_while(|_| !stopped.load(Relaxed)) {
            buffer.write(0, pattern).unwrap();
        }
    });
    for (level, members) in [(Level::Raid1, 2), (Level::Raid5, 3), (Level::Raid6, 5)] {
        for disks in Disks::both(members, 4 * MIB) {
            let array = disks.open(&options(level), !0).unwrap();
            let mut user = User::new(&array, false);
            for offset in (0..array.info().size() - MIB as u64).step_by(MIB / 16) {
                let mut request = Request::new();
                *request.data_mut() = buffer(&memory);
                request.prepare(Op::Write, offset);
                user.submit(request);
                assert_eq!(user.reap()[0].result(), Ok(()));
            }
            assert_eq!(scrub(&array, false), 0, "{level}");
        }
    }
    stop.store(true, Relaxed);
    guest.join().unwrap();
}

#[test]
fn reads_come_from_the_local_mirror_and_accesses_are_counted_by_node() {
    let Some(here) = rig::require(current_node().ok_or(std::io::Error::other("no getcpu").into()))
    else {
        return;
    };
    let (cpu, far) = (executor::allowed_cpus().unwrap()[0], here + 64);
    for disks in Disks::both(2, 8 * MIB) {
        let counts = rig::cpu::run_on(cpu, || {
            let here = current_node().unwrap();
            let members = [disks.member(0).on_node(far), disks.member(1).on_node(here)];
            let array = options(Level::Raid1).open(members)?;
            let counts = || (array.status().local_accesses, array.status().remote_accesses);
            contents(&array)?;
            let reads = counts();
            array.fail("1")?;
            contents(&array)?;
            Ok((reads, counts(), array.is_near(here), array.is_near(far)))
        });
        let ((local, remote), after, is_near_here, is_near_there) = counts.unwrap();
        assert!(local > 0 && remote == 0 && after == (local, local));
        assert_eq!((is_near_here, is_near_there), (false, true));
    }
}

#[test]
fn a_session_takes_any_bytes_and_refuses_those_past_the_end() {
    let disks = Disks::mapped(3, 2 * MIB);
    let (array, mut data) = disks.filled(&options(Level::Raid5), 3);
    let end = data.len();
    [(1, 1), (511, 2), (4000, 2 * MIB + 3), (end - 5, 5)]
        .into_iter()
        .for_each(|(at, len)| change(&array, &mut data, at, len));
    let (mut session, mut some) = (array.session().unwrap(), [0; 1000]);
    session.read(300, &mut some).unwrap();
    assert!(some == data[300..1300] && contents(&array) == Ok(data));
    assert_eq!(session.write(end as u64 - 1, &[0; 2]), Err(bdev::IoError::OutOfRange));
    assert_eq!(session.read(u64::MAX, &mut some), Err(bdev::IoError::OutOfRange));
}

#[test]
fn the_widest_array_with_the_largest_stripe_survives_two_losses() {
    let disks = Disks::mapped(32, 4 * MIB);
    let options = options(Level::Raid6).stripe(2 << 20);
    let (array, data) = disks.filled(&options, 32);
    drop(array);
    assert!(contents(&disks.open(&options, !(bit(3) | bit(30))).unwrap()) == Ok(data));
}
