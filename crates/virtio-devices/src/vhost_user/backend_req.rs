//! Tells a front end that the configuration space has changed ("Back-end message types").

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{SendFlags, send};
use vhost::vhost_user::message::{BackendReq, FrontendReq};
use zerocopy::IntoBytes;

use super::connection::Header;
use super::handover::{Handover, request};

#[derive(Default)]
pub(super) struct ConfigChangeNotifier {
    channel: Option<OwnedFd>,
    /// Whether the front end takes the configuration space from us.
    is_wanted: bool,
    /// Whether the front end has read the space since it changed. One that reconnects has not, and
    /// may have missed a change.
    is_current: bool,
}

impl ConfigChangeNotifier {
    pub(super) fn set_channel(&mut self, channel: OwnedFd, is_wanted: bool) {
        (self.channel, self.is_wanted) = (Some(channel), is_wanted);
    }

    pub(super) fn config_is_read(&mut self) {
        self.is_current = true;
    }

    pub(super) fn config_changed(&mut self) {
        self.is_current = false;
        self.notify_if_stale();
    }

    pub(super) fn export(&self, handover: &mut Handover) -> io::Result<()> {
        if self.is_current {
            handover.add(request::CONFIG_IS_READ, &[]);
        }
        let add = |channel| handover.add_with(FrontendReq::SET_BACKEND_REQ_FD, &[], [channel]);
        self.channel.as_ref().map_or(Ok(()), add)
    }

    /// Sends the notification if the front end has not read the latest configuration. Also called
    /// when the device starts, since QEMU ignores what it is told before that.
    pub(super) fn notify_if_stale(&self) {
        if let Some(channel) = self.channel.as_ref().filter(|_| self.is_wanted && !self.is_current)
        {
            let header = Header::request(BackendReq::CONFIG_CHANGE_MSG.into());
            // A full socket holds this same notification, and a broken one has no reader.
            let _ = send(channel, header.as_bytes(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}
