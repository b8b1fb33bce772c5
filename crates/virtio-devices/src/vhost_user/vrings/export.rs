//! Rings at rest, as the messages that would set them up again.

use std::io;

use vhost::vhost_user::message::{FrontendReq, VhostUserVringState};
use vm_memory::ByteValued;
use zerocopy::{FromBytes, IntoBytes};

use super::{Vring, Vrings};
use crate::vhost_user::handover::{Handover, request};
use crate::vhost_user::message::RING_HAS_NO_FD;

impl Vrings {
    pub(in crate::vhost_user) fn export(&self, handover: &mut Handover) -> io::Result<()> {
        let marks = [
            (request::RESIDENT, self.migration.is_here),
            (request::ABANDONED_LOG, self.is_log_abandoned),
        ];
        marks.iter().filter(|(_, is_set)| *is_set).for_each(|&(mark, _)| handover.add(mark, &[]));
        (0..).zip(&self.rings).try_for_each(|(index, ring)| ring.export(index, handover))
    }

    /// Takes a record that is no front end's message.
    pub(in crate::vhost_user) fn import(&mut self, request: u32, payload: &[u8]) -> Option<()> {
        match request {
            request::RESIDENT => self.migration.was_here = true,
            request::ABANDONED_LOG => self.is_log_abandoned = true,
            request::STALE_LOG => {
                let index = u32::read_from_bytes(payload).ok()?;
                self.rings.get_mut(index as usize)?.log_is_stale = true;
            }
            _ => return None,
        }
        Some(())
    }
}

impl Vring {
    fn export(&self, index: u32, handover: &mut Handover) -> io::Result<()> {
        let numbers = [
            (FrontendReq::SET_VRING_NUM, self.size),
            (FrontendReq::SET_VRING_BASE, self.position.map(|position| position.0)),
            (FrontendReq::SET_VRING_ENABLE, self.enabled.then_some(1)),
        ];
        for (request, number) in numbers {
            let state = number.map(|number| VhostUserVringState::new(index, number.into()));
            state.inspect(|state| handover.add(request, state.as_slice()));
        }
        self.addresses.inspect(|it| handover.add(FrontendReq::SET_VRING_ADDR, it.as_slice()));
        if self.log_is_stale {
            handover.add(request::STALE_LOG, index.as_bytes());
        }

        let notifiers = [
            (FrontendReq::SET_VRING_CALL, &self.call, self.call.is_some()),
            (FrontendReq::SET_VRING_ERR, &self.error, self.error.is_some()),
            (FrontendReq::SET_VRING_KICK, &self.kick, self.started),
        ];
        notifiers.into_iter().filter(|(.., is_set)| *is_set).try_for_each(|(request, fd, _)| {
            let number = u64::from(index) | if fd.is_some() { 0 } else { RING_HAS_NO_FD };
            handover.add_with(request, number.as_bytes(), fd)
        })
    }
}
