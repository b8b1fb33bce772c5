//! A logical unit: how it is described, where it is, and what its queues share of it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering::Relaxed};

use bdev::{Bdev, OnError};
use executor::Local;

use super::ScsiError;
use super::command::{self, Flag, Geometry, State};
use super::range_lock::RangeLock;
use crate::disk::{self, GuestDisk, GuestMeter};
use crate::report::Report;
use crate::{DiskStats, Limit};

/// As long as a UUID, which is also QEMU's limit.
pub(super) const MAX_SERIAL: usize = 36;

/// Where a [`Lun`] is on its controller. It is shown as `TARGET:LUN`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LunAddress(u32);

impl LunAddress {
    /// The highest LUN of a target.
    pub const MAX_LUN: u16 = 16383;

    /// `None` if `lun` is above [`MAX_LUN`](Self::MAX_LUN).
    #[inline]
    pub fn new(target: u8, lun: u16) -> Option<Self> {
        (lun <= Self::MAX_LUN).then_some(Self(u32::from(target) << u16::BITS | u32::from(lun)))
    }

    /// The target's number.
    pub fn target(self) -> u8 {
        self.0.to_le_bytes()[2]
    }

    /// The number within the target.
    pub fn lun(self) -> u16 {
        (self.0 & 0xffff) as u16
    }

    /// Every address of the same target.
    pub(super) fn siblings(self) -> std::ops::RangeInclusive<Self> {
        Self(self.0 & !0xffff)..=Self(self.0 | u32::from(Self::MAX_LUN))
    }
}

impl fmt::Display for LunAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.target(), self.lun())
    }
}

/// A SCSI disk that is on no controller yet.
#[derive(Clone, Debug)]
#[must_use]
pub struct Lun {
    bdev: Arc<dyn Bdev>,
    serial: String,
    read_only: bool,
    write_cache: bool,
    limits: Vec<Limit>,
    on_error: OnError,
    verify_disk: bool,
}

impl Lun {
    /// A disk with a write cache. Its `serial` number is 1 to 36 printable ASCII characters, and
    /// must be its own: guests take two disks with one number for two paths to one disk.
    pub fn new(bdev: Arc<dyn Bdev>, serial: &str) -> Self {
        let (serial, on_error) = (serial.into(), OnError::Wait);
        Self {
            bdev,
            serial,
            read_only: false,
            write_cache: true,
            limits: Vec::new(),
            on_error,
            verify_disk: true,
        }
    }

    /// Refuses the guest's writes. A disk on a read-only bdev always does.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }

    /// Whether writes need a flush to be durable, until the guest chooses otherwise.
    pub fn write_cache(self, write_cache: bool) -> Self {
        Self { write_cache, ..self }
    }

    /// The rates that the guest may not exceed.
    pub fn limits(self, limits: &[Limit]) -> Self {
        Self { limits: limits.into(), ..self }
    }

    /// What becomes of commands while the storage is full or out of reach. By default they wait.
    pub fn on_error(self, on_error: OnError) -> Self {
        Self { on_error, ..self }
    }

    /// Whether a guest that reconnects, or arrives by migration or restore, is served only if this
    /// is the disk that it had. By default it is: see [`Refusal`](crate::Refusal).
    pub fn verify_disk(self, verify_disk: bool) -> Self {
        Self { verify_disk, ..self }
    }

    /// The world wide name of a disk with this serial number, in every release.
    pub fn wwn(serial: &str) -> u64 {
        command::wwn(serial)
    }
}

/// The prefix of log lines about a LUN.
fn prefix(address: LunAddress) -> String {
    format!("LUN {address}: ")
}

/// A disk on a controller.
#[derive(Debug)]
pub(super) struct Unit {
    pub(super) address: LunAddress,
    pub(super) bdev: Arc<dyn Bdev>,
    pub(super) serial: String,
    pub(super) write_cache: bool,
    pub(super) meter: Arc<GuestMeter>,
    pub(super) range_lock: Arc<RangeLock>,
    /// Written only under the controller's lock, so that a change is also recorded.
    state: AtomicU16,
    /// The size that the guest has been told of.
    size: AtomicU64,
    shift: u32,
    errors: AtomicU64,
}

impl Unit {
    pub(super) fn new(
        address: LunAddress,
        lun: Lun,
        report: &Arc<Report>,
    ) -> Result<Self, ScsiError> {
        let is_printable = lun.serial.bytes().all(|byte| (b' '..=b'~').contains(&byte));
        if !is_printable || !(1..=MAX_SERIAL).contains(&lun.serial.len()) {
            return Err(ScsiError::Serial(lun.serial));
        }
        let info = lun.bdev.info();
        let mut state = State::default();
        state.set(Flag::ReadOnly, lun.read_only || info.read_only());
        let meter = GuestMeter::new(disk::policy(lun.on_error, report, prefix(address)));
        meter.set_limits(&lun.limits);
        meter.set_verified(lun.verify_disk);
        Ok(Self {
            address,
            bdev: lun.bdev,
            serial: lun.serial,
            write_cache: lun.write_cache,
            meter,
            range_lock: Arc::default(),
            state: state.0.into(),
            size: info.size().into(),
            shift: info.block_size().bytes().ilog2(),
            errors: 0.into(),
        })
    }

    /// Stands for "this disk has accepted the command", in any process.
    pub(super) fn mark(&self) -> u64 {
        command::wwn(&self.serial)
    }

    pub(super) fn disk(&self) -> GuestDisk {
        let (bdev, meter) = (self.bdev.clone(), self.meter.clone());
        let serial = crc32fast::hash(self.serial.as_bytes());
        GuestDisk { key: self.address.0, serial, prefix: prefix(self.address), bdev, meter }
    }

    #[inline]
    pub(super) fn state(&self) -> State {
        State(self.state.load(Relaxed))
    }

    /// Changes the state. Only the holder of the controller's lock may call this.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state();
        let output = change(&mut state);
        if state != self.state() {
            self.state.store(state.0, Relaxed);
        }
        output
    }

    #[inline]
    pub(super) fn geometry(&self) -> Geometry {
        Geometry { size: self.size.load(Relaxed), shift: self.shift }
    }

    /// Takes up the bdev's size, and returns whether that is new.
    pub(super) fn resize(&self) -> bool {
        let size = self.bdev.info().size();
        self.size.swap(size, Relaxed) != size
    }

    /// Flushes a LUN that no queue uses any more, and lets go of it.
    pub(super) async fn last_flush(
        self: Arc<Self>,
        local: &Local,
        report: &Report,
    ) -> Result<(), ScsiError> {
        if self.state().has(Flag::ReadOnly) {
            return Ok(());
        }
        let flushed = disk::last_flush(local, &*self.bdev, report).await;
        flushed.map_err(|cause| ScsiError::Flush(self.address, cause))
    }

    pub(super) fn count_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    pub(super) fn stats(&self) -> DiskStats {
        let mut stats = self.meter.stats();
        stats.errors = self.errors.load(Relaxed);
        stats
    }
}
