//! Why a function cannot be read or changed.

use std::io;

use crate::Holder;

/// Each message gives the cause, and then the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("there is no interface {0:?}; name the physical function as `ip link` does")]
    Missing(String),
    #[error(
        "{0:?} is not an SR-IOV physical function; choose another, or enable SR-IOV in the card's firmware"
    )]
    NotCapable(String),
    #[error(
        "{pf} can have {most} VFs, not {wanted}; ask for fewer, or raise the limit in the card's firmware"
    )]
    #[non_exhaustive]
    TooMany { pf: String, most: usize, wanted: usize },
    #[error("{pf} has no VF {vf}; create it first")]
    #[non_exhaustive]
    NoSuchVf { pf: String, vf: usize },
    #[error("{change}, and VF {vf} is in use by {holder}; {}", holder.remedy())]
    #[non_exhaustive]
    InUse { vf: usize, holder: Holder, change: String },
    #[error("{driver} refuses {setting} for VF {vf}: {cause}; {remedy}")]
    #[non_exhaustive]
    Refused {
        vf: usize,
        driver: String,
        setting: &'static str,
        cause: io::Error,
        remedy: &'static str,
    },
    #[error(
        "VF {0} cannot be passed through, as the IOMMU is off; enable VT-d or AMD-Vi in the firmware, and on Intel boot with intel_iommu=on"
    )]
    NoIommu(usize),
    #[error(
        "VF {vf} shares IOMMU group {group} with {other}, which {driver} drives; move the card to a slot with ACS, or give the whole group to vfio-pci"
    )]
    #[non_exhaustive]
    SharedGroup { vf: usize, group: u32, other: String, driver: String },
    #[error("the driver {0} is not loaded; load it with `modprobe {0}`")]
    NoDriver(String),
    #[error("{driver} did not take VF {vf}; `dmesg` says why")]
    #[non_exhaustive]
    NotBound { vf: usize, driver: String },
    #[error(
        "VF {0} has no interface in this network namespace; load its driver, or move the interface back"
    )]
    NoInterface(usize),
    #[error("{action} is not permitted; run as root, with /sys writable")]
    #[non_exhaustive]
    Privilege { action: String },
    #[error("{action} failed: {cause}; {remedy}")]
    #[non_exhaustive]
    Io { action: String, cause: io::Error, remedy: &'static str },
    #[error("{0} (putting the VFs back as they were failed too: {1})")]
    Stranded(Box<Self>, Box<Self>),
}

impl Error {
    pub(crate) fn io(action: impl Into<String>, cause: io::Error) -> Self {
        Self::io_with(action, cause, "`dmesg` may say why")
    }

    pub(crate) fn io_with(
        action: impl Into<String>,
        cause: io::Error,
        remedy: &'static str,
    ) -> Self {
        use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
        match cause.kind() {
            PermissionDenied | ReadOnlyFilesystem => Self::Privilege { action: action.into() },
            _ => Self::Io { action: action.into(), cause, remedy },
        }
    }
}
