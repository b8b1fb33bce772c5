//! The front end's messages, decoded ("Front-end message types").

use std::fs::File;
use std::os::fd::OwnedFd;

use vhost::vhost_user::message::{
    FrontendReq, VhostUserConfig, VhostUserInflight, VhostUserLog, VhostUserMemory,
    VhostUserMemoryRegion, VhostUserSingleMemoryRegion, VhostUserU64, VhostUserVringAddr,
    VhostUserVringState,
};
use vm_memory::ByteValued;

use super::error::Error;
use super::eventfd::EventFd;

/// The ring's index in the payload of a kick, call or error message.
const RING_INDEX_MASK: u64 = 0xff;
pub(super) const RING_HAS_NO_FD: u64 = 0x100;

/// The in-flight description without its padding, which not every front end sends.
const INFLIGHT_BYTES: usize = 20;

pub(super) enum Message {
    GetFeatures,
    SetFeatures(u64),
    GetProtocolFeatures,
    SetProtocolFeatures(u64),
    GetQueueNum,
    GetMaxMemSlots,
    /// `SET_OWNER` and `SET_LOG_FD`, which ask nothing of us.
    Nothing,
    Reset,
    SendRarp([u8; 6]),
    SetMtu(u64),
    SetMemTable(Vec<(VhostUserMemoryRegion, File)>),
    AddMemReg(VhostUserMemoryRegion, File),
    RemMemReg(VhostUserMemoryRegion),
    SetLogBase(VhostUserLog, File),
    GetInflightFd(VhostUserInflight),
    SetInflightFd(VhostUserInflight, File),
    SetBackendReqFd(OwnedFd),
    GetConfig(VhostUserConfig),
    SetConfig {
        offset: u32,
        bytes: Vec<u8>,
    },
    GetVringBase {
        index: u32,
    },
    SetVring {
        index: u32,
        setting: Setting,
    },
}

/// One setting of one ring.
pub(super) enum Setting {
    Size(u16),
    Addresses(VhostUserVringAddr),
    Base(u16),
    Enabled(bool),
    Kick(Option<EventFd>),
    Call(Option<EventFd>),
    Error(Option<EventFd>),
}

/// A request's name, for a person to read.
pub(super) fn name(request: u32) -> String {
    FrontendReq::try_from(request)
        .map_or(format!("request {request}"), |known| format!("{known:?}"))
}

/// Whether the answer to a request is data, in which a failure cannot be told from success.
pub(super) fn has_own_reply(request: u32) -> bool {
    use FrontendReq as R;
    matches!(
        R::try_from(request),
        Ok(R::GET_FEATURES
            | R::GET_PROTOCOL_FEATURES
            | R::GET_QUEUE_NUM
            | R::GET_MAX_MEM_SLOTS
            | R::GET_VRING_BASE
            | R::GET_CONFIG
            | R::GET_INFLIGHT_FD
            | R::SET_LOG_BASE
            | R::GET_STATUS)
    )
}

