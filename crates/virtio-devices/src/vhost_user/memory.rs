//! The memory that a front end shares: the guest's, the dirty log and the in-flight log.

use std::fs::File;
use std::io;
use std::sync::Arc;

use guest_mem::{DirtyLog, GuestAddr, Mapping, MemoryMap, Region};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use vhost::vhost_user::message::{
    FrontendReq, VhostUserInflight, VhostUserLog, VhostUserMemoryRegion,
};
use virtq::InflightRegion;
use vm_memory::ByteValued;
use zerocopy::IntoBytes;

use super::error::Error;
use super::handover::Handover;

/// The most memory regions. KVM has long had this many slots, and QEMU can use about as many.
pub(super) const MAX_REGIONS: usize = 509;

/// The most guest memory. A sparse file costs a front end nothing, and could take all of this
/// process's addresses.
const MAX_MEMORY: u64 = 8 << 40;
/// The largest log, which is enough for a dirty log of 256 TiB of guest addresses.
const MAX_LOG: u64 = 8 << 30;

/// Guest memory, and where the front end has it mapped: that is how it names rings.
#[derive(Clone, Default)]
pub(super) struct Memory {
    pub(super) map: MemoryMap,
    regions: Vec<(VhostUserMemoryRegion, Arc<File>)>,
}

impl Memory {
    pub(super) fn with(&self, region: VhostUserMemoryRegion, file: File) -> Result<Self, Error> {
        if self.regions.len() == MAX_REGIONS {
            return Err(Error::TooManyRegions(MAX_REGIONS));
        }
        let taken: u64 = self.regions.iter().map(|(region, _)| region.memory_size).sum();
        if region.memory_size > MAX_MEMORY - taken {
            return Err(Error::TooLarge("guest memory", MAX_MEMORY));
        }
        let mapping = map(&file, region.mmap_offset, region.memory_size)?;
        let map = self.map.with(Region::new(GuestAddr(region.guest_phys_addr), mapping))?;
        Ok(Self { map, regions: [&self.regions[..], &[(region, file.into())]].concat() })
    }

    pub(super) fn without(&self, region: VhostUserMemoryRegion) -> Result<Self, Error> {
        let start = region.guest_phys_addr;
        let map = self.map.without(GuestAddr(start), region.memory_size)?;
        let others = self.regions.iter().filter(|(other, _)| other.guest_phys_addr != start);
        Ok(Self { map, regions: others.cloned().collect() })
    }

    /// Whether the memory has `region`, judged by the fields that `REM_MEM_REG` compares.
    pub(super) fn has(&self, region: VhostUserMemoryRegion) -> bool {
        let identity = |r: &VhostUserMemoryRegion| (r.guest_phys_addr, r.memory_size, r.user_addr);
        self.regions.iter().any(|(other, _)| identity(other) == identity(&region))
    }

    pub(super) fn export(&self, handover: &mut Handover) -> io::Result<()> {
        self.regions.iter().try_for_each(|(region, file)| {
            let padded = [0_u64.as_bytes(), region.as_slice()].concat();
            handover.add_with(FrontendReq::ADD_MEM_REG, &padded, [file])
        })
    }

    /// The guest address of an address in the front end's own process.
    pub(super) fn guest_address(&self, user_addr: u64) -> Option<GuestAddr> {
        self.regions.iter().find_map(|(region, _)| {
            let offset = user_addr.checked_sub(region.user_addr)?;
            (offset < region.memory_size).then(|| GuestAddr(region.guest_phys_addr + offset))
        })
    }
}

/// A log, with the message that brought it.
pub(super) struct Log<T> {
    pub(super) log: T,
    request: FrontendReq,
    payload: Vec<u8>,
    file: File,
}

impl<T> Log<T> {
    pub(super) fn export(&self, handover: &mut Handover) -> io::Result<()> {
        handover.add_with(self.request, &self.payload, [&self.file])
    }
}

pub(super) fn dirty_log(shape: VhostUserLog, file: File) -> Result<Log<DirtyLog>, Error> {
    let bitmap = Arc::new(map_log(&file, shape.mmap_offset, shape.mmap_size)?);
    let log = DirtyLog::new(&bitmap).map_err(|error| Error::Mapping(io::Error::other(error)))?;
    Ok(Log { log, request: FrontendReq::SET_LOG_BASE, payload: shape.as_slice().into(), file })
}

pub(super) fn inflight_region(
    shape: VhostUserInflight,
    file: File,
) -> Result<Log<InflightRegion>, Error> {
    let mapping = map_log(&file, shape.mmap_offset, shape.mmap_size)?;
    let log = InflightRegion::open(mapping, shape.num_queues, shape.queue_size)?;
    Ok(Log { log, request: FrontendReq::SET_INFLIGHT_FD, payload: inflight_payload(shape), file })
}

/// Encodes `shape` field by field, since the structure's padding is not initialised.
pub(super) fn inflight_payload(shape: VhostUserInflight) -> Vec<u8> {
    let VhostUserInflight { mmap_size, mmap_offset, num_queues, queue_size } = shape;
    [[mmap_size, mmap_offset].as_bytes(), [num_queues, queue_size, 0, 0].as_bytes()].concat()
}

/// An in-flight region of zeros, for the front end to keep.
pub(super) fn new_inflight_file(size: u64) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("vhost-target-inflight", flags)?);
    file.set_len(size)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

fn map_log(file: &File, offset: u64, size: u64) -> Result<Mapping, Error> {
    if size > MAX_LOG { Err(Error::TooLarge("a log", MAX_LOG)) } else { map(file, offset, size) }
}

fn map(file: &File, offset: u64, size: u64) -> Result<Mapping, Error> {
    let len = usize::try_from(size).unwrap_or(usize::MAX);
    file.try_clone().and_then(|file| Mapping::shared(file, offset, len)).map_err(Error::Mapping)
}
