//! A file that several writers have open, and take turns at.

use std::sync::Arc;
use std::task::Waker;

use bdev::{Bdev, File, FileOptions, IoError, LockState, Op, OpenError, Split};
use conformance::{Keeps, User, check};

use crate::SIZE;

fn migratable() -> FileOptions {
    File::options().size(SIZE).create(true).migratable(true)
}

fn await_state(file: &File, state: LockState) {
    rig::wait_until("the lock", rig::WAIT_TIMEOUT, || {
        Ok((file.lock_state() == state).then_some(()))
    })
    .unwrap();
}

#[test]
fn a_migratable_file_conforms() {
    let Some(dir) = rig::require(rig::tmpfs_dir()) else { return };
    check(&migratable().open(&dir.path().join("image")).unwrap(), Keeps::Data);
}

#[test]
fn a_write_waits_for_its_turn_and_fails_only_in_a_drain() {
    let dir = rig::scratch_dir().unwrap();
    let [first, second] =
        [(); 2].map(|()| Arc::new(migratable().open(&dir.path().join("image")).unwrap()));
    let claim = Split::new(first.clone(), 0, None).unwrap().claim_writing().unwrap();
    await_state(&first, LockState::Held);
    assert!(claim.is_granted(Waker::noop()));

    let [mut patient, mut hurried] = [(); 2].map(|()| User::new(&*second, true));
    assert_eq!(patient.read(0, 512), Ok(vec![0; 512]));
    patient.submit(User::request(Op::Write, 0, &[1; 512]));
    hurried.hurry();
    assert_eq!(hurried.write(512, &[2; 512]), Err(IoError::Locked));
    assert!(patient.poll().is_empty());
    assert_eq!(second.lock_state(), LockState::Awaited);

    drop(claim);
    assert_eq!(patient.reap()[0].result(), Ok(()));
    assert_eq!([first.lock_state(), second.lock_state()], [LockState::Released, LockState::Held]);
    assert_eq!(User::new(&*first, true).read(0, 1024), Ok([[1; 512], [0; 512]].concat()));
}

#[test]
fn strangers_are_kept_out_also_while_it_is_no_ones_turn_and_keep_peers_out() {
    let dir = rig::scratch_dir().unwrap();
    let (shared, read) = (dir.path().join("shared"), dir.path().join("read"));
    let reading = File::options().read_only(true);
    std::fs::File::create(&read).unwrap().set_len(SIZE).unwrap();
    let _holders = [migratable().open(&shared).unwrap(), reading.open(&read).unwrap()];
    std::thread::scope(|scope| {
        for stranger in [File::options(), reading] {
            let refused = move |path| matches!(stranger.open(path), Err(OpenError::InUse { .. }));
            let shared = &shared;
            scope.spawn(move || assert!(refused(shared)));
        }
        assert!(matches!(migratable().open(&read), Err(OpenError::NotMigratable { .. })));
    });
}
