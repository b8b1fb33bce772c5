//! `[scsi.NAME]`: a virtio-scsi controller on a vhost-user socket.

mod luns;

use super::limit::keys_of;
use crate::ContextExt;
use crate::section;
use control_api::stats::{Counters, LunStats, ScsiStats};
use control_api::status::{Details, LunStatus, ScsiStatus};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use virtio_devices::{Lun, LunAddress, Scsi, ScsiServer};

use self::luns::{LunSpec, Luns};
use super::device::{Queues, SocketKeys, attachment, with_socket};
use super::disk::{OnError, check_interrupt_interval, disk_stats, disk_warning};
use super::limit::Buckets;
use super::{Context, Kind, ResourceSpec, Running, SectionKinds, Use};
use control_api::text::list;
use engine::topology::settings::Cpus;
use engine::topology::spec::spec;
use engine::topology::{Name, Problem, Resource};

const DEFAULT_QUEUES: u16 = 64;

/// The control queue and the event queue take two of vhost-user's 256 rings.
const MAX_QUEUES: u16 = 254;

pub(crate) fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<ScsiSpec>()];
    SectionKinds::new(crate::section::SCSI, kinds)
}

with_socket! { spec! {
    struct ScsiSpec {
        /// The vhost-user socket
        socket: PathBuf,
        /// The controller's disks: root,data or, with more keys, '["root", { bdev = "data", lun = 5 }]'
        luns: Luns = Luns::default(),
        /// The most request queues a VM may use, from 1 to 254 [default: 64]
        queues: Option<Queues>,
        /// While a LUN's storage is full or out of reach, commands "wait" or "fail" [default: wait]
        on_error: OnError = OnError::Wait,
        /// Serve a guest that has run before only the disks that it had [default: true]
        verify_disk: bool = true,
        /// The least time between a queue's interrupts, such as 50us [default: 0]
        interrupt_interval: Duration = Duration::ZERO,
        /// The cores, among the daemon's, that the controller's queues may use [default: any]
        cores: Option<Cpus>,
    }
}}

struct RunningScsi {
    server: ScsiServer,
    /// Never held while a LUN drains, since `status` must not wait for that.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The LUNs that the controller has, each with its bdev and limits.
    plugged: BTreeMap<LunAddress, (Name, Buckets)>,
    warnings: Vec<String>,
}

impl RunningScsi {
    /// Removes every LUN that is not in `luns`. A LUN that cannot be flushed is gone all the same, or
    /// a broken disk could never be taken out.
    fn keep_only(
        &self,
        luns: &BTreeMap<LunAddress, &LunSpec>,
        cx: &Context,
    ) -> Result<(), Problem> {
        let is_gone = |address: &LunAddress, _: &mut _| !luns.contains_key(address);
        let gone: Vec<_> = self.state.lock().plugged.extract_if(.., is_gone).collect();
        let Some(own) = cx.instances.get(cx.id).filter(|_| !gone.is_empty()).cloned() else {
            return Ok(());
        };
        let storage = gone.iter().map(|(_, (bdev, _))| section::BDEV.id(bdev)).collect();
        let problems = cx.engine.wait_for_stop(storage, move || {
            let remove = |(address, _)| own.downcast::<Self>()?.server.remove_lun(address).err();
            let failures: Vec<_> = gone.into_iter().filter_map(remove).collect();
            (!failures.is_empty()).then(|| flush_problem(list(failures))).into_iter().collect()
        });
        problems.into_iter().next().map_or(Ok(()), Err)
    }
}

impl ScsiSpec {
    fn open(&self, lun: &LunSpec, buckets: &Buckets, cx: &Context) -> Result<Lun, Problem> {
        Ok(Lun::new(cx.bdev(&lun.bdev)?, &lun.serial())
            .read_only(lun.read_only)
            .write_cache(lun.write_cache)
            .on_error(self.on_error_of(lun))
            .verify_disk(self.verifies(lun))
            .limits(&lun.limit.limits(buckets, cx)?))
    }

    fn verifies(&self, lun: &LunSpec) -> bool {
        lun.verify_disk.unwrap_or(self.verify_disk)
    }

    fn on_error_of(&self, lun: &LunSpec) -> bdev::OnError {
        lun.on_error.unwrap_or(self.on_error).into()
    }

    fn queues(&self) -> u16 {
        self.queues.map_or(DEFAULT_QUEUES, |queues| queues.0)
    }

    /// The LUNs whose bdevs run, and a warning for each of the others.
    fn available(&self, cx: &Context) -> (BTreeMap<LunAddress, &LunSpec>, Vec<String>) {
        let mut luns = self.luns.by_address();
        let absent = luns.extract_if(.., |_, lun| cx.bdev(&lun.bdev).is_err());
        let warn = |(address, lun): (_, &LunSpec)| {
            format!("LUN {address} is absent until {} runs", section::BDEV.id(&lun.bdev))
        };
        let warnings = absent.map(warn).collect();
        (luns, warnings)
    }
}

impl ResourceSpec for ScsiSpec {
    fn check(&self) -> Result<(), Problem> {
        if self.queues() > MAX_QUEUES {
            let remedy = format!("give at most {MAX_QUEUES}");
            return Err(Problem::new("there are too many request queues", remedy).under("queues"));
        }
        check_interrupt_interval(self.interrupt_interval)
    }

    fn inherit_defaults(&self, before: &Resource) -> Option<Arc<dyn ResourceSpec>> {
        let luns = self.luns.after(&before.spec::<Self>()?.luns);
        Some(Arc::new(Self { luns, ..self.clone() }))
    }

