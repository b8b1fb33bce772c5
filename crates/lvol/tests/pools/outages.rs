//! A base that is away for a while.

use std::sync::Arc;
use std::time::Duration;

use bdev::{Bdev, Fault, Faulty, IoError, Op};
use conformance::User;
use lvol::{Error, Pool, Provisioning};

use crate::storage::Storage;
use crate::*;

const TRANSIENT: [IoError; 3] = [IoError::NoSpace, IoError::Unavailable, IoError::TimedOut];

/// Has every request fail but for the first so many.
fn fail_after(base: &Faulty, mut count: u32, error: IoError) {
    base.set_rule(move |_| {
        count = count.wrapping_sub(1);
        (count > 1 << 31).then_some(Fault::Fail(error))
    });
}

fn summary(pool: &Pool) -> Vec<String> {
    let all = pool.volumes().into_iter().map(|volume| volume.describe());
    all.map(|it| format!("{} {} {:?} {:?}", it.name, it.size, it.provisioning, it.parent)).collect()
}

#[test]
fn a_flush_that_meets_an_outage_at_any_step_succeeds_afterwards_and_has_lost_nothing() {
    let base = Arc::new(Faulty::new(ram(8 * MIB)));
    let pool = pool_on(base.clone());
    let volume = thin(&pool, "a", 2 * MIB);
    fill(&volume, 0, MIB, 1);
    pool.snapshot(&[("a", "s")]).unwrap();
    let errors = TRANSIENT.into_iter().cycle();
    for (step, error) in (0..16).zip(errors) {
        let offsets = [0, MIB].map(|start| start + u64::from(step) * CLUSTER);
        offsets.iter().for_each(|&offset| fill(&volume, offset, 512, 2));
        fail_after(&base, step, error);
        assert!([Ok(()), Err(error)].contains(&flush(&volume)));
        base.heal();
        flush(&volume).unwrap();
        assert_runs(&volume, offsets[0], &[(2, 512), (1, CLUSTER - 512)]);
        assert_runs(&volume, offsets[1], &[(2, 512), (0, CLUSTER - 512)]);
    }
    assert_eq!(pool.usage().failure, None);
    drop((volume, pool));
    assert_clean(&*base);
}

#[test]
fn a_command_that_meets_an_outage_at_any_step_is_done_or_changes_nothing() {
    type Command = fn(&Pool) -> Result<(), Error>;
    let commands: [Command; 6] = [
        |pool| pool.create("b", MIB, Provisioning::Thick).map(drop),
        |pool| pool.snapshot(&[("a", "t")]),
        |pool| pool.create_clone("s", "b", Provisioning::Thin).map(drop),
        |pool| pool.rename("a", "b"),
        |pool| pool.resize("a", 2 * MIB),
        |pool| pool.set_provisioning("a", Provisioning::Thick),
    ];
    for command in commands {
        let base = Arc::new(Faulty::new(ram(4 * MIB)));
        let pool = pool_on(base.clone());
        fill(&thin(&pool, "a", MIB), 0, CLUSTER, 1);
        pool.snapshot(&[("a", "s")]).unwrap();
        let before = summary(&pool);
        for step in 0.. {
            fail_after(&base, step, IoError::Unavailable);
            let Err(error) = command(&pool) else { break };
            assert!(error.is_transient(), "{error}");
            assert_eq!(summary(&pool), before);
            base.heal();
            pool.flush().unwrap();
            assert_clean(&*base);
        }
        base.heal();
        let after = summary(&pool);
        drop(pool);
        assert!(after != before && summary(&options().open(base).unwrap()) == after);
    }
}

#[test]
fn a_reversion_that_cannot_be_stored_yet_admits_no_write_until_it_is() {
    let base = Arc::new(Faulty::new(ram(4 * MIB)));
    let pool = pool_on(base.clone());
    let volume = thin(&pool, "a", MIB);
    pool.snapshot(&[("a", "s")]).unwrap();
    fill(&volume, 0, CLUSTER, 1);
    let away = Fault::Fail(IoError::Unavailable);
    base.set_rule(move |request| (request.op() == Op::Flush).then_some(away));
    assert!(matches!(pool.revert("a", "s"), Err(Error::Deferred(IoError::Unavailable))));
    assert_eq!(User::new(&volume, true).write(0, &[2; 512]), Err(IoError::Unavailable));
    base.heal();
    eventually(|| pool.usage().failure.is_none());
    fill(&volume, 0, 512, 2);
    assert_runs(&volume, 0, &[(2, 512), (0, CLUSTER)]);
}

#[test]
fn closing_during_an_outage_keeps_the_writes_in_the_journal() {
    for error in TRANSIENT {
        let (dir, base) = (tempfile::tempdir().unwrap(), Storage::new(4 * MIB));
        let pool = options().journal_dir(dir.path()).create(base.clone()).unwrap();
        let volume = thin(&pool, "a", MIB);
        fill(&volume, 0, CLUSTER + 512, 1);
        let epoch = volume.cache_epoch();
        base.state().outage = Some(error);
        pool.flush_to_close().unwrap();
        drop((volume, pool));

        let open = || options().journal_dir(dir.path()).open(base.clone());
        assert!(open().unwrap_err().is_transient());
        base.state().outage = None;
        let volume = open().unwrap().volume("a").unwrap();
        assert_runs(&volume, 0, &[(1, CLUSTER + 512), (0, CLUSTER)]);
        assert_eq!((flush(&volume), volume.cache_epoch()), (Ok(()), epoch));
    }
}

#[test]
fn an_outage_at_any_step_of_opening_is_not_taken_for_damage() {
    let base = Arc::new(Faulty::new(ram(4 * MIB)));
    fill(&thin(&pool_on(base.clone()), "a", MIB), 0, CLUSTER, 1);
    for step in 0..20 {
        fail_after(&base, step, IoError::Unavailable);
        let opened = options().open(base.clone());
        base.heal();
        match opened {
            Err(error) => assert!(error.is_transient(), "{error}"),
            Ok(pool) => {
                eventually(|| pool.usage().failure.is_none());
                fill(&pool.volume("a").unwrap(), 0, 512, 1);
                assert_runs(&pool.volume("a").unwrap(), 0, &[(1, CLUSTER), (0, CLUSTER)]);
            }
        }
    }
}

#[test]
fn a_pool_leaves_a_base_that_is_away_in_peace() {
    let base = Storage::new(4 * MIB);
    let volume = thin(&options().create(base.clone()).unwrap(), "a", MIB);
    fill(&volume, 0, CLUSTER, 1);
    base.state().outage = Some(IoError::Unavailable);
    assert_eq!(flush(&volume), Err(IoError::Unavailable));
    let before = base.state().requests;
    std::thread::sleep(Duration::from_millis(200));
    assert!(base.state().requests - before < 1000);
}

#[test]
fn a_failfast_write_does_not_wait_for_a_full_pool() {
    let volume = thin(&pool_on(ram(2 * MIB)), "a", 4 * MIB);
    let (mut user, mut write) =
        (User::new(&volume, true), User::request(Op::Write, 0, &bytes(4 * MIB, 1)));
    write.set_failfast(true);
    user.submit(write);
    assert_eq!(user.reap()[0].result(), Err(IoError::NoSpace));
    assert!(!volume.describe().held);
}
