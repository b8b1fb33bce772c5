//! `[blk.NAME]`: a virtio-blk device on a vhost-user socket.

use super::limit::keys_of;
use crate::ContextExt;
use control_api::stats::{BlkStats, Counters};
use control_api::status::{BlkStatus, Details};
use std::path::PathBuf;
use std::time::Duration;

use virtio_devices::{Blk, BlkServer};

use super::device::{Queues, SocketKeys, attachment, with_socket};
use super::disk::{
    OnError, Serial, check_interrupt_interval, disk_stats, disk_warning, flush_problem,
};
use super::limit::{Buckets, DiskLimit};
use super::{Context, Kind, ResourceSpec, Running, SectionKinds, Use};
use engine::topology::settings::Cpus;
use engine::topology::spec::spec;
use engine::topology::{Name, Problem, Resource};

const DEFAULT_QUEUES: u16 = 64;

pub(crate) fn kinds() -> SectionKinds {
    let kinds = [Kind::only::<BlkSpec>()];
    SectionKinds::new(crate::section::BLK, kinds)
}

with_socket! { spec! {
    struct BlkSpec {
        /// The bdev to serve
        bdev: Name,
        /// The vhost-user socket
        socket: PathBuf,
        /// The most queues a VM may use, from 1 to 256 [default: 64]
        queues: Option<Queues>,
        /// Refuse writes
        read_only: bool = false,
        /// Up to 20 printable ASCII characters [default: from the name]
        serial: Option<Serial>,
        /// Let writes complete before they are durable, until a flush [default: true]
        write_cache: bool = true,
        /// While the disk's storage is full or out of reach, requests "wait" or "fail" [default: wait]
        on_error: OnError = OnError::Wait,
        /// Serve a guest that has run before only if this is the disk that it had [default: true]
        verify_disk: bool = true,
        /// Any keys of a limit, and the group to share one with: iops=10000,group=tenant
        limit: DiskLimit = DiskLimit::default(),
        /// The least time between a queue's interrupts, such as 50us [default: 0]
        interrupt_interval: Duration = Duration::ZERO,
        /// The cores, among the daemon's, that the disk's queues may use [default: any]
        cores: Option<Cpus>,
    }
}}

struct RunningBlk {
    server: BlkServer,
    buckets: Buckets,
}

impl BlkSpec {
    fn serial(&self, name: &Name) -> String {
        self.serial.clone().unwrap_or_else(|| Serial::from_name(name)).0
    }

    fn queues(&self) -> u16 {
        self.queues.map_or(DEFAULT_QUEUES, |queues| queues.0)
    }
}

impl ResourceSpec for BlkSpec {
    fn check(&self) -> Result<(), Problem> {
        check_interrupt_interval(self.interrupt_interval)
    }

    fn uses(&self) -> Vec<Use> {
        let bdev = Use {
            writes: !self.read_only,
            ..Use::whole("bdev", crate::section::BDEV.id(&self.bdev))
        };
        [bdev].into_iter().chain(self.limit.uses("limit")).collect()
    }

    fn socket(&self) -> Option<SocketKeys<'_>> {
        Some(self.socket_keys())
    }

    fn cores(&self) -> Option<&Cpus> {
        self.cores.as_ref()
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let buckets = Buckets::default();
        let server = Blk::new(cx.bdev(&self.bdev)?)
            .serial(&self.serial(&cx.id.name))
            .queues(self.queues())
            .read_only(self.read_only)
            .write_cache(self.write_cache)
            .on_error(self.on_error.into())
            .verify_disk(self.verify_disk)
            .limits(&self.limit.limits(&buckets, cx)?)
            .serve(cx.id.name.as_str(), cx.cores, cx.endpoint(self.socket_keys())?)
            .map_err(Problem::from_error)?;
        server.set_interrupt_interval(self.interrupt_interval);
        Ok(Box::new(RunningBlk { server, buckets }))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["limit", "interrupt_interval", "on_error", "verify_disk"]
    }

    /// Keys that are not live may differ only by spelling out, or leaving out, what is in effect.
    fn can_update_in_place(&self, next: &Resource, cx: &Context) -> bool {
        let as_seen = |spec: &Self| {
            let identity = (spec.serial(&cx.id.name), spec.queues(), spec.read_only);
            (spec.bdev.clone(), spec.socket.clone(), spec.mode, spec.write_cache, identity)
        };
        next.spec().is_some_and(|next| as_seen(self) == as_seen(next))
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        if let Some(RunningBlk { server, buckets }) = cx.own() {
            server.set_on_error(self.on_error.into());
            server.set_verify_disk(self.verify_disk);
            server.set_limits(&self.limit.limits(buckets, cx)?);
            server.set_interrupt_interval(self.interrupt_interval);
        }
        Ok(())
    }

    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        cx.own::<RunningBlk>().inspect(|running| running.server.refresh());
        Ok(())
    }

    fn status(&self, cx: &Context) -> Details {
        let device = cx.own::<RunningBlk>().map(|running| running.server.status());
        BlkStatus {
            bdev: self.bdev.as_str().to_owned(),
            serial: self.serial(&cx.id.name),
            read_only: self.read_only || cx.bdev(&self.bdev).is_ok_and(|b| b.info().read_only()),
            limit: keys_of(&self.limit),
            attachment: attachment(self.socket_keys(), device),
        }
        .into()
    }
}

impl Running for RunningBlk {
    fn is_connected(&self) -> bool {
        self.server.status().connected
    }

    fn warnings(&self) -> Vec<String> {
        disk_warning(&self.server.stats()).into_iter().collect()
    }

    fn stats(&self) -> Option<Counters> {
        let (disk, status) = (disk_stats(&self.server.stats()), self.server.status());
        Some(BlkStats { disk, ring_errors: status.ring_errors }.into())
    }

    fn set_cpus(&self, cpus: &[usize]) {
        self.server.set_cpus(cpus);
    }

    fn stop(self: Box<Self>) -> Result<(), Problem> {
        self.server.stop().map_err(flush_problem)
    }
}
