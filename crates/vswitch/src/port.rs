//! A port, and the queues by which frames leave it.

use std::any::Any;
use std::convert::Infallible;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use crate::egress::BurstSink;
use crate::stats::{Events, QueueCounters};
use crate::table::PortId;
use crate::{Capture, ConfigError, Frame, Ingress, MacAddr, PortConfig, PortStats, Sink, Switch};

/// The most queues that a port has each way.
pub const MAX_QUEUES: u16 = 64;

/// One receive queue of a port. A core that has frames for it locks it for one burst.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct EgressState {
    /// The sink, with the number of its attachment.
    pub(crate) sink: Mutex<Option<(u64, Box<dyn BurstSink>)>>,
    pub(crate) sent: QueueCounters,
}

#[derive(Default)]
#[repr(align(64))]
pub(crate) struct IngressState(pub(crate) QueueCounters);

/// The part of a port that lasts through changes to its settings. It holds no sink that was
/// detached, so a core that sleeps on an old table keeps no guest's memory mapped.
pub(crate) struct Queues {
    /// A bit for each egress queue with a sink.
    attached: AtomicU64,
    attachments: AtomicU64,
    pub(crate) egresses: [EgressState; MAX_QUEUES as usize],
    pub(crate) ingresses: [IngressState; MAX_QUEUES as usize],
    pub(crate) events: Events,
}

impl Queues {
    pub(crate) fn new() -> Self {
        Self {
            attached: 0.into(),
            attachments: 0.into(),
            egresses: std::array::from_fn(|_| EgressState::default()),
            ingresses: std::array::from_fn(|_| IngressState::default()),
            events: Events::default(),
        }
    }

    #[inline]
    pub(crate) fn attached(&self) -> u64 {
        self.attached.load(Relaxed)
    }
}

impl fmt::Debug for Queues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queues").field("attached", &self.attached).finish_non_exhaustive()
    }
}

/// A port of a [`Switch`]. Dropping it removes it, with the addresses learned there.
#[derive(Debug)]
pub struct Port {
    pub(crate) switch: Switch,
    pub(crate) id: PortId,
    pub(crate) queues: Arc<Queues>,
}

impl Port {
    pub(crate) fn new(switch: Switch, id: PortId, queues: Arc<Queues>) -> Self {
        Self { switch, id, queues }
    }

    /// Replaces the port's settings, from each core's next burst on.
    pub fn configure(&self, config: PortConfig) -> Result<(), ConfigError> {
        self.switch.configure_port(self.id, config)
    }

    /// Makes `sink` one of the port's receive queues, in place of any with that number. Flows are
    /// spread over the queues that are attached.
    ///
    /// # Panics
    ///
    /// If `queue` is not below [`MAX_QUEUES`].
    pub fn attach<S: Sink>(&self, queue: u16, sink: S) -> Attached<S> {
        let Ok(attached) = self.attach_with::<_, Infallible>(queue, |_| Ok(sink));
        attached
    }

    /// Attaches a sink that `make` derives from the one it replaces. Senders wait for `make`, so no
    /// frame is lost or steered elsewhere meanwhile.
    ///
    /// # Panics
    ///
    /// If `queue` is not below [`MAX_QUEUES`].
    pub fn attach_with<S: Sink, E>(
        &self,
        queue: u16,
        make: impl FnOnce(Option<&mut S>) -> Result<S, E>,
    ) -> Result<Attached<S>, E> {
        let number = self.queues.attachments.fetch_add(1, Relaxed);
        let mut place = self.queues.egresses[usize::from(queue)].sink.lock();
        let old = place.as_mut().and_then(|(_, old)| (&mut **old as &mut dyn Any).downcast_mut());
        let sink = Box::new(make(old)?);
        let _old = place.replace((number, sink));
        self.queues.attached.fetch_or(1 << queue, Relaxed);
        // The old sink may unmap a guest's memory as it goes, which no sender is to wait for.
        drop(place);
        Ok(Attached { queues: self.queues.clone(), queue, number, _sink: PhantomData })
    }

    /// The ingress for one of the port's transmit queues, which any thread may use.
    pub fn ingress(&self, queue: u16) -> Ingress {
        Ingress::new(self, queue % MAX_QUEUES)
    }

    /// Whether the port is set up. It receives only if it [is attached](Self::is_attached) too.
    pub fn is_up(&self) -> bool {
        self.switch.table().port(self.id).is_some_and(|port| port.config.up)
    }

    /// Whether any receive queue is attached.
    pub fn is_attached(&self) -> bool {
        self.queues.attached() != 0
    }

    /// The port's MTU.
    pub fn mtu(&self) -> u16 {
        self.switch.table().port(self.id).map_or(0, |port| port.config.mtu)
    }

    /// The port's counters.
    pub fn stats(&self) -> PortStats {
        let mut stats = self.queues.events.read();
        for (ingress, egress) in self.queues.ingresses.iter().zip(&self.queues.egresses) {
            ingress.0.add_to(&mut stats.frames_in, &mut stats.bytes_in);
            egress.sent.add_to(&mut stats.frames_out, &mut stats.bytes_out);
        }
        stats
    }

    /// Starts recording up to `snap_len` bytes of each frame that the port sends or receives.
    pub fn capture(&self, snap_len: u32) -> Capture {
        Capture::start(self, snap_len)
    }

    /// Tells this switch and those beyond it that `mac` is here now, as after a migration. It is a
    /// reverse ARP request (RFC 903), and is checked like any frame from the port.
    pub fn announce(&self, mac: MacAddr) {
        const REQUEST: [u8; 10] = [0x80, 0x35, 0, 1, 0x08, 0, 6, 4, 0, 3];
        const SHORTEST_FRAME: usize = 60;
        let (mac, no_ip) = (mac.octets(), [0; 4]);
        let mut frame = [&[0xff; 6][..], &mac, &REQUEST, &mac, &no_ip, &mac, &no_ip].concat();
        frame.resize(SHORTEST_FRAME, 0);
        self.ingress(0).forward([Frame::from(&mut frame[..])], Instant::now());
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.switch.edit_port(self.id, &self.queues, |port| *port = None);
    }
}

/// A sink's attachment to a port. Dropping this detaches the sink.
#[derive(Debug)]
#[must_use = "the sink is detached when this is dropped"]
pub struct Attached<S> {
    queues: Arc<Queues>,
    queue: u16,
    number: u64,
    _sink: PhantomData<fn() -> S>,
}

impl<S: Sink> Attached<S> {
    /// Takes the sink back, once any burst that it is getting has ended. `None` if another has
    /// taken its place.
    pub fn detach(self) -> Option<S> {
        let sink: Box<dyn Any> = self.take()?;
        sink.downcast().ok().map(|sink| *sink)
    }
}

impl<S> Attached<S> {
    fn take(&self) -> Option<Box<dyn BurstSink>> {
        let mut place = self.queues.egresses[usize::from(self.queue)].sink.lock();
        let (_, sink) = place.take_if(|(number, _)| *number == self.number)?;
        self.queues.attached.fetch_and(!(1 << self.queue), Relaxed);
        Some(sink)
    }
}

impl<S> Drop for Attached<S> {
    fn drop(&mut self) {
        self.take();
    }
}
