//! A rust-vmm VMM's own memory, used where it is.

use std::io;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use crate::{GuestAddr, Mapping, MemoryMap, Region};

/// Maps nothing anew, so private memory works too, and keeps each region alive. Regions that are
/// not both readable and writable are left out. Faults in them are the VMM's to handle.
#[doc(hidden)]
impl TryFrom<&GuestMemoryMmap> for MemoryMap {
    type Error = io::Error;

    fn try_from(memory: &GuestMemoryMmap) -> io::Result<Self> {
        memory.iter().try_fold(Self::new(), |map, region| {
            let Some(mapping) = Mapping::borrowed(region.get_mmap())? else { return Ok(map) };
            let region = Region::new(GuestAddr(region.start_addr().0), mapping);
            map.with(region).map_err(io::Error::other)
        })
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::{Bytes, GuestAddress, GuestRegionMmap, MmapRegion};

    use super::*;

    #[test]
    fn both_sides_see_one_memory_which_outlives_its_maker() {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0x4000), 0x1000)]).unwrap();
        let lease = MemoryMap::try_from(&memory).unwrap().lease();
        lease.write(GuestAddr(0x4fff), &7_u8).unwrap();
        assert_eq!(memory.read_obj::<u8>(GuestAddress(0x4fff)).unwrap(), 7);
        drop(memory);
        assert_eq!(lease.read::<u8>(GuestAddr(0x4fff)), Ok(7));
        assert!(lease.read::<u8>(GuestAddr(0x5000)).is_err());
    }

    #[test]
    fn a_rom_is_left_out_so_that_no_request_can_write_to_it() {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let rom = MmapRegion::build(None, 0x1000, libc::PROT_READ, flags).unwrap();
        let rom = GuestRegionMmap::new(rom, GuestAddress(0)).unwrap();
        let map = MemoryMap::try_from(&GuestMemoryMmap::from_regions(vec![rom]).unwrap()).unwrap();
        assert!(map.lease().write(GuestAddr(0), &7_u8).is_err());
    }
}
