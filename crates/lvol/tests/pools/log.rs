//! Flushes that are one record of the log.

use std::sync::Arc;

use bdev::{Bdev, Fault, Faulty, IoError, Op};
use conformance::User;
use fastrand::Rng;
use lvol::{Pool, Provisioning, Volume};

use crate::storage::Storage;
use crate::*;

/// A clone of a snapshot that is full of ones.
fn clone_on(base: Arc<dyn Bdev>) -> Volume {
    let pool = Pool::options().create(base).unwrap();
    fill(&thin(&pool, "a", 2 * MIB), 0, 2 * MIB, 1);
    pool.snapshot(&[("a", "s")]).unwrap();
    pool.create_clone("s", "b", Provisioning::Thin).unwrap()
}

fn after_power_failure(base: &Storage) -> Arc<Storage> {
    base.cut(&mut Rng::with_seed(1))
}

fn reopened(base: &Arc<Storage>) -> Volume {
    Pool::options().open(base.clone()).unwrap().volume("b").unwrap()
}

#[test]
fn a_first_write_copies_nothing_and_its_flush_is_one_flush_of_the_base() {
    let base = Arc::new(Faulty::new(ram(32 * MIB)));
    let clone = clone_on(base.clone());
    clone.pool().set_passes_discards(false);
    clone.pool().flush().unwrap();
    let counts = count_requests(&base);
    for (block, is_fua) in [(3, false), (300, true), (77, false)] {
        let (mut user, mut write) =
            (User::new(&clone, true), User::request(Op::Write, block * BLOCK, &bytes(BLOCK, 2)));
        write.set_fua(is_fua);
        user.submit(write);
        user.reap()[0].result().unwrap();
        if !is_fua {
            flush(&clone).unwrap();
        }
        assert_eq!(counts(), [1, 0, 3 * BLOCK], "the data, and both copies of the record");
        // A checkpoint now keeps the one that comes after five seconds out of the next count.
        clone.pool().flush().unwrap();
        counts();
    }
}

#[test]
fn a_flushed_write_outlives_a_power_failure_while_it_is_being_overwritten() {
    let base = Storage::new(32 * MIB);
    let clone = clone_on(base.clone());
    fill(&clone, 0, BLOCK, 2);
    flush(&clone).unwrap();
    fill(&clone, 0, BLOCK, 3);
    for seed in 0..8 {
        let left = read(&reopened(&base.cut(&mut Rng::with_seed(seed))), 0, BLOCK);
        assert!(left.iter().all(|byte| [2, 3].contains(byte)));
    }
}

#[test]
fn a_buffer_that_changes_during_its_write_does_not_undo_the_flush() {
    let storage = Storage::new(32 * MIB);
    let base = Arc::new(Faulty::new(storage.clone()));
    let clone = clone_on(base.clone());
    let (mut user, write) =
        (User::new(&clone, true), User::request(Op::Write, 0, &bytes(BLOCK, 2)));
    let mut buffer = guest_mem::Scatter::new();
    buffer.assign(write.data(), 0..512).unwrap();
    base.set_rule(|request| (request.op() == Op::Write).then_some(Fault::Hold));
    user.submit(write);
    assert!(user.poll().is_empty());
    buffer.write(0, &[3; 512]).unwrap();
    base.heal();
    user.reap()[0].result().unwrap();
    flush(&clone).unwrap();
    assert_runs(&reopened(&after_power_failure(&storage)), 512, &[(2, BLOCK - 512), (1, BLOCK)]);
}

/// The offset of record `number` of the log.
fn record_at(base: &dyn Bdev, number_in_log: u64) -> u64 {
    number(&read(base, 0, 512), 416, 8) + 2 * BLOCK * number_in_log
}

#[test]
fn one_bad_copy_of_a_record_loses_nothing_and_two_are_reported() {
    let base = Storage::new(32 * MIB);
    let clone = clone_on(base.clone());
    for block in [0, 2, 4] {
        fill(&clone, block * BLOCK, BLOCK, 2);
        flush(&clone).unwrap();
    }
    let left = after_power_failure(&base);
    for copies in [&[0][..], &[1], &[0, 1]] {
        let base = after_power_failure(&left);
        copies
            .iter()
            .for_each(|copy| fill(&*base, record_at(&*base, 1) + copy * BLOCK + 512, 512, 9));
        let is_lost = copies.len() == 2;
        assert_eq!(lvol::check(&*base).unwrap().problems.len(), usize::from(is_lost));
        let clone = reopened(&base);
        let bytes = [0, 2, 4].map(|block| read(&clone, block * BLOCK, BLOCK)[0]);
        assert_eq!(bytes, [2, if is_lost { 1 } else { 2 }, 2]);
        assert_eq!(flush(&clone), if is_lost { Err(IoError::WritesLost) } else { Ok(()) });
    }
}

#[test]
fn more_flushes_than_the_log_holds_are_all_durable() {
    let base = Storage::new(32 * MIB);
    let clone = clone_on(base.clone());
    for block in 0..250 {
        fill(&clone, 2 * block * BLOCK, BLOCK, 2);
        flush(&clone).unwrap();
    }
    assert_runs(&reopened(&after_power_failure(&base)), 0, &[(2, BLOCK), (1, BLOCK)].repeat(250));
}
