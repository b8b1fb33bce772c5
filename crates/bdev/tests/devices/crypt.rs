//! `Crypt`, as a plain device.

use std::sync::{Arc, Mutex};

use bdev::BlockSize::{B512, B4096};
use bdev::{Bdev, Channel, Cipher, Crypt, CryptError, CryptOptions, Fault, Faulty, File};
use bdev::{Info, IoError, Op, Opening, Ram, Request, Split};
use conformance::{Keeps, User, check};
use sha2::{Digest, Sha256};

use crate::SIZE;
use crate::layers::{ram, shuffling};

const XTS: Cipher = Cipher::AesXtsPlain64;
const CBC: Cipher = Cipher::AesCbcEssivSha256;

fn key(len: u8) -> Vec<u8> {
    (0..len).collect()
}

fn open(base: Arc<dyn Bdev>, cipher: Cipher, options: CryptOptions) -> Crypt {
    options.open(base, cipher, &key(32)).unwrap()
}

fn xts(base: Arc<dyn Bdev>) -> Crypt {
    open(base, XTS, Crypt::options())
}

/// A request's operation, offset, length and durability.
type Seen = (Op, u64, u64, bool);

/// Each request that reaches `base` from now on.
fn record(base: &Faulty) -> Arc<Mutex<Vec<Seen>>> {
    let seen = Arc::<Mutex<Vec<_>>>::default();
    let log = seen.clone();
    base.set_rule(move |r| {
        log.lock().unwrap().push((r.op(), r.offset(), r.size(), r.is_fua()));
        None
    });
    seen
}

/// The start of the SHA-256 of 8 KiB of ciphertext at 12 KiB, as computed with OpenSSL.
#[test]
fn the_ciphertext_is_as_known() {
    let cases = [
        (XTS, 64, B512, false, 0x0, 0xbaa001663c919c9dfb7e75883685071a),
        (XTS, 32, B4096, false, 0x0, 0xf1aacde7b5354b5b8d7a0da9bfd83e55),
        (XTS, 32, B4096, true, 0x0, 0x962a2a2e247fcea967127edc580b866e),
        (XTS, 64, B4096, true, 0x10000000000, 0x11efeb511184ee853cc79badf2f9bef5),
        (XTS, 64, B512, false, 0xffffffe7, 0x74a0a256062413975fdf4b3107f527c3),
        (CBC, 32, B512, false, 0x0, 0x035c2242b60d192a1f2dc74438c11117),
        (CBC, 16, B4096, false, 0x0, 0x9b15ca73d35a878b87480f9ef813034c),
        (CBC, 24, B4096, true, 0x10000000000, 0xfcbb715d98a5ffd7ec754a2166a75ed4),
    ];
    let plain: Vec<_> = (0..251).cycle().take(8192).collect();
    for (cipher, key_len, sector, large, iv_offset, expected) in cases {
        let base = ram(1 << 20);
        let options = Crypt::options().sector_size(sector).iv_large_sectors(large);
        let crypt = options.iv_offset(iv_offset).open(base.clone(), cipher, &key(key_len)).unwrap();
        let mut user = User::new(&crypt, true);
        user.write(12288, &plain).unwrap();
        let digest = Sha256::digest(User::new(&*base, true).read(12288, 8192).unwrap());
        let actual = u128::from_be_bytes(*digest.first_chunk().unwrap());
        assert_eq!(actual, expected, "{cipher}, {key_len}, {sector:?}, {large}, {iv_offset}");
        assert_eq!(user.read(16384, 4096).unwrap(), plain[4096..]);
    }
}

#[test]
fn xts_conforms() {
    check(&xts(ram(SIZE)), Keeps::Data);
}

#[test]
fn cbc_conforms_on_a_faulty_base() {
    check(&open(shuffling(SIZE), CBC, Crypt::options()), Keeps::Data);
}

#[test]
fn large_sectors_conform_on_a_faulty_base_with_a_ragged_end() {
    let options = Crypt::options().sector_size(B4096).iv_large_sectors(true);
    let crypt = open(shuffling(SIZE + 512), XTS, options);
    assert_eq!((crypt.info().size(), crypt.info().block_size()), (SIZE, B4096));
    check(&crypt, Keeps::Data);
}

#[test]
fn it_conforms_on_a_direct_file_and_on_a_read_only_one() {
    let Some(dir) = rig::require(rig::disk_dir()) else { return };
    let options = || File::options().size(SIZE).block_size(B4096).direct(true);
    for options in [options().create(true), options().read_only(true)] {
        let file = Arc::new(options.open(&dir.path().join("image")).unwrap());
        let crypt = open(file.clone(), CBC, Crypt::options().sector_size(B4096));
        assert_eq!(crypt.info(), file.info());
        check(&crypt, Keeps::Data);
    }
}

