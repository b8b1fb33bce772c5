//! Exports a session to another process, and imports it there.

use std::io;

use vhost::vhost_user::message::FrontendReq;
use zerocopy::IntoBytes;

use super::Session;
use crate::vhost_user::connection::Frame;
use crate::vhost_user::handover::{Handover, request};
use crate::vhost_user::message::{self, Message};

impl Session {
    /// Describes the session, whose run state is `Stopped`.
    pub(in crate::vhost_user) fn export(&self, handover: &mut Handover) -> io::Result<()> {
        let environment = &self.environment;
        handover.add(FrontendReq::SET_PROTOCOL_FEATURES, self.protocol.bits().as_bytes());
        handover.add(FrontendReq::SET_FEATURES, environment.features.as_bytes());
        self.config_notifier.export(handover)?;
        environment.memory.export(handover)?;
        environment.dirty_log.iter().try_for_each(|log| log.export(handover))?;
        environment.inflight.iter().try_for_each(|log| log.export(handover))?;
        self.rings.export(handover)?;
        // Last, to overrule what is guessed from the messages before it.
        self.driver_state.export(handover, &self.rings.migration.export());
        Ok(())
    }

    /// Replays an exported session, and starts no ring.
    pub(in crate::vhost_user) async fn import(
        &mut self,
        records: impl Iterator<Item = Frame>,
    ) -> io::Result<()> {
        let mut notes = Vec::new();
        for Frame { request, payload, fds, .. } in records {
            let taken = match request {
                request::DRIVER => self.driver_state.import(&payload).map(|words| notes = words),
                request::CONFIG_IS_READ => {
                    self.config_notifier.config_is_read();
                    Some(())
                }
                request::FIRST.. => self.rings.import(request, &payload),
                _ => {
                    let message = message::decode(request, &payload, fds);
                    self.replay(message.map_err(io::Error::other)?).await?;
                    Some(())
                }
            };
            taken.ok_or(io::ErrorKind::InvalidData)?;
        }
        self.driver_state.save(self.environment.inflight());
        // A front end that has only just connected may yet bring a log with notes in it.
        if !notes.is_empty() || self.environment.inflight.is_some() {
            self.rings.migration.restore(&notes);
        }
        self.save_disks();
        Ok(())
    }

    async fn replay(&mut self, message: Message) -> io::Result<()> {
        match message {
            Message::SetFeatures(features) if features & !self.offered() != 0 => {
                let lacking = features & !self.offered();
                Err(io::Error::other(format!("its guest uses features {lacking:#x}, not offered")))
            }
            _ => self.act(message).await.map(drop).map_err(io::Error::other),
        }
    }
}
