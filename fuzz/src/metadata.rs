//! Pools, arrays and LUKS2 volumes whose stored metadata is forged.
//!
//! The first two are made here and then patched; under `cfg(fuzzing)` their checksums always hold.
//! A LUKS2 header is sealed around the input. What opens must be usable, and stay within its base.

use std::sync::{Arc, LazyLock};

use bdev::{Bdev, BlockSize, Crypt, Ram};
use conformance::User;
use lvol::{Pool, Provisioning};
use pmem_raid::{Array, Level, Member};
use sha2::{Digest, Sha256};

use crate::input::Input;

const SIZE: usize = 16 << 20;
const PAGE: usize = 4096;
const LEVELS: [Level; 2] = [Level::Raid1, Level::Raid5];

/// The pages of a device that are not blank, each with its offset.
type Image = Vec<(u64, Vec<u8>)>;

fn blank() -> Arc<Ram> {
    Arc::new(Ram::new(SIZE as u64, BlockSize::B512).unwrap())
}

fn image(device: &Ram) -> Image {
    let mut user = User::new(device, false);
    let pages = (0..SIZE as u64).step_by(PAGE).map(|at| (at, user.read(at, PAGE).unwrap()));
    pages.filter(|(_, page)| page[..] != [0; PAGE]).collect()
}

fn patched(images: &[Image], mut input: Input<'_>) -> Vec<Arc<Ram>> {
    let mut images = images.to_vec();
    while let Some(which) = input.step() {
        let (page, at) = (usize::from(input.byte()), usize::from(input.word()) % (PAGE - 8));
        let bytes = input.take(1 << (which & 3));
        // A patch to all members alike is one that they cannot outvote.
        for (nth, image) in images.iter_mut().enumerate() {
            if which >> (2 + nth) & 1 == 0 {
                let page = page % image.len();
                image[page].1[at..][..bytes.len()].copy_from_slice(bytes);
            }
        }
    }
    let restore = |image: &Image| {
        let device = blank();
        let mut user = User::new(&*device, false);
        image.iter().for_each(|(at, page)| user.write(*at, page).unwrap());
        device
    };
    images.iter().map(restore).collect()
}

/// A device may refuse a write, but must give back one that it took.
fn exercise(device: &dyn Bdev) {
    let mut user = User::new(device, false);
    let _ = user.read(0, PAGE);
    if user.write(0, &[9; PAGE]).is_ok() {
        assert!(user.read(0, PAGE).ok().is_none_or(|page| page == [9; PAGE]));
    }
}

fn pool(input: Input<'_>) {
    static GOLDEN: LazyLock<Image> = LazyLock::new(|| {
        let base = blank();
        let pool = Pool::options().cluster_size(64 << 10).create(base.clone()).unwrap();
        exercise(&pool.create("disk", 1 << 30, Provisioning::Thin).unwrap());
        pool.snapshot(&[("disk", "monday")]).unwrap();
        drop(pool);
        image(&base)
    });
    let base = patched(std::slice::from_ref(&GOLDEN), input).remove(0);
    let is_sound = lvol::check(&*base).is_ok_and(|findings| findings.problems.is_empty());
    if let Ok(pool) = Pool::options().open(base.clone()) {
        let usable = pool.volumes().into_iter().filter(|it| it.describe().damage.is_none());
        usable.for_each(|volume| exercise(&volume));
        let _ = (pool.usage(), pool.delete("monday"), pool.flush());
    }
    if is_sound {
        assert_eq!(lvol::check(&*base).unwrap().problems, [""; 0], "use has damaged a sound pool");
    }
}

fn array(level: usize, input: Input<'_>) {
    fn members(bases: &[Arc<Ram>]) -> impl Iterator<Item = Member> {
        bases.iter().zip(["a", "b", "c"]).map(|(base, name)| Member::new(name, base.clone()))
    }
    static GOLDEN: LazyLock<[[Image; 3]; 2]> = LazyLock::new(|| {
        LEVELS.map(|level| {
            let bases = [blank(), blank(), blank()];
            exercise(&Array::options(level).open(members(&bases)).unwrap());
            bases.map(|base| image(&base))
        })
    });
    let bases = patched(&GOLDEN[level], input);
    if let Ok(array) = Array::options(LEVELS[level]).existing(true).open(members(&bases)) {
        assert!(array.info().size() <= 3 * SIZE as u64);
        exercise(&array);
        array.status();
    }
}

fn luks2(json: &[u8]) {
    const COPY: usize = 16 << 10;
    let mut header = vec![0; COPY];
    let json = &json[..json.len().min(COPY - PAGE)];
    let size = (COPY as u64).to_be_bytes();
    for (at, bytes) in [(0, &b"LUKS\xba\xbe\0\x02"[..]), (8, &size), (72, b"sha256"), (PAGE, json)]
    {
        header[at..][..bytes.len()].copy_from_slice(bytes);
    }
    let sum = Sha256::digest(&header);
    header[448..480].copy_from_slice(&sum);
    let base = blank();
    User::new(&*base, false).write(0, &header).unwrap();
    // With a passphrase, the input would choose how long the key takes to derive.
    let key = [[1; 32], [2; 32]].concat();
    if let Ok(disk) = Crypt::options().reopen_luks(base.clone(), &key) {
        assert!(disk.info().size() <= SIZE as u64);
        exercise(&disk);
        assert!(User::new(&*base, false).read(0, COPY).unwrap() == header);
    }
}

pub(crate) fn run(mut input: Input<'_>) {
    match input.byte() % 4 {
        0 => pool(input),
        1 => luks2(input.0),
        level => array(usize::from(level - 2), input),
    }
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let luks2 = br#"{"keyslots":{},"config":{"keyslots_size":"4096"},
        "segments":{"0":{"type":"crypt","offset":"1048576","size":"dynamic","iv_tweak":"0",
        "encryption":"aes-xts-plain64","sector_size":512}},
        "digests":{"0":{"type":"pbkdf2","keyslots":[],"segments":["0"],"hash":"sha256",
        "iterations":1,"salt":"AAAA","digest":"AAAA"}}}"#;
    let patches = (0..12).flat_map(|page| [0, 2, 3].map(|kind| vec![kind, 0, page, 40, 0, 1]));
    patches.chain([vec![0], vec![2], vec![3], [&[1], &luks2[..]].concat()]).collect()
}
