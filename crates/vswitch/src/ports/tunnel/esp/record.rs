//! A number that belongs to a key and only ever rises, in a file that one process has at a time.
//! `docs/formats.md` specifies it.

use std::fs::{self, File, OpenOptions};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use std::{fmt, io};

use durable_file::Existing;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const MAGIC: [u8; 8] = *b"VHTESPSQ";
const VERSION: u32 = 1;

/// Where the two halves are: far enough apart that no write to one can tear the other.
const OFFSETS: [u64; 2] = [0, 4096];

/// A process that was killed keeps its locks for a moment.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// A key, and the one address that may send with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    pub(super) fingerprint: [u8; 16],
    pub(super) sender: IpAddr,
}

impl Owner {
    /// The key's fingerprint in hex.
    pub(crate) fn name(self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.fingerprint))
    }

    fn path(self, folder: &Path, role: Role) -> PathBuf {
        let extension = if role == Role::Sent { "sent" } else { "seen" };
        folder.join(format!("{}.{extension}", self.name()))
    }

    fn octets(self) -> [u8; 16] {
        match self.sender {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// No number from the mark on has been sent.
    Sent = 1,
    /// The mark has been received.
    Seen = 2,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Half {
    magic: [u8; 8],
    checksum: U32,
    version: U32,
    compatible: U32,
    incompatible: U32,
    role: U64,
    fingerprint: [u8; 16],
    sender: [u8; 16],
    /// When the file was made, which no copy of it shares.
    birth: U64,
    mark: U64,
}

impl Half {
    fn sum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[std::mem::offset_of!(Self, version)..])
    }
}

#[derive(Debug)]
pub(super) struct Error {
    pub(super) path: PathBuf,
    pub(super) cause: String,
    /// Whether the process may not write in that folder at all.
    pub(super) is_forbidden: bool,
    /// Whether the cause may go away by itself, as a full disk or another's lock may.
    pub(super) may_pass: bool,
}

impl Error {
    pub(super) fn new(path: &Path, cause: impl Into<String>) -> Self {
        Self { path: path.into(), cause: cause.into(), is_forbidden: false, may_pass: false }
    }

    pub(super) fn io(path: &Path, error: &io::Error) -> Self {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        let cause = format!("cannot be kept: {error}; check its permissions and free space");
        let is_forbidden = matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem);
        Self { is_forbidden, may_pass: true, ..Self::new(path, cause) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a key's record {:?} {}", self.path, self.cause)
    }
}

pub(super) struct Record {
    file: Arc<File>,
    path: PathBuf,
    /// The contents of a half, apart from its mark.
    template: Half,
    /// Each half's mark, unless it is damaged.
    marks: [Option<u64>; 2],
    is_copy: bool,
}

impl Record {
    /// Opens and locks the record, if there is one.
    pub(super) fn find(folder: &Path, owner: Owner, role: Role) -> Result<Option<Self>, Error> {
        // A key that has gone one way never goes the other: its numbers would start afresh.
        let reverse = owner.path(folder, if role == Role::Sent { Role::Seen } else { Role::Sent });
        if let Ok(file) = File::open(&reverse) {
            read_halves(&file, &reverse, owner)?;
        }
        let path = owner.path(folder, role);
        let file = match private().open(&path) {
            Err(_) if fs::symlink_metadata(&path).is_err_and(|e| is_absent(&e)) => return Ok(None),
            opened => opened.map_err(|error| Error::io(&path, &error))?,
        };
        let mut record = Self::lock(file, path, owner, role)?;
        let halves = read_halves(&record.file, &record.path, owner)?;
        let halves = halves.map(|half| half.filter(|half| half.role == record.template.role));
        record.marks = halves.map(|half| Some(half?.mark.get()));
        record.is_copy = halves.iter().flatten().any(|half| half.birth != record.template.birth);
        if record.marks == [None; 2] {
            let cause =
                "is damaged, so which sequence numbers were used is unknown; replace the key";
            return Err(Error::new(&record.path, cause));
        }
        Ok(Some(record))
    }

    /// Makes a record that [`find`](Self::find) did not find. It appears whole or not at all.
    pub(super) fn create(
        folder: &Path,
        owner: Owner,
        role: Role,
        mark: u64,
    ) -> Result<Self, Error> {
        let path = owner.path(folder, role);
        let (draft, failed) = (path.with_added_extension("new"), |error| Error::io(&path, &error));
        durable_file::create_folder(folder).map_err(|error| failed(error.cause))?;
        let file = private().create(true).open(&draft).map_err(failed)?;
        let mut record = Self::lock(file, path.clone(), owner, role)?;
        // Another process has made the record from this draft meanwhile.
        if path.try_exists().map_err(failed)? {
            return Err(in_use(&path));
        }
        (0..OFFSETS.len()).try_for_each(|nth| record.write(nth, mark)).map_err(failed)?;
        let published = durable_file::publish(&record.file, &draft, &path, Existing::Replace);
        published.map_err(|error| failed(error.cause))?;
        record.marks = [Some(mark); 2];
        Ok(record)
    }

