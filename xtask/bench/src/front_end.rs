//! A VMM with one region of memory, for the generators that drive rings themselves.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

use anyhow::Result;
use driver::Driver;
use guest_mem::{GuestAddr, Lease, Mapping, MemoryMap, Region};
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::VhostUserInflight;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

pub(super) const RING_SIZE: u16 = 128;

/// The guest memory that one ring takes.
pub(super) const RING_BYTES: u64 = 32 << 10;

/// VERSION_1 and PROTOCOL_FEATURES.
const TRANSPORT: u64 = 1 << 32 | 1 << 30;

pub(super) struct FrontEnd {
    pub(super) memory: Lease,
    frontend: Frontend,
    features: u64,
}

impl FrontEnd {
    pub(super) fn connect(socket: &Path, features: u64, memory_size: u64) -> Result<Self> {
        let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC)?);
        file.set_len(memory_size)?;
        let mapping = Mapping::shared(file.try_clone()?, 0, memory_size.try_into()?)?;
        let memory = MemoryMap::new().with(Region::new(GuestAddr(0), mapping))?.lease();

        let mut frontend = Frontend::connect(socket, 256)?;
        frontend.set_owner()?;
        frontend.get_features()?;
        frontend.set_features(TRANSPORT | features)?;
        let offered = frontend.get_protocol_features()?;
        frontend.set_protocol_features(offered)?;
        let mmap_handle = file.as_raw_fd();
        let region = VhostUserMemoryRegionInfo { memory_size, mmap_handle, ..Default::default() };
        frontend.set_mem_table(&[region])?;
        Ok(Self { memory, frontend, features })
    }

    /// Has the device log what is in flight on its first `rings`, as QEMU does for a disk.
    pub(super) fn keep_inflight_log(&mut self, rings: u16) -> Result<()> {
        let shape = VhostUserInflight::new(0, 0, rings, RING_SIZE);
        let (shape, log) = self.frontend.get_inflight_fd(&shape)?;
        Ok(self.frontend.set_inflight_fd(&shape, log.as_raw_fd())?)
    }

    /// Starts a split ring at guest address `base`, and returns it with its kick.
    pub(super) fn start_ring(&mut self, index: u16, base: u64) -> Result<(Driver, EventFd)> {
        let driver = Driver::new(&self.memory, base, RING_SIZE, self.features);
        let [desc_table_addr, avail_ring_addr, used_ring_addr] = driver.areas().map(|area| area.0);
        let areas = VringConfigData {
            desc_table_addr,
            avail_ring_addr,
            used_ring_addr,
            ..Default::default()
        };
        let (kick, call) = (EventFd::new(EFD_NONBLOCK)?, EventFd::new(EFD_NONBLOCK)?);
        let index = index.into();
        self.frontend.set_vring_num(index, RING_SIZE)?;
        self.frontend.set_vring_base(index, 0)?;
        self.frontend.set_vring_addr(index, &areas)?;
        self.frontend.set_vring_kick(index, &kick)?;
        self.frontend.set_vring_call(index, &call)?;
        self.frontend.set_vring_enable(index, true)?;
        Ok((driver, kick))
    }
}