/// Decodes a message. Descriptors that it has no use for are closed.
pub(super) fn decode(request: u32, payload: &[u8], fds: Vec<OwnedFd>) -> Result<Message, Error> {
    use FrontendReq as R;
    let number = || body::<VhostUserU64>(payload).map(|number| number.value);
    let state = || body::<VhostUserVringState>(payload).map(|state| (state.index, state.num));
    let region = || body::<VhostUserSingleMemoryRegion>(payload).map(|single| *single);
    let set = |index, setting| Message::SetVring { index, setting };
    Ok(match R::try_from(request).map_err(|_| Error::Unsupported)? {
        R::GET_FEATURES => Message::GetFeatures,
        R::SET_FEATURES => Message::SetFeatures(number()?),
        R::GET_PROTOCOL_FEATURES => Message::GetProtocolFeatures,
        R::SET_PROTOCOL_FEATURES => Message::SetProtocolFeatures(number()?),
        R::GET_QUEUE_NUM => Message::GetQueueNum,
        R::GET_MAX_MEM_SLOTS => Message::GetMaxMemSlots,
        R::SET_OWNER | R::SET_LOG_FD => Message::Nothing,
        R::RESET_OWNER | R::RESET_DEVICE => Message::Reset,
        R::SEND_RARP => {
            let [mac @ .., _, _] = number()?.to_ne_bytes();
            Message::SendRarp(mac)
        }
        R::NET_SET_MTU => Message::SetMtu(number()?),
        R::SET_MEM_TABLE => Message::SetMemTable(memory_table(payload, fds)?),
        R::ADD_MEM_REG => Message::AddMemReg(region()?, only(fds)?.into()),
        R::REM_MEM_REG => Message::RemMemReg(region()?),
        R::SET_LOG_BASE => Message::SetLogBase(body(payload)?, only(fds)?.into()),
        R::GET_INFLIGHT_FD => Message::GetInflightFd(inflight(payload)?),
        R::SET_INFLIGHT_FD => Message::SetInflightFd(inflight(payload)?, only(fds)?.into()),
        R::SET_BACKEND_REQ_FD => Message::SetBackendReqFd(only(fds)?),
        R::GET_CONFIG => Message::GetConfig(body(payload)?),
        R::SET_CONFIG => {
            let config: VhostUserConfig = body(payload)?;
            let bytes = payload[size_of_val(&config)..].get(..config.size as usize);
            let bytes = bytes.ok_or(Error::Short(payload.len()))?.into();
            Message::SetConfig { offset: config.offset, bytes }
        }
        R::GET_VRING_BASE => Message::GetVringBase { index: state()?.0 },
        R::SET_VRING_NUM => {
            let (index, size) = state()?;
            let valid =
                u16::try_from(size).ok().filter(|size| (1..=virtq::MAX_SIZE).contains(size));
            set(index, Setting::Size(valid.ok_or(Error::QueueSize(size))?))
        }
        R::SET_VRING_ADDR => {
            let addresses: VhostUserVringAddr = body(payload)?;
            set(addresses.index, Setting::Addresses(addresses))
        }
        // The upper half is a packed ring's used position, which is the same on a drained ring.
        #[expect(clippy::cast_possible_truncation)]
        R::SET_VRING_BASE => state().map(|(index, base)| set(index, Setting::Base(base as u16)))?,
        R::SET_VRING_ENABLE => state().map(|(index, on)| set(index, Setting::Enabled(on != 0)))?,
        R::SET_VRING_KICK => notifier(number()?, fds, Setting::Kick)?,
        R::SET_VRING_CALL => notifier(number()?, fds, Setting::Call)?,
        R::SET_VRING_ERR => notifier(number()?, fds, Setting::Error)?,
        _ => return Err(Error::Unsupported),
    })
}

/// The structure that `payload` starts with.
fn body<T: ByteValued + Default>(payload: &[u8]) -> Result<T, Error> {
    let bytes = payload.get(..size_of::<T>()).ok_or(Error::Short(payload.len()))?;
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(bytes);
    Ok(value)
}

fn inflight(payload: &[u8]) -> Result<VhostUserInflight, Error> {
    let mut padded = payload.get(..INFLIGHT_BYTES).ok_or(Error::Short(payload.len()))?.to_vec();
    padded.resize(size_of::<VhostUserInflight>(), 0);
    body(&padded)
}

fn only(fds: Vec<OwnedFd>) -> Result<OwnedFd, Error> {
    let [fd] =
        fds.try_into().map_err(|fds: Vec<_>| Error::Descriptors { got: fds.len(), wanted: 1 })?;
    Ok(fd)
}

fn notifier(
    value: u64,
    fds: Vec<OwnedFd>,
    kind: fn(Option<EventFd>) -> Setting,
) -> Result<Message, Error> {
    let fd = (value & RING_HAS_NO_FD == 0).then(|| EventFd::new(only(fds)?)).transpose()?;
    Ok(Message::SetVring { index: (value & RING_INDEX_MASK) as u32, setting: kind(fd) })
}

fn memory_table(
    payload: &[u8],
    fds: Vec<OwnedFd>,
) -> Result<Vec<(VhostUserMemoryRegion, File)>, Error> {
    let wanted = body::<VhostUserMemory>(payload)?.num_regions as usize;
    if fds.len() != wanted {
        return Err(Error::Descriptors { got: fds.len(), wanted });
    }
    let regions =
        payload[size_of::<VhostUserMemory>()..].chunks_exact(size_of::<VhostUserMemoryRegion>());
    if regions.len() < wanted {
        return Err(Error::Short(payload.len()));
    }
    regions.zip(fds).map(|(region, fd)| Ok((body(region)?, fd.into()))).collect()
}
