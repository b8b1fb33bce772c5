//! Making a LUKS2 volume, and taking that back, through failures.

use std::sync::Arc;

use bdev::{Bdev, BlockSize, Cipher, Crypt, CryptError, Fault, Faulty, Info, SetupIo};
use bdev::{IoError, Op, Scan};
use conformance::PowerLoss;
use rig::blk::pattern;

use crate::BLOCK_SIZES;
use crate::layers::ram;

fn format(base: Arc<dyn Bdev>) -> Result<Crypt, CryptError> {
    Crypt::options().format_luks2(base, Cipher::AesXtsPlain64, &pattern(1, 0..64))
}

fn scan(base: Arc<dyn Bdev>) -> Scan {
    SetupIo::new(base.clone()).unwrap().scan(|offset| base.extent(offset)).unwrap()
}

#[test]
fn a_power_failure_leaves_a_blank_base_an_unfinished_volume_or_a_whole_one() {
    for block in BLOCK_SIZES {
        let disk = Arc::new(PowerLoss::new(Info::new(1 << 20, block).unwrap(), 1));
        let made = format(disk.clone()).unwrap();
        assert_eq!((made.sector_size(), made.info().size()), (block, 512 << 10));
        let finished = disk.now();
        SetupIo::new(disk.clone()).unwrap().unformat(512 << 10).unwrap();
        assert_eq!(scan(disk.clone()), Scan::Blank);
        for (time, seed) in (0..=disk.now()).flat_map(|time| (0..3).map(move |seed| (time, seed))) {
            let after = Arc::new(disk.cut(time, seed));
            match Crypt::options().open_luks(after.clone(), &pattern(1, 0..64)) {
                Ok(volume) => assert_eq!(
                    (volume.luks(), volume.volume_key()),
                    (made.luks(), made.volume_key())
                ),
                Err(error) if time == finished => panic!("{error}"),
                Err(CryptError::Unfinished) => {}
                Err(_) => assert_eq!(scan(after), Scan::Blank, "at {time}"),
            }
        }
    }
}

#[test]
fn a_base_that_runs_out_of_space_is_left_blank() {
    let base = Arc::new(Faulty::new(ram(1 << 20)));
    base.set_rule(|r| {
        (r.op() == Op::Write && r.offset() > 0).then_some(Fault::Fail(IoError::NoSpace))
    });
    assert!(matches!(format(base.clone()), Err(CryptError::Write(IoError::NoSpace))));
    assert_eq!(scan(base), Scan::Blank);
}

#[test]
fn each_volume_has_a_key_and_an_identity_of_its_own_and_keeps_them() {
    let base = Arc::new(PowerLoss::new(Info::new(1 << 20, BlockSize::B512).unwrap(), 1));
    let [first, second] = [(); 2].map(|()| format(base.clone()).unwrap());
    assert!(first.disk_id() != second.disk_id() && first.volume_key() != second.volume_key());
    let again = Crypt::options().open_luks(base, &pattern(1, 0..64)).unwrap();
    assert_eq!(again.disk_id(), second.disk_id());
}