    /// Shares a record that another process has open and locked. Its marks are not read, so the
    /// first [`raise`](Self::raise) writes both halves.
    pub(super) fn adopt(fd: OwnedFd, folder: &Path, owner: Owner, role: Role) -> Self {
        Self::new(fd.into(), owner.path(folder, role), owner, role)
    }

    fn lock(file: File, path: PathBuf, owner: Owner, role: Role) -> Result<Self, Error> {
        match durable_file::lock(&file, LOCK_TIMEOUT) {
            Ok(()) => Ok(Self::new(file, path, owner, role)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(in_use(&path)),
            Err(error) => Err(Error::io(&path, &error)),
        }
    }

    fn new(file: File, path: PathBuf, owner: Owner, role: Role) -> Self {
        let born = file.metadata().and_then(|file| file.created()).unwrap_or(UNIX_EPOCH);
        let birth = born.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let template = Half {
            magic: MAGIC,
            version: VERSION.into(),
            role: (role as u64).into(),
            fingerprint: owner.fingerprint,
            sender: owner.octets(),
            birth: u64::try_from(birth).unwrap_or(0).into(),
            ..Half::new_zeroed()
        };
        Self { file: file.into(), path, template, marks: [None; 2], is_copy: false }
    }

    pub(super) fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Whether this very file is in `folder`, by whatever path.
    pub(super) fn is_in(&self, folder: &Path) -> bool {
        let identity = |file: io::Result<fs::Metadata>| file.ok().map(|it| (it.dev(), it.ino()));
        let there = fs::metadata(folder.join(self.path.file_name().unwrap_or_default()));
        identity(there).is_some_and(|there| Some(there) == identity(self.file.metadata()))
    }

    /// Whether the record's file still has a name.
    pub(super) fn exists(&self) -> bool {
        !self.file.metadata().is_ok_and(|file| file.nlink() == 0)
    }

    pub(super) fn mark(&self) -> u64 {
        self.marks[0].max(self.marks[1]).unwrap_or(0)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.marks.iter().all(Option::is_some)
    }

    /// Whether the record is a copy of the file that was written. The original may be further on.
    pub(super) fn is_copy(&self) -> bool {
        self.is_copy
    }

    /// Makes `mark` durable. Afterwards either half alone is within `reach` of it.
    pub(super) fn raise(&mut self, mark: u64, reach: u64) -> Result<(), Error> {
        let older = usize::from(self.marks[1] < self.marks[0]);
        let is_near =
            self.marks[1 - older].is_some_and(|other| mark <= other.saturating_add(reach));
        let count = if is_near && !self.is_copy { 1 } else { 2 };
        for nth in [older, 1 - older].into_iter().take(count) {
            self.marks[nth] = None;
            let written = self.write(nth, mark).and_then(|()| self.file.sync_data());
            written.map_err(|error| Error::io(&self.path, &error))?;
            self.marks[nth] = Some(mark);
        }
        self.is_copy = false;
        Ok(())
    }

    fn write(&mut self, nth: usize, mark: u64) -> io::Result<()> {
        self.template.mark = mark.into();
        self.template.checksum = self.template.sum().into();
        self.file.write_all_at(self.template.as_bytes(), OFFSETS[nth])
    }
}

/// The halves that are intact.
fn read_halves(file: &File, path: &Path, owner: Owner) -> Result<[Option<Half>; 2], Error> {
    let halves = OFFSETS.map(|offset| {
        let mut half = Half::new_zeroed();
        file.read_exact_at(half.as_mut_bytes(), offset).ok()?;
        (half.magic == MAGIC && half.checksum == half.sum()).then_some(half)
    });
    for half in halves.iter().flatten() {
        if half.version != VERSION || half.incompatible != 0 {
            return Err(Error::new(path, "is of a newer format; use a newer vhost-target"));
        }
        if half.sender != owner.octets() {
            let sender = IpAddr::from(half.sender).to_canonical();
            let cause = format!("says that {sender} has sent with it; give each sender a new key");
            return Err(Error::new(path, cause));
        }
    }
    Ok(halves.map(|half| half.filter(|half| half.fingerprint == owner.fingerprint)))
}

fn in_use(path: &Path) -> Error {
    let cause = "is in use by another port or daemon; give each port its own keys";
    Error { may_pass: true, ..Error::new(path, cause) }
}

/// A folder that is closed to us cannot hold a record of ours.
fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied)
}

pub(super) fn private() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}
