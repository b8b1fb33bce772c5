//! An interface's name, flags and settings, as the kernel reports them.

use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice, socket_with};
use zerocopy::IntoBytes;

use super::OpenError;
use super::sys::{self, Ethtool, Ioctl, Name};

/// Among ethtool's flags: the NIC takes VLAN tags out of the frames that it receives.
const STRIPS_TAGS: u32 = 1 << 8;

#[expect(clippy::cast_possible_truncation, reason = "these flags are in the lower half")]
const UP_AND_RUNNING: [u16; 2] = [libc::IFF_UP as u16, libc::IFF_RUNNING as u16];

/// One interface, in the network namespace where it was found.
#[derive(Debug)]
pub(super) struct Link {
    pub(super) text: String,
    pub(super) index: u32,
    name: Name,
    /// A socket for ioctls, for which any kind serves.
    socket: OwnedFd,
}

impl Link {
    pub(super) fn find(text: &str) -> Result<Self, OpenError> {
        let link = Self::with_index(text, 0)?;
        let index = netdevice::name_to_index(&link.socket, text);
        let index = index.map_err(|_| OpenError::Missing(text.into()))?;
        match sys::ioctl(&link.socket, Ioctl::GetAddress, link.name, 0_u16) {
            Ok(libc::ARPHRD_ETHER) => Ok(Self { index, ..link }),
            _ => Err(OpenError::NotEthernet(text.into())),
        }
    }

    /// The interface that had `index` when it was found. With an index of 0 it counts as gone.
    pub(super) fn with_index(text: &str, index: u32) -> Result<Self, OpenError> {
        let name = Name::new(text)?;
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
                .map_err(|cause| OpenError::Io {
                    action: "making a socket".into(),
                    cause: cause.into(),
                })?;
        Ok(Self { text: text.into(), index, name, socket })
    }

    /// Sets the interface up. Without the privilege it stays as its owner made it.
    pub(super) fn prepare(&self, mtu: Option<u16>) {
        if let Some(mtu) = mtu {
            let _ = sys::ioctl(&self.socket, Ioctl::SetMtu, self.name, i32::from(mtu));
        }
        if let Some(flags) = self.flags() {
            let _ = sys::ioctl(&self.socket, Ioctl::SetFlags, self.name, flags | UP_AND_RUNNING[0]);
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        netdevice::index_to_name_inlined(&self.socket, self.index).is_err()
    }

    pub(super) fn why_down(&self) -> Option<String> {
        let ([up, running], name) = (UP_AND_RUNNING, &self.text);
        match self.flags() {
            _ if self.is_gone() => Some(format!("the interface {name:?} is gone")),
            Some(flags) if flags & up == 0 => Some(format!("the interface {name:?} is set down")),
            Some(flags) if flags & running == 0 => {
                Some(format!("the interface {name:?} has no carrier"))
            }
            _ => None,
        }
    }

    fn flags(&self) -> Option<u16> {
        sys::ioctl(&self.socket, Ioctl::GetFlags, self.name, 0).ok()
    }

    pub(super) fn mtu(&self) -> u32 {
        sys::ioctl(&self.socket, Ioctl::GetMtu, self.name, 0).unwrap_or(0)
    }

    pub(super) fn strips_tags(&self) -> bool {
        sys::ethtool(&self.socket, self.name, Ethtool::Flags)
            .is_ok_and(|[flags, ..]| flags & STRIPS_TAGS != 0)
    }

    pub(super) fn is_veth(&self) -> bool {
        let info = sys::ethtool(&self.socket, self.name, Ethtool::DriverInfo);
        info.is_ok_and(|info| info.as_bytes().starts_with(b"veth\0"))
    }

    /// How many queues the interface receives on.
    pub(super) fn queues(&self) -> u32 {
        let channels = sys::ethtool(&self.socket, self.name, Ethtool::Channels);
        channels.map_or(1, |[_, _, _, _, receive, _, _, combined, ..]| {
            receive.saturating_add(combined).max(1)
        })
    }
}
