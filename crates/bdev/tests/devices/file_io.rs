//! `FileIo`, as a back end outside the crate uses it.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use bdev::{Bdev, Channel, FileIo, Info, IoError, Opening};
use conformance::{Keeps, User};

#[derive(Debug)]
struct Raw(FileIo);

impl Bdev for Raw {
    fn info(&self) -> Info {
        Info::new(8 << 20, self.0.block_size()).unwrap()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(bdev::checked(self.info(), opening, Passthrough(self.0.channel(opening))))
    }
}

struct Passthrough(Box<dyn Channel>);

impl Channel for Passthrough {
    fn submit(&mut self, request: bdev::Request) {
        self.0.submit(request);
    }

    fn poll(&mut self, done: &mut Vec<bdev::Request>) {
        self.0.poll(done);
    }
}

#[test]
fn a_direct_file_takes_buffers_of_every_alignment() {
    let dir = rig::scratch_dir().unwrap();
    let mut options = File::options();
    options.read(true).write(true).create(true).custom_flags(libc::O_DIRECT);
    let file = options.open(dir.path().join("direct")).unwrap();
    file.set_len(8 << 20).unwrap();
    conformance::check(&Raw(FileIo::new(file).unwrap()), Keeps::Data);
}

#[test]
fn a_file_grows_as_it_is_written_and_fails_once_it_is_cut_short() {
    let file = tempfile::tempfile().unwrap();
    let disk = Raw(FileIo::new(file.try_clone().unwrap()).unwrap());
    let mut user = User::new(&disk, true);
    user.write(4096, &[7; 512]).unwrap();
    assert_eq!(file.metadata().unwrap().len(), 4608);
    assert_eq!(user.read(4096, 1024), Ok([[7; 512], [0; 512]].concat()));
    file.set_len(4096).unwrap();
    assert_eq!(user.read(4096, 512), Err(IoError::Truncated));
    assert_eq!(user.write(8192, &[1; 512]), Err(IoError::Truncated));
}

#[test]
fn a_read_only_file_refuses_writes_and_an_appending_one_or_a_folder_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let disk = Raw(FileIo::new(File::open(&file).unwrap()).unwrap());
    assert_eq!(User::new(&disk, true).write(0, &[1; 512]), Err(IoError::ReadOnly));
    let appending = File::options().append(true).open(&file).unwrap();
    for file in [appending, File::open(file.path().parent().unwrap()).unwrap()] {
        assert_eq!(FileIo::new(file).unwrap_err().kind(), io::ErrorKind::InvalidInput);
    }
}
