//! `Null` and `Ram`.

use std::os::unix::fs::MetadataExt;

use bdev::{BlockSize, Null, Op, OpenError, Ram};
use conformance::{Keeps, User, check};

use crate::{BLOCK_SIZES, SIZE};

#[test]
fn null_conforms() {
    check(&Null::new(1 << 60, BlockSize::B512).unwrap(), Keeps::Nothing);
}

#[test]
fn ram_conforms() {
    BLOCK_SIZES.iter().for_each(|&block| check(&Ram::new(SIZE, block).unwrap(), Keeps::Data));
}

#[test]
fn shared_ram_conforms() {
    check(&Ram::shared(SIZE + 4096, BlockSize::B512).unwrap(), Keeps::Data);
}

#[test]
fn shared_ram_takes_memory_only_for_what_is_written_and_is_whole_when_adopted() {
    const CHUNK: u64 = 2 << 20;
    let first = Ram::shared(4 * CHUNK, BlockSize::B512).unwrap();
    let memfd = || first.memfd().unwrap().try_clone_to_owned().unwrap();
    let taken = || std::fs::File::from(memfd()).metadata().unwrap().blocks() * 512;
    assert!(rustix::fs::ftruncate(memfd(), 0).is_err(), "it is not sealed");
    let second = Ram::adopt(memfd(), 4 * CHUNK, BlockSize::B512).unwrap();
    assert!(Ram::adopt(memfd(), 5 * CHUNK, BlockSize::B512).is_err());

    let mut user = User::new(&first, true);
    assert_eq!(user.read(0, 8 << 20), Ok(vec![0; 8 << 20]));
    assert!(taken() <= 4096 && !second.is_written());
    user.write(CHUNK - 512, &[1; 1024]).unwrap();
    drop(user);

    let mut user = User::new(&second, true);
    assert!(second.is_written());
    assert_eq!(
        user.read(CHUNK - 1024, 2048),
        Ok([[0; 512], [1; 512], [1; 512], [0; 512]].concat())
    );
    user.run(Op::Discard { len: 2 * CHUNK }, 0, &[]).unwrap();
    assert_eq!(user.read(CHUNK - 512, 1024), Ok(vec![0; 1024]));
    assert!(taken() <= 4096);
}

#[test]
fn a_ram_disk_starts_as_zeros_and_knows_when_it_is_written() {
    let ram = Ram::new(SIZE, BlockSize::B512).unwrap();
    let mut user = User::new(&ram, true);
    assert_eq!(user.read(SIZE - 512, 512), Ok(vec![0; 512]));
    assert!(!ram.is_written());
    user.write(0, &[1; 512]).unwrap();
    assert!(ram.is_written());
}

#[test]
fn a_large_request_is_spread_over_many_polls() {
    let ram = Ram::new(SIZE, BlockSize::B512).unwrap();
    let mut user = User::new(&ram, true);
    user.submit(User::request(Op::Write, 0, &vec![1; 8 << 20]));
    assert_eq!((1..1000).find(|_| !user.poll().is_empty()), Some(64));
}

#[test]
fn sizes_that_cannot_be_are_refused() {
    assert!(matches!(Ram::new(0, BlockSize::B512), Err(OpenError::Empty)));
    assert!(matches!(Null::new(512, BlockSize::B4096), Err(OpenError::Unaligned { .. })));
    assert!(matches!(Ram::new(u64::MAX - 511, BlockSize::B512), Err(OpenError::Memory { .. })));
    assert!(matches!(BlockSize::try_from(1024), Err(OpenError::BlockSize(1024))));
}
