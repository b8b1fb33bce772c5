//! Records a port's frames in the pcap format (draft-ietf-opsawg-pcap).

use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use crate::port::Queues;
use crate::table::PortId;
use crate::{Packet, Port, Switch};

/// Frames that come while this much waits for the reader are missed. The port never waits.
const BUFFER_BYTES: usize = 4 << 20;

const MAGIC_NANOSECONDS: u32 = 0xa1b2_3c4d;
const VERSION: [u16; 2] = [2, 4];
const LINK_ETHERNET: u32 = 1;
const MAX_SNAP_LEN: u32 = 262_144;

#[derive(Debug, Default)]
struct CaptureBuffer {
    records: Vec<u8>,
    missed: u64,
}

/// The end of a capture to which the cores write.
#[derive(Debug)]
pub(crate) struct CaptureWriter {
    snap_len: u32,
    buffer: Mutex<CaptureBuffer>,
}

impl CaptureWriter {
    #[cold]
    #[expect(clippy::cast_possible_truncation, reason = "the format's fields have 32 bits")]
    pub(crate) fn record(&self, packet: &Packet<'_>) {
        let len = u32::try_from(packet.size()).unwrap_or(u32::MAX);
        let kept = len.min(self.snap_len);
        let CaptureBuffer { records, missed } = &mut *self.buffer.lock();
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let header = [time.as_secs() as u32, time.subsec_nanos(), kept, len];
        let start = records.len() + size_of_val(&header);
        if start + kept as usize > records.capacity() {
            *missed += 1;
            return;
        }
        records.extend_from_slice(header.as_bytes());
        records.resize(start + kept as usize, 0);
        packet.read(&mut records[start..]);
    }
}

/// A recording of one port, which ends when this is dropped.
///
/// A frame that the port sends is recorded before it is checked, and what it receives as it gets
/// it.
#[derive(Debug)]
pub struct Capture {
    writer: Arc<CaptureWriter>,
    /// The records that were last read. This buffer changes places with the cores' buffer.
    spare: Vec<u8>,
    switch: Switch,
    id: PortId,
    queues: Arc<Queues>,
}

impl Capture {
    pub(crate) fn start(port: &Port, snap_len: u32) -> Self {
        let buffer = CaptureBuffer { records: Vec::with_capacity(BUFFER_BYTES), missed: 0 };
        let writer = Arc::new(CaptureWriter {
            snap_len: snap_len.clamp(1, MAX_SNAP_LEN),
            buffer: buffer.into(),
        });
        let (switch, id, queues) = (port.switch.clone(), port.id, port.queues.clone());
        switch.edit_port(id, &queues, |port| {
            port.iter_mut().for_each(|port| port.captures.push(writer.clone()));
        });
        Self { writer, spare: Vec::with_capacity(BUFFER_BYTES), switch, id, queues }
    }

    /// The header with which a pcap file starts.
    pub fn file_header(&self) -> Vec<u8> {
        let rest = [0, 0, self.writer.snap_len, LINK_ETHERNET];
        [MAGIC_NANOSECONDS.as_bytes(), VERSION.as_bytes(), rest.as_bytes()].concat()
    }

    /// The whole records made since the last call.
    pub fn read(&mut self) -> &[u8] {
        self.spare.clear();
        std::mem::swap(&mut self.spare, &mut self.writer.buffer.lock().records);
        &self.spare
    }

    /// The frames that were not recorded, because the reader was too slow.
    pub fn missed(&self) -> u64 {
        self.writer.buffer.lock().missed
    }

    /// Whether the port is still on its switch.
    pub fn has_port(&self) -> bool {
        self.switch.table().port(self.id).is_some_and(|p| Arc::ptr_eq(&p.queues, &self.queues))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.switch.edit_port(self.id, &self.queues, |port| {
            port.iter_mut()
                .for_each(|port| port.captures.retain(|t| !Arc::ptr_eq(t, &self.writer)));
        });
        // A sleeping core may hold the writer for long.
        let _records = std::mem::take(&mut self.writer.buffer.lock().records);
    }
}