#[test]
fn small_sectors_on_large_blocks_make_large_blocks() {
    let crypt = xts(Arc::new(Ram::new(SIZE, B4096).unwrap()));
    assert_eq!((crypt.sector_size(), crypt.info().block_size()), (B512, B4096));
}

#[test]
fn the_ciphertext_under_any_layers_shows_what_is_blank() {
    let top = Split::new(Arc::new(xts(Arc::new(xts(ram(8192))))), 4096, Some(1024)).unwrap();
    User::new(&top, true).write(512, &[0; 512]).unwrap();
    let stored = User::new(&*top.ciphertext().unwrap(), true).read(0, 1024).unwrap();
    assert!(stored[..512] == [0; 512] && stored[512..] != [0; 512]);
}

#[test]
fn a_failed_read_leaves_nothing_but_plaintext_in_its_buffer() {
    let base = Arc::new(Faulty::new(ram(SIZE)));
    let mut user = User::new(&xts(base.clone()), true);
    user.write(0, &[7; 1 << 20]).unwrap();
    base.set_rule(|r| (r.offset() == 256 << 10).then_some(Fault::Fail(IoError::Os(5))));
    user.submit(User::request(Op::Read, 0, &[1; 1 << 20]));
    let (request, mut bytes) = (user.reap().remove(0), vec![0; 1 << 20]);
    request.data().read_into(0, &mut bytes).unwrap();
    assert_eq!(request.result(), Err(IoError::Os(5)));
    assert!(bytes.iter().all(|byte| [1, 7].contains(byte)) && bytes[256 << 10] == 1);

    assert_eq!(user.write(0, &[8; 1 << 20]), Err(IoError::Os(5)));
    base.heal();
    assert_eq!(user.read(256 << 10, 512), Ok(vec![7; 512]));
}

#[test]
fn failfast_goes_down_and_a_transient_error_comes_up() {
    let base = Arc::new(Faulty::new(ram(SIZE)));
    let mut user = User::new(&open(base.clone(), XTS, Crypt::options().discard(true)), true);
    let zeroes = Op::WriteZeroes { len: 1 << 20, unmap: true };
    for error in [IoError::NoSpace, IoError::Unavailable, IoError::TimedOut] {
        base.set_rule(move |r| r.is_failfast().then_some(Fault::Fail(error)));
        for op in [Op::Read, Op::Write, Op::Flush, Op::Discard { len: 512 }, zeroes] {
            let mut request = User::request(op, 0, &[1; 256 << 10]);
            request.set_failfast(true);
            user.submit(request);
            assert_eq!(user.reap()[0].result(), Err(error));
            assert!(user.run(op, 0, &[1; 256 << 10]).is_ok());
        }
    }
}

#[test]
fn flushes_and_durability_reach_the_base_and_zeroing_is_a_write() {
    let base = Arc::new(Faulty::new(ram(SIZE)));
    let mut user = User::new(&open(base.clone(), XTS, Crypt::options().discard(true)), true);
    let seen = record(&base);
    for op in [Op::Write, Op::WriteZeroes { len: 512, unmap: true }] {
        let mut request = User::request(op, 1024, &[1; 512]);
        request.set_fua(true);
        user.submit(request);
        user.reap();
    }
    user.run(Op::Flush, 0, &[]).unwrap();
    let write = (Op::Write, 1024, 512, true);
    assert_eq!(*seen.lock().unwrap(), [write, write, (Op::Flush, 0, 0, false)]);
    assert_eq!(user.read(1024, 512), Ok(vec![0; 512]));
}

#[test]
fn a_discard_reaches_the_base_only_if_asked_for() {
    let discard = Op::Discard { len: 1 << 20 };
    for (allowed, expected) in [(false, &[][..]), (true, &[(discard, 4096, 1 << 20, false)])] {
        let base = Arc::new(Faulty::new(ram(SIZE)));
        let crypt = open(base.clone(), XTS, Crypt::options().discard(allowed));
        let seen = record(&base);
        User::new(&crypt, true).run(discard, 4096, &[]).unwrap();
        assert_eq!(*seen.lock().unwrap(), expected);
        assert!(crypt.extent(4096).is_allocated());
    }
}

