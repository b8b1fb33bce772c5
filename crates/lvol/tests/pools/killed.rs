//! A process that dies while its base keeps what it was given.

use std::fs;
use std::sync::Arc;

use bdev::{Bdev, Fault, Faulty, IoError, Op};
use conformance::User;

use crate::*;

#[test]
fn completed_writes_and_zeroing_outlive_the_process_without_a_flush() {
    let (dir, base) = (tempfile::tempdir().unwrap(), Arc::new(Faulty::new(ram(16 * MIB))));
    let open = || options().journal_dir(dir.path()).open(base.clone()).unwrap();
    thin(&pool_on(base.clone()), "a", 2 * MIB);
    let (mut model, mut rng) = (bytes(2 * MIB, 0), fastrand::Rng::with_seed(1));
    for round in 0..30 {
        let pool = open();
        let volume = pool.volume("a").unwrap();
        assert!(read(&volume, 0, 2 * MIB) == model, "round {round}");
        if round % 7 == 3 {
            drop(pool.delete("s"));
            pool.snapshot(&[("a", "s")]).unwrap();
        }
        let mut user = User::new(&volume, true);
        for _ in 0..12 {
            let len = 512 * rng.usize(1..400);
            let start = 512 * rng.usize(..(model.len() - len) / 512);
            let zeroing = Op::WriteZeroes { len: len as u64, unmap: true };
            let (op, byte) = if rng.u8(..3) == 0 { (zeroing, 0) } else { (Op::Write, rng.u8(1..)) };
            model[start..start + len].fill(byte);
            user.run(op, start as u64, &model[start..start + len]).unwrap();
        }
        drop((user, volume));
        kill(pool, &base, dir.path());
        assert_clean(&*base);
    }
    drop(open());
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0, "closing removes the journal");
}

#[test]
fn a_journal_of_another_boot_or_of_an_earlier_user_or_with_nonsense_is_not_believed() {
    type Spoil = fn(&mut Vec<u8>, Arc<dyn Bdev>);
    let spoilers: [Spoil; 4] = [
        |journal, _| journal[8] ^= 1,
        |_, base| drop(options().open(base).unwrap()),
        |journal, _| journal.truncate(100),
        |journal, _| journal[64..].fill(0xff),
    ];
    for spoil in spoilers {
        let (dir, base) = (tempfile::tempdir().unwrap(), Arc::new(Faulty::new(ram(4 * MIB))));
        let open = || options().journal_dir(dir.path()).open(base.clone()).unwrap();
        fill(&thin(&pool_on(base.clone()), "a", MIB), 0, CLUSTER, 1);
        let pool = open();
        // Without a flush there is no commit, however long this takes.
        base.set_rule(|request| (request.op() == Op::Flush).then_some(Fault::Hold));
        fill(&pool.volume("a").unwrap(), CLUSTER, 512, 2);
        kill(pool, &base, dir.path());

        let path = fs::read_dir(dir.path()).unwrap().next().unwrap().unwrap().path();
        let mut journal = fs::read(&path).unwrap();
        spoil(&mut journal, base.clone());
        fs::write(path, journal).unwrap();
        assert_runs(&open().volume("a").unwrap(), 0, &[(1, CLUSTER), (0, MIB - CLUSTER)]);
    }
}

#[test]
fn a_journal_is_not_believed_once_a_flush_has_failed_while_opening() {
    let (dir, base) = (tempfile::tempdir().unwrap(), Arc::new(Faulty::new(ram(4 * MIB))));
    let open = || options().journal_dir(dir.path()).open(base.clone());
    thin(&pool_on(base.clone()), "a", MIB);
    let pool = open().unwrap();
    base.set_rule(|request| (request.op() == Op::Flush).then_some(Fault::Hold));
    fill(&pool.volume("a").unwrap(), 0, 512, 2);
    kill(pool, &base, dir.path());

    base.set_rule(|request| (request.op() == Op::Flush).then_some(Fault::Fail(IoError::Os(5))));
    assert!(open().is_err());
    base.heal();
    assert_runs(&open().unwrap().volume("a").unwrap(), 0, &[(0, MIB)]);
}
