//! `Null` and `Ram`.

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
