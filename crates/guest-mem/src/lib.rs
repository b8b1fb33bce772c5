//! Bounds-checked access to memory that a guest can change at any moment.
//!
//! No type here hands out `&[u8]` over such memory: bytes are copied in and out.
//!
//! - A [`Mapping`] owns mapped pages, and survives its file being cut short.
//! - A [`MemoryMap`] places mappings at guest addresses. It never changes: adding or removing a
//!   [`Region`] makes a new map.
//! - A [`Lease`] is one core's handle on a map. Pages stay mapped while any lease on them lives.
//! - A [`Scatter`] is a list of buffers under a lease, seen as one run of bytes.
//! - A [`Span`] is one buffer, such as a frame.
//! - A [`DirtyLog`] tells a migrating VMM which pages were written.
//!
//! ```
//! use guest_mem::{GuestAddr, Mapping, MemoryMap, Region, Scatter};
//!
//! let ram = Region::new(GuestAddr(0x1000), Mapping::anonymous(0x4000)?);
//! let lease = MemoryMap::new().with(ram)?.lease();
//!
//! let mut buffer = Scatter::new();
//! buffer.reset(&lease);
//! buffer.push(GuestAddr(0x3000), 2)?;
//! buffer.push(GuestAddr(0x1000), 3)?;
//! assert!(buffer.push(GuestAddr(0x9000), 1).is_err());
//!
//! buffer.write(0, b"hello")?;
//! assert_eq!(&lease.read::<[u8; 3]>(GuestAddr(0x1000))?, b"llo");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod canary;
mod copier;
mod dirty;
mod kernels;
mod lease;
mod lent;
mod map;
mod mapping;
#[cfg(feature = "rust-vmm")]
mod rust_vmm;
mod scatter;
mod send;
mod shared;
mod sigbus;
mod span;

#[doc(hidden)]
pub use canary::Canary;
pub use copier::Copier;
pub use dirty::DirtyLog;
pub use lease::{Lease, Unmapped, View};
#[doc(hidden)]
pub use lent::LendableBuffer;
pub use map::{GuestAddr, MapError, MemoryMap, Region};
pub use mapping::{Mapping, OutOfRange};
pub use scatter::Scatter;
#[doc(hidden)]
pub use shared::{Atomic, Shared};
#[doc(hidden)]
pub use sigbus::Rescue;
pub use span::Span;
#[doc(hidden)]
pub use span::Spans;

/// Starts loading the first cache line of `value`.
#[doc(hidden)]
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    kernels::prefetch(std::ptr::from_ref(value).cast());
}
