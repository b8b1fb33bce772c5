//! `Split` and `Faulty`.

use std::sync::Arc;

use bdev::{BlockSize, Fault, Faulty, IoError, Op, OpenError, Ram, Split};
use conformance::{Keeps, User, check};

use crate::SIZE;

pub(crate) fn ram(size: u64) -> Arc<Ram> {
    Arc::new(Ram::new(size, BlockSize::B512).unwrap())
}

/// A layer that has requests overtake one another.
pub(crate) fn shuffling(size: u64) -> Arc<Faulty> {
    let faulty = Faulty::new(ram(size));
    let mut delays = (0..7).rev().cycle();
    faulty.set_rule(move |_| delays.next().map(Fault::Delay));
    Arc::new(faulty)
}

#[test]
fn faulty_conforms() {
    check(&*shuffling(SIZE), Keeps::Data);
}

#[test]
fn a_split_of_a_split_conforms_on_a_faulty_base_and_keeps_to_its_range() {
    let base = shuffling(SIZE + 1536);
    let mut user = User::new(&*base, true);
    user.write(0, &[7; 1024]).unwrap();
    user.write(1024 + SIZE, &[7; 512]).unwrap();

    let outer = Arc::new(Split::new(base.clone(), 512, None).unwrap());
    let inner = Split::new(outer, 512, Some(SIZE)).unwrap();
    check(&inner, Keeps::Data);
    User::new(&inner, true).write(0, &[9; 512]).unwrap();
    assert_eq!(user.read(0, 1536), Ok([vec![7; 1024], vec![9; 512]].concat()));
    assert_eq!(user.read(1024 + SIZE, 512), Ok(vec![7; 512]));
}

#[test]
fn a_split_must_be_whole_blocks_within_its_base() {
    let split = |offset, size| Split::new(ram(4096), offset, size).unwrap_err();
    for (offset, size) in [(4096, None), (512, Some(4096)), (u64::MAX - 511, Some(1024))] {
        assert!(matches!(split(offset, size), OpenError::OutsideBase { base: 4096 }));
    }
    assert!(matches!(split(100, None), OpenError::Unaligned { what: "offset", .. }));
    assert!(matches!(split(0, Some(100)), OpenError::Unaligned { what: "size", .. }));
}

#[test]
fn an_injected_error_passes_up_and_the_base_is_untouched() {
    let faulty = Arc::new(Faulty::new(ram(4096)));
    let mut user = User::new(&Split::new(faulty.clone(), 1024, None).unwrap(), true);
    faulty.set_rule(|request| (request.offset() == 1024).then_some(Fault::Fail(IoError::NoSpace)));
    assert_eq!(user.write(0, &[1; 512]), Err(IoError::NoSpace));
    assert_eq!(user.write(512, &[1; 512]), Ok(()));
    faulty.heal();
    assert_eq!(user.read(0, 1024), Ok([[0; 512], [1; 512]].concat()));
}

#[test]
fn a_held_request_is_overtaken_and_goes_on_when_healed() {
    let faulty = Faulty::new(ram(4096));
    let mut user = User::new(&faulty, true);
    faulty.set_rule(|request| (request.op() == Op::Write).then_some(Fault::Hold));
    user.submit(User::request(Op::Write, 0, &[1; 512]));
    assert_eq!(user.read(0, 512), Ok(vec![0; 512]));
    faulty.heal();
    assert_eq!(user.reap()[0].op(), Op::Write);
    assert_eq!(user.read(0, 512), Ok(vec![1; 512]));
}
