//! A device whose task runs on the control thread, as its owner sees it.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, mpsc};

use executor::Local;
use futures_channel::oneshot;
use parking_lot::Mutex;

use super::queue_set::Locations;
use super::{Command, Cores, DeviceHandle, Queue, QueueSet};

/// Keeps a device [served](Cores::serve). Dropping it drains the device's queues and waits for its
/// task to end, so it must not be dropped on one of the [`Cores`]' own threads.
#[derive(Debug)]
pub struct ServedDevice {
    device: Arc<DeviceHandle>,
    locations: Locations,
    /// Dropping this sender is the request to stop.
    stop: Option<oneshot::Sender<Infallible>>,
    /// Disconnects once the task has ended.
    stopped: Mutex<mpsc::Receiver<Infallible>>,
    _cores: Cores,
}

impl Cores {
    /// [Registers](Self::register) a device, and runs the task that `make_task` makes on the control
    /// thread. The task calls [`QueueSet::next`] until that gives [`Event::Stop`](super::Event::Stop).
    ///
    /// This blocks until `make_task` has returned, so it is not for the cores' own threads.
    pub fn serve<Q: Queue, F: Future<Output = ()> + 'static>(
        &self,
        kind: &str,
        name: &str,
        make_task: impl FnOnce(&Local, QueueSet<Q>) -> io::Result<F> + Send + 'static,
    ) -> io::Result<ServedDevice> {
        let (stop, stop_requested) = oneshot::channel();
        let ((alive, stopped), (reply, started)) = (mpsc::channel(), mpsc::channel());
        let ((device, commands), locations) = (self.register(kind, name), Locations::default());
        let registration = (device.clone(), commands);
        let queues = QueueSet::new(self.clone(), registration, stop_requested, locations.clone());
        self.control().send(move |local| {
            let result = make_task(local, queues).map(|task| {
                local.spawn(async move {
                    task.await;
                    drop(alive);
                });
            });
            drop(reply.send(result));
        });
        started.recv().map_err(io::Error::other)??;
        let (stop, stopped) = (Some(stop), stopped.into());
        Ok(ServedDevice { device, locations, stop, stopped, _cores: self.clone() })
    }
}

impl ServedDevice {
    /// Keeps the device's queues to those of the cores that are on `cpus`, and moves them there.
    /// With no such core they may use any, as they do at first.
    pub fn set_cpus(&self, cpus: &[usize]) {
        self.device.set_cpus(cpus);
    }

    /// Drains the device's queues and starts them again, on new channels.
    pub fn restart_queues(&self) {
        self.device.send(Command::PlaceAgain);
    }

    /// The number and the CPU of each queue that is on a polling core.
    pub fn queues(&self) -> Vec<(u16, usize)> {
        self.locations.lock().iter().map(|(&index, &cpu)| (index, cpu)).collect()
    }
}

impl Drop for ServedDevice {
    fn drop(&mut self) {
        self.stop = None;
        let Err(mpsc::RecvError) = self.stopped.get_mut().recv();
    }
}
