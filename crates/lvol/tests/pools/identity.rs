//! What tells a guest whether a volume is the disk that it left.

use std::sync::Arc;

use bdev::{Bdev, Fault, Faulty, Op};
use conformance::User;
use lvol::Provisioning;

use crate::*;

#[test]
fn a_content_id_is_carried_by_snapshots_clones_and_reverting_and_replaced_by_any_change() {
    let base = ram(4 * MIB);
    let pool = pool_on(base.clone());
    let volume = thin(&pool, "a", MIB);
    let (mut user, mut seen) = (User::new(&volume, true), vec![volume.content_id().unwrap()]);
    let zero = Op::WriteZeroes { len: 512, unmap: false };
    for op in [Op::Write, Op::Write, Op::Write, zero, Op::Discard { len: CLUSTER }, Op::Write] {
        user.run(op, 0, &[1; 512]).unwrap();
        let id = volume.content_id().unwrap();
        user.run(Op::Flush, 0, &[]).unwrap();
        user.read(0, 512).unwrap();
        assert!(!seen.contains(&id) && volume.content_id() == Some(id), "{op:?}");
        seen.push(id);
    }
    user.write(0, &[2; 512]).unwrap();
    pool.snapshot(&[("a", "s")]).unwrap();
    user.write(0, &[3; 512]).unwrap();
    drop(user);

    let id = pool.volume("s").unwrap().content_id();
    let clone = pool.create_clone("s", "b", Provisioning::Thin).unwrap();
    assert!(clone.content_id() == id && volume.content_id() != id);
    let disk = volume.disk_id();
    pool.rename("a", "c").unwrap();
    assert!(volume.disk_id() == disk && clone.disk_id() != disk);
    pool.revert("c", "s").unwrap();
    let reverted = volume.disk_id();
    assert!(volume.content_id() == id && reverted != disk);
    pool.forget_content_id("b").unwrap();
    drop((volume, clone, pool));

    let pool = options().open(base).unwrap();
    let [clone, volume] = ["b", "c"].map(|name| pool.volume(name).unwrap());
    assert_eq!((volume.content_id(), volume.disk_id(), clone.content_id()), (id, reverted, None));
    fill(&clone, 0, 512, 4);
    assert!(clone.content_id().is_some());
}

#[test]
fn no_kill_leaves_the_old_id_on_new_data_and_only_one_without_a_journal_changes_the_epoch() {
    for has_journal in [true, false] {
        let (dir, base) = (tempfile::tempdir().unwrap(), Arc::new(Faulty::new(ram(4 * MIB))));
        let pool = pool_on(base.clone());
        let names = ["written", "shared"];
        names.iter().for_each(|name| fill(&thin(&pool, name, MIB), 0, CLUSTER, 1));
        pool.snapshot(&[("shared", "s")]).unwrap();
        drop(pool);

        let pool = options().journal_dir(dir.path()).open(base.clone()).unwrap();
        let before = names.map(|name| pool.volume(name).unwrap().content_id());
        let epoch = pool.volume("s").unwrap().cache_epoch();
        base.set_rule(|request| (request.op() == Op::Flush).then_some(Fault::Hold));
        fill(&pool.volume("written").unwrap(), 0, 512, 2);
        let shown = pool.volume("written").unwrap().content_id();
        kill(pool, &base, dir.path());

        let options = if has_journal { options().journal_dir(dir.path()) } else { options() };
        let pool = options.open(base).unwrap();
        let after = names.map(|name| pool.volume(name).unwrap().content_id());
        assert!(after[0].is_some() && after[0] != before[0] && after[1] == before[1]);
        assert_eq!(after[0] == shown, has_journal);
        assert_eq!(pool.volume("s").unwrap().cache_epoch() == epoch, has_journal);
    }
}
