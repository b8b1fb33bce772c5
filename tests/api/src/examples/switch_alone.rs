//! The switch with no guest, socket or thread: three ports of your own, in two VLANs.
//!
//! ```sh
//! cargo run --example switch_alone
//! ```

use std::error::Error;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Instant;

use vswitch::{Attached, Frame, Packet, Port, PortConfig, Reason, Sink, Switch, SwitchConfig};

const BROADCAST: [u8; 6] = [0xff; 6];
/// IEEE 802's EtherType for experiments.
const ETHER_TYPE: [u8; 2] = [0x88, 0xb5];
const HEADER_BYTES: usize = 14;

/// Where the switch puts a port's frames. It is called on the sender's thread, and must not wait.
struct Inbox(SyncSender<Vec<u8>>);

impl Sink for Inbox {
    fn put(&mut self, packet: &Packet<'_>) -> Result<(), Reason> {
        let mut bytes = vec![0; packet.size()];
        packet.read(&mut bytes);
        self.0.try_send(bytes).map_err(|_| Reason::Full)
    }
}

struct Station {
    mac: [u8; 6],
    port: Port,
    received: Receiver<Vec<u8>>,
    _inbox: Attached<Inbox>,
}

impl Station {
    fn new(switch: &Switch, name: &str, number: u8, vlan: u16) -> Result<Self, Box<dyn Error>> {
        let port = switch.add_port(name, PortConfig::new().vlan(vlan))?;
        let (sender, received) = mpsc::sync_channel(256);
        let inbox = port.attach(0, Inbox(sender));
        Ok(Self { mac: [2, 0, 0, 0, 0, number], port, received, _inbox: inbox })
    }

    /// `forward` does the whole transfer. A real port keeps its `Ingress`, and gives it bursts.
    fn send(&self, to: [u8; 6], text: &str) {
        let mut frame = [&to[..], &self.mac, &ETHER_TYPE, text.as_bytes()].concat();
        self.port.ingress(0).forward([Frame::from(&mut frame[..])], Instant::now());
    }

    fn texts(&self) -> Vec<String> {
        let text = |frame: Vec<u8>| String::from_utf8_lossy(&frame[HEADER_BYTES..]).into_owned();
        self.received.try_iter().map(text).collect()
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let switch = Switch::new(SwitchConfig::new())?;
    let alice = Station::new(&switch, "alice", 1, 10)?;
    let bob = Station::new(&switch, "bob", 2, 10)?;
    let carol = Station::new(&switch, "carol", 3, 20)?;

    alice.send(BROADCAST, "who is there?");
    bob.send(alice.mac, "bob is");
    assert_eq!(bob.texts(), ["who is there?"]);
    assert_eq!(alice.texts(), ["bob is"]);
    assert!(carol.texts().is_empty(), "she is in another VLAN");

    for entry in switch.fdb(Instant::now()) {
        println!("{} was learned at {}", entry.mac, entry.port);
    }
    println!("alice sent {} frame", alice.port.stats().frames_in);
    Ok(())
}

#[test]
fn frames_stay_within_their_vlan() {
    main().unwrap();
}
