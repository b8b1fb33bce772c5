//! Ports whose frames end up in a list.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use vswitch::{
    Attached, Frame, Ingress, MacAddr, Offload, Offloads, Packet, Port, PortConfig, Reason, Sink,
    Switch, SwitchConfig,
};

pub(crate) const BROADCAST: [u8; 6] = [0xff; 6];

type Frames = Vec<(Offload, Vec<u8>)>;

#[derive(Clone, Default)]
pub(crate) struct Inbox {
    frames: Arc<Mutex<Frames>>,
    pub(crate) offloads: Offloads,
}

impl Sink for Inbox {
    fn offloads(&self) -> Offloads {
        self.offloads
    }

    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        let mut bytes = vec![0; packet.size()];
        assert_eq!(packet.read(&mut bytes), packet.size());
        self.frames.lock().unwrap().push((packet.offload(), bytes));
        Ok(())
    }
}

impl Inbox {
    pub(crate) fn take_with_offloads(&self) -> Vec<(Offload, Vec<u8>)> {
        std::mem::take(&mut self.frames.lock().unwrap())
    }

    pub(crate) fn take(&self) -> Vec<Vec<u8>> {
        self.take_with_offloads().into_iter().map(|(_, bytes)| bytes).collect()
    }
}

pub(crate) struct Host {
    pub(crate) port: Port,
    pub(crate) ingress: Ingress,
    pub(crate) inbox: Inbox,
    pub(crate) attached: Option<Attached<Inbox>>,
}

impl Host {
    pub(crate) fn on(switch: &Switch, name: &str, config: PortConfig) -> Self {
        Self::taking(switch, name, config, Offloads::default())
    }

    pub(crate) fn taking(
        switch: &Switch,
        name: &str,
        config: PortConfig,
        offloads: Offloads,
    ) -> Self {
        let port = switch.add_port(name, config).unwrap();
        let inbox = Inbox { offloads, ..Inbox::default() };
        Self {
            ingress: port.ingress(0),
            attached: Some(port.attach(0, inbox.clone())),
            inbox,
            port,
        }
    }

    pub(crate) fn send_at(&mut self, frames: impl IntoIterator<Item = Vec<u8>>, now: Instant) {
        let mut frames: Vec<_> = frames.into_iter().collect();
        self.ingress.forward(frames.iter_mut().map(|bytes| Frame::from(&mut bytes[..])), now);
    }

    pub(crate) fn send(&mut self, frames: impl IntoIterator<Item = Vec<u8>>) {
        self.send_at(frames, Instant::now());
    }

    pub(crate) fn dropped(&self, reason: Reason) -> u64 {
        self.port.stats().dropped(reason)
    }
}

pub(crate) fn switch() -> Switch {
    Switch::new(SwitchConfig::new()).unwrap()
}

/// Plain ports named "0", "1" and so on.
pub(crate) fn hosts<const N: usize>(switch: &Switch) -> [Host; N] {
    std::array::from_fn(|nth| Host::on(switch, &nth.to_string(), PortConfig::new()))
}

pub(crate) fn mac(number: u32) -> [u8; 6] {
    let [a, b, c, d] = number.to_be_bytes();
    [2, 0, a, b, c, d]
}

pub(crate) fn address(number: u32) -> MacAddr {
    mac(number).into()
}

/// A frame of `len` bytes of an experimental EtherType, whose payload depends on that length.
pub(crate) fn frame(to: [u8; 6], from: [u8; 6], len: usize) -> Vec<u8> {
    let payload = (len..).map(|n| u8::try_from(n % 251).unwrap());
    [&to[..], &from, &[0x88, 0xb5]].concat().into_iter().chain(payload).take(len).collect()
}

pub(crate) fn tagged(frame: &[u8], tag: u16) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &tag.to_be_bytes(), &frame[12..]].concat()
}
