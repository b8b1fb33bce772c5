//! Frames with any offload header, through a switch to ports with and without tags and offloads.
//!
//! A port is left no work that it does not take, and no frame leaves its VLAN.

use std::time::Instant;

use vswitch::{Frame, Offload, Offloads, Packet, PortConfig, Reason, Sink, Switch, SwitchConfig};

use crate::input::{Input, piece};

struct Inbox {
    offloads: Offloads,
    /// The tag that every frame must have.
    tag: Option<u16>,
}

impl Sink for Inbox {
    fn offloads(&self) -> Offloads {
        self.offloads
    }

    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        let mut bytes = vec![0; packet.size()];
        assert!(packet.read(&mut bytes) == bytes.len() && bytes.len() >= 14);
        let [flags, gso_type, _, _, _, _, a, b, c, d] = packet.offload().to_bytes();
        assert!(self.offloads == Offloads::ALL || (flags & 1, gso_type) == (0, 0));
        let sum_at =
            usize::from(u16::from_le_bytes([a, b])) + usize::from(u16::from_le_bytes([c, d]));
        assert!(flags & 1 == 0 || sum_at + 2 <= bytes.len());
        if let Some(tag) = self.tag {
            assert_eq!(bytes[12..14], [0x81, 0]);
            assert_eq!(u16::from_be_bytes([bytes[14], bytes[15]]) & 0xfff, tag);
        }
        Ok(())
    }
}

pub(crate) fn run(mut input: Input<'_>) {
    let switch = Switch::new(SwitchConfig::new().max_macs(16)).unwrap();
    let (none, config) = (Offloads::default(), PortConfig::new);
    let ports = [
        ("a", config().vlan(10), none, None),
        ("b", config().vlan(10), Offloads::ALL, None),
        ("c", config().trunk([10]), none, Some(10)),
        ("d", config().trunk([10, 20]), Offloads::ALL, None),
        ("e", config().trunk([20]), none, Some(20)),
    ]
    .map(|(name, config, offloads, tag)| {
        let port = switch.add_port(name, config).unwrap();
        (port.attach(0, Inbox { offloads, tag }), port)
    });
    for _ in 0..8 {
        let Some(from) = input.step() else { break };
        let (offload, padding) = (Offload::from_bytes(input.array()), input.word());
        let mut bytes = input.piece().to_vec();
        bytes.extend_from_slice(&vec![0x5a; padding.into()]);
        let frame = Frame::from(&mut bytes[..]).with_offload(offload);
        ports[usize::from(from) % ports.len()].1.ingress(0).forward([frame], Instant::now());
    }
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let v4 = [&[8, 0, 0x45, 0, 0x10, 40, 0, 1, 0x40, 0, 64, 6][..], &[0; 10]].concat();
    let v6 = [&[0x86, 0xdd, 0x60, 0, 0, 0, 0x10, 20, 6, 64][..], &[1; 32]].concat();
    let tcp = [&[1; 12][..], &[0x50, 0x18], &[0; 6]].concat();
    let mut seeds = Vec::new();
    for (ip, gso_type) in [(&v4, 0), (&v4, 1), (&v6, 4)] {
        for (from, tag) in [(0, &[][..]), (3, &[0x81, 0, 0, 10])] {
            let head = [&[0xff; 6][..], &[2, 0, 0, 0, 0, 1], tag, ip].concat();
            let start = u8::try_from(head.len()).unwrap();
            let padding = if gso_type == 0 { 1 } else { 0x10 };
            let step = vec![from, 1, gso_type, start + 20, 0, 0, 4, start, 0, 16, 0, 0, padding];
            seeds.push([step, piece(&[head, tcp.clone()].concat())].concat());
        }
    }
    seeds
}
