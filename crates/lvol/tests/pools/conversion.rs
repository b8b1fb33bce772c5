//! When a pool of version 1 becomes one of version 2.

use std::fs;

use bdev::{Bdev, Op};

use crate::golden::{FAR, IMAGE, SMALL, journal_of, unpack};
use crate::*;

#[test]
fn a_pool_is_converted_by_its_first_change_and_its_guests_see_no_difference() {
    let base = unpack(IMAGE);
    let pool = options().open(base.clone()).unwrap();
    assert_runs(&pool.volume("clone").unwrap(), 0, &[(1, 1024), (0, SMALL)]);
    flush(&pool.volume("clone").unwrap()).unwrap();
    pool.flush().unwrap();
    drop(pool);
    assert!(read(&*base, 0, 2 * MIB) == read(&*unpack(IMAGE), 0, 2 * MIB), "it was only read");

    let pool = options().open(base.clone()).unwrap();
    let (clone, used) = (pool.volume("clone").unwrap(), pool.usage().used);
    fill(&clone, BLOCK, BLOCK, 7);
    assert_eq!((versions(&*base), pool.usage().used), ([2, 2], used + BLOCK));
    drop((clone, pool));

    assert_clean(&*base);
    let pool = options().open(base).unwrap();
    let clone = pool.volume("clone").unwrap();
    assert_runs(&clone, 0, &[(1, 1024), (0, BLOCK - 1024), (7, BLOCK), (0, SMALL)]);
    assert_runs(&clone, FAR, &[(2, 512), (0, SMALL)]);
    let granules = [clone, thin(&pool, "new", MIB)].map(|it| u64::from(it.info().granule()));
    assert_eq!(granules, [SMALL, BLOCK]);
}

#[test]
fn an_upgrade_that_fails_leaves_version_1_and_its_journal_and_one_that_ends_converts() {
    let (dir, base) = (journal_of(&[[u64::MAX, 1, 3, 4, 41, 0, 0, 0, 0b10]]), unpack(IMAGE));
    fill(&*base, 41 * SMALL, SMALL, 5);
    let files = || {
        Vec::from_iter(fs::read_dir(&dir).unwrap().map(|it| fs::read(it.unwrap().path()).unwrap()))
    };
    let (journal, header) = (files(), read(&*base, 0, 128 << 10));
    let resume = || options().journal_dir(dir.path()).resume(true).open(base.clone()).unwrap();

    let pool = resume();
    let [root, thick] = ["root", "thick"].map(|name| pool.volume(name).unwrap());
    assert_runs(&root, 3 * SMALL, &[(0, 512), (5, 512), (0, SMALL)]);
    // What stands on a volume writes to it as it opens.
    fill(&thick, 4 * SMALL, 512, 6);
    run(&thick, Op::Flush, 0);
    pool.refresh().unwrap();
    pool.flush_to_close().unwrap();
    drop((root, thick, pool));
    assert!(files() == journal && read(&*base, 0, 128 << 10) == header);

    let pool = resume();
    pool.end_upgrade();
    eventually(|| versions(&*base) == [2, 2]);
    drop(pool);
    assert_eq!(files().len(), 0);
    let pool = options().open(base).unwrap();
    assert_runs(&pool.volume("root").unwrap(), 3 * SMALL, &[(0, 512), (5, 512), (0, SMALL)]);
    assert_runs(&pool.volume("thick").unwrap(), 4 * SMALL, &[(6, 512)]);
}
