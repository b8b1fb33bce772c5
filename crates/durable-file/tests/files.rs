//! Replacement and locks, on real files.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use durable_file::{Staged, boot_id, boot_id_line, create, create_folder, lock, remove};
use durable_file::{replace, retry};

#[test]
fn a_file_is_private_and_only_replaced_when_that_is_asked_for() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("a/b");
    let path = folder.join("key");
    create_folder(&folder).unwrap();
    fs::write(folder.join("key.new"), "left by a crash").unwrap();
    create(&path, b"first").unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    assert_eq!(create(&path, b"second").unwrap_err().cause.kind(), ErrorKind::AlreadyExists);
    assert_eq!(fs::read(&path).unwrap(), b"first");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    replace(&path, b"3").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"3");
    (0..2).for_each(|_| remove(&path).unwrap());
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_staged_version_counts_only_once_committed_and_never_overwrites_a_backup() {
    let folder = tempfile::tempdir().unwrap();
    let [path, backup] = ["state", "backup"].map(|name| folder.path().join(name));
    Staged::write(&path, b"the first").unwrap().commit().unwrap();
    drop(Staged::write(&path, b"forgotten").unwrap());
    assert_eq!(fs::read(&path).unwrap(), b"the first");
    fs::hard_link(&path, &backup).unwrap();
    for contents in [&b"the second"[..], b"third", b"4"] {
        Staged::write(&path, contents).unwrap().commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), contents);
    }
    assert_eq!(fs::read(&backup).unwrap(), b"the first");
}

#[test]
fn a_lock_is_refused_until_its_holder_lets_go() {
    let path = tempfile::NamedTempFile::new().unwrap();
    let [holder, waiter] = [(); 2].map(|()| File::open(&path).unwrap());
    lock(&holder, Duration::ZERO).unwrap();
    let refusal = lock(&waiter, Duration::from_millis(20)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::WouldBlock);
    drop(holder);
    lock(&waiter, Duration::ZERO).unwrap();

    let mut attempts = [Ok::<_, ()>(None), Ok(None), Ok(Some(7))].into_iter();
    assert_eq!(retry(Duration::MAX, || attempts.next().unwrap()), Ok(Some(7)));
}

#[test]
fn the_boot_id_is_the_kernels_line() {
    assert_eq!(boot_id().unwrap().len(), 36);
    assert_eq!(boot_id().unwrap() + "\n", boot_id_line().unwrap());
}