    /// One damaged disk leaves the others in service.
    fn uses(&self) -> Vec<Use> {
        let of = |lun: &LunSpec| {
            let bdev = Use::whole("luns", crate::section::BDEV.id(&lun.bdev));
            [Some(Use { writes: !lun.read_only, optional: true, ..bdev }), lun.limit.uses("luns")]
        };
        self.luns.0.iter().flat_map(of).flatten().collect()
    }

    fn socket(&self) -> Option<SocketKeys<'_>> {
        Some(self.socket_keys())
    }

    fn cores(&self) -> Option<&Cpus> {
        self.cores.as_ref()
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let (luns, warnings) = self.available(cx);
        let (mut scsi, mut plugged) = (Scsi::new().queues(self.queues()), BTreeMap::new());
        for (address, lun) in luns {
            let buckets = Buckets::default();
            scsi = scsi.lun(address, self.open(lun, &buckets, cx)?);
            plugged.insert(address, (lun.bdev.clone(), buckets));
        }
        let server = scsi
            .serve(cx.id.name.as_str(), cx.cores, cx.endpoint(self.socket_keys())?)
            .map_err(Problem::from_error)?;
        server.set_interrupt_interval(self.interrupt_interval);
        Ok(Box::new(RunningScsi { server, state: Mutex::new(State { plugged, warnings }) }))
    }

    /// LUNs may come and go. One that would move, or become another disk in its place, would have
    /// an attached guest write to the wrong one.
    fn can_update_in_place(&self, next: &Resource, _: &Context) -> bool {
        let Some(next) = next.spec::<Self>() else { return false };
        let (old, new) = (self.luns.by_address(), next.luns.by_address());
        let stays = |(address, lun): (&LunAddress, &&LunSpec)| match old.get(address) {
            Some(was) => was.identity() == lun.identity(),
            None => old.values().all(|was| was.bdev != lun.bdev),
        };
        (&self.socket, self.mode, self.queues()) == (&next.socket, next.mode, next.queues())
            && new.iter().all(stays)
    }

    fn release(&self, cx: &Context) -> Result<(), Problem> {
        cx.own::<RunningScsi>()
            .map_or(Ok(()), |running| running.keep_only(&self.luns.by_address(), cx))
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        let Some(running) = cx.own::<RunningScsi>() else { return Ok(()) };
        let (luns, mut warnings) = self.available(cx);
        warnings.extend(running.keep_only(&luns, cx).err().map(|problem| problem.message));
        let mut state = running.state.lock();
        state.warnings = warnings;
        for (address, lun) in luns {
            if let Some((_, buckets)) = state.plugged.get(&address) {
                let limits = lun.limit.limits(buckets, cx)?;
                running.server.set_limits(address, &limits).map_err(Problem::from_error)?;
                running
                    .server
                    .set_verify_disk(address, self.verifies(lun))
                    .map_err(Problem::from_error)?;
                let on_error = self.on_error_of(lun);
                running.server.set_on_error(address, on_error).map_err(Problem::from_error)?;
            } else {
                cx.engine.check_released(&section::BDEV.id(&lun.bdev))?;
                let buckets = Buckets::default();
                let opened = self.open(lun, &buckets, cx)?;
                running.server.add_lun(address, opened).map_err(Problem::from_error)?;
                state.plugged.insert(address, (lun.bdev.clone(), buckets));
            }
        }
        running.server.set_interrupt_interval(self.interrupt_interval);
        Ok(())
    }

    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        cx.own::<RunningScsi>().inspect(|running| running.server.refresh());
        Ok(())
    }

    fn status(&self, cx: &Context) -> Details {
        let running = cx.own::<RunningScsi>();
        let describe = |(address, lun): (LunAddress, &LunSpec)| LunStatus {
            target: address.target(),
            lun: address.lun(),
            bdev: lun.bdev.as_str().to_owned(),
            present: running
                .is_some_and(|running| running.state.lock().plugged.contains_key(&address)),
            wwn: format!("{:#018x}", Lun::wwn(&lun.serial())),
            serial: lun.serial(),
            read_only: lun.read_only || cx.bdev(&lun.bdev).is_ok_and(|b| b.info().read_only()),
            limit: keys_of(&lun.limit),
        };
        let device = running.map(|running| running.server.status());
        ScsiStatus {
            luns: self.luns.by_address().into_iter().map(describe).collect(),
            attachment: attachment(self.socket_keys(), device),
        }
        .into()
    }
}

impl Running for RunningScsi {
    fn is_connected(&self) -> bool {
        self.server.status().connected
    }

    fn warnings(&self) -> Vec<String> {
        let state = self.state.lock();
        let hung = state.plugged.keys().filter_map(|&address| {
            Some(format!("LUN {address}: {}", disk_warning(&self.server.stats(address)?)?))
        });
        state.warnings.iter().cloned().chain(hung).collect()
    }

    fn stats(&self) -> Option<Counters> {
        let state = self.state.lock();
        let luns = state.plugged.iter().filter_map(|(&address, (bdev, _))| {
            let (disk, bdev) = (disk_stats(&self.server.stats(address)?), bdev.as_str().into());
            Some(LunStats { target: address.target(), lun: address.lun(), bdev, disk })
        });
        let ring_errors = self.server.status().ring_errors;
        Some(ScsiStats { luns: luns.collect(), ring_errors }.into())
    }

    fn set_cpus(&self, cpus: &[usize]) {
        self.server.set_cpus(cpus);
    }

    fn stop(self: Box<Self>) -> Result<(), Problem> {
        self.server.stop().map_err(flush_problem)
    }
}

fn flush_problem(error: impl Display) -> Problem {
    Problem::new(error, "check the storage and the guest's data")
}
