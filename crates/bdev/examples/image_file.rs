//! A file-backed bdev of your own, on the core's io_uring and with no unsafe code: an image format
//! with a header, whose file grows as it is written. Its test is the conformance suite.
//!
//! ```sh
//! cargo run --example image_file -- /tmp/example.img
//! ```

#![forbid(unsafe_code)]

use std::error::Error;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use bdev::{Bdev, Blocking, Channel, FileIo, Info, Op, Opening, Request};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The header is this magic and the disk's size, little-endian. The data follows at `DATA`.
const MAGIC: [u8; 8] = *b"EXAMPLE1";
const DATA: u64 = 4096;

/// What all cores share.
#[derive(Debug)]
struct Image {
    info: Info,
    io: FileIo,
}

impl Image {
    fn create(path: &Path, size: u64) -> Result<()> {
        let file = fs::File::create_new(path)?;
        file.write_all_at([MAGIC, size.to_le_bytes()].as_flattened(), 0)?;
        Ok(file.sync_all()?)
    }

    /// Opening is not on a polling core, so it may block.
    fn open(path: &Path) -> Result<Self> {
        let file = fs::File::options().read(true).write(true).open(path)?;
        file.try_lock()?;
        let mut header = [[0; 8]; 2];
        file.read_exact_at(header.as_flattened_mut(), 0)?;
        let [MAGIC, size] = header else { return Err("the file is no example image".into()) };
        let io = FileIo::new(file)?;
        Ok(Self { info: Info::new(u64::from_le_bytes(size), io.block_size())?, io })
    }
}

impl Bdev for Image {
    fn info(&self) -> Info {
        self.info
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(bdev::checked(self.info, opening, ImageChannel { file: self.io.channel(opening) }))
    }
}

/// What one queue has for itself. It moves each request to its place in the file, and back.
struct ImageChannel {
    file: Box<dyn Channel>,
}

impl Channel for ImageChannel {
    fn submit(&mut self, mut request: Request) {
        // A flush's offset means nothing, and may be any number.
        request.set_offset(request.offset().wrapping_add(DATA));
        self.file.submit(request);
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        let earlier = done.len();
        self.file.poll(done);
        for request in &mut done[earlier..] {
            request.set_offset(request.offset().wrapping_sub(DATA));
        }
    }

    fn hurry(&mut self) {
        self.file.hurry();
    }
}

/// Counts its runs in the image's first sector.
fn count_run(path: &Path) -> Result<u8> {
    if !path.exists() {
        Image::create(path, 1 << 30)?;
    }
    let mut disk = Blocking::new(Arc::new(Image::open(path)?))?;
    let mut sector = disk.read(0, 512)?;
    sector[0] = sector[0].wrapping_add(1);
    disk.write(0, &sector)?;
    disk.run(Op::Flush, 0)?;
    Ok(sector[0])
}

fn main() -> Result<()> {
    let path = PathBuf::from(std::env::args_os().nth(1).ok_or("usage: image_file FILE")?);
    println!("this is run {} on {}", count_run(&path)?, path.display());
    Ok(())
}

#[test]
fn the_image_passes_the_conformance_suite() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("image");
    Image::create(&path, 16 << 20).unwrap();
    conformance::check(&Image::open(&path).unwrap(), conformance::Keeps::Data);
}

#[test]
fn the_image_keeps_its_data_and_takes_only_the_space_that_was_written() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("image");
    assert_eq!([count_run(&path).unwrap(), count_run(&path).unwrap()], [1, 2]);
    assert_eq!(fs::metadata(&path).unwrap().len(), DATA + 512);
}