#[test]
fn a_huge_request_takes_bounded_steps_and_memory_and_lets_small_ones_pass() {
    let base = Arc::new(Faulty::new(ram(64 << 20)));
    let mut user = User::new(&xts(base.clone()), true);
    let held = Arc::new(Mutex::new(0));
    let count = held.clone();
    base.set_rule(move |request| {
        (request.op() == Op::Write).then(|| *count.lock().unwrap() += request.size())?;
        Some(Fault::Hold)
    });
    user.submit(User::request(Op::WriteZeroes { len: 64 << 20, unmap: false }, 0, &[]));
    user.poll();
    assert_eq!(*held.lock().unwrap(), 128 << 10);
    (0..100).for_each(|_| assert!(user.poll().is_empty()));
    assert_eq!(*held.lock().unwrap(), 4 << 20);
    user.read(0, 4096).unwrap();
    base.heal();
    assert_eq!(user.reap()[0].result(), Ok(()));
    assert_eq!(user.read((64 << 20) - 512, 512), Ok(vec![0; 512]));
}

/// Keeps each write until it is hurried, and then fails it, as a full pool does.
#[derive(Debug, Default)]
struct Full {
    held: Vec<Request>,
    is_hurried: bool,
}

#[derive(Debug)]
struct FullDevice;

impl Bdev for FullDevice {
    fn info(&self) -> Info {
        Info::new(4096, B512).unwrap()
    }

    fn open(&self, _: &Opening<'_>) -> std::io::Result<Box<dyn Channel>> {
        Ok(Box::<Full>::default())
    }
}

impl Channel for Full {
    fn submit(&mut self, mut request: Request) {
        request.set_result(if request.op() == Op::Write { Err(IoError::NoSpace) } else { Ok(()) });
        self.held.push(request);
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        done.extend(self.held.extract_if(.., |r| self.is_hurried || r.result().is_ok()));
    }

    fn hurry(&mut self) {
        self.is_hurried = true;
    }
}

#[test]
fn hurrying_reaches_the_base() {
    let executor = executor::Executor::new(executor::PollMode::Adaptive).unwrap();
    let opening = Opening::new(executor.local(), std::task::Waker::noop(), 1);
    let (mut channel, mut done) = (xts(Arc::new(FullDevice)).open(&opening).unwrap(), Vec::new());
    channel.submit(User::request(Op::Write, 0, &[0; 512]));
    channel.poll(&mut done);
    assert!(done.is_empty());
    channel.hurry();
    channel.poll(&mut done);
    assert_eq!(done[0].result(), Err(IoError::NoSpace));
}

#[test]
fn it_grows_with_its_base_under_an_open_channel() {
    let dir = tempfile::tempdir().unwrap();
    let file = File::options().size(8192).create(true).open(&dir.path().join("image"));
    let file = Arc::new(file.unwrap());
    let crypt = open(file.clone(), XTS, Crypt::options().sector_size(B4096));
    let mut user = User::new(&crypt, true);
    assert_eq!(user.write(8192, &[3; 4096]), Err(IoError::OutOfRange));
    file.grow(12288 + 512).unwrap();
    crypt.refresh().unwrap();
    assert_eq!(crypt.info().size(), 12288);
    user.write(8192, &[3; 4096]).unwrap();
    assert_eq!(user.read(8192, 4096), Ok(vec![3; 4096]));
}

#[test]
fn bad_keys_and_layouts_are_refused_and_no_key_is_printed() {
    let refusal = |options: CryptOptions, cipher, key: &[u8]| {
        options.open(ram(2048), cipher, key).unwrap_err()
    };
    let (small, large) = (Crypt::options(), Crypt::options().sector_size(B4096));
    assert!(refusal(small, XTS, &key(65)).to_string().contains("takes 32, 48 or 64"));
    assert!(matches!(refusal(small, CBC, &key(64)), CryptError::KeyLength { len: 64, .. }));
    assert!(matches!(refusal(small, XTS, &[5; 64]), CryptError::WeakKey));
    assert!(matches!(refusal(large.iv_offset(4), XTS, &key(64)), CryptError::IvOffset(4)));
    let wrapping = large.iv_large_sectors(true).iv_offset(u64::MAX - 7);
    assert!(refusal(wrapping, XTS, &key(64)).to_string().contains("IV offset of 2^63"));
    assert!(matches!(refusal(large, XTS, &key(64)), CryptError::Shape(_)));
    for cipher in [XTS, CBC] {
        let shown = format!("{:?}", open(ram(512), cipher, small));
        assert!(shown.contains("Key { .. }") && !shown.contains("1, 2, 3"), "{shown}");
    }
}
