//! `kind = "ram"`.

use std::collections::BTreeSet;
use std::sync::Arc;

use bdev::{Bdev, BlockSize, HostMemory, Info, Ram};

use crate::{Context, HandoverState, PreflightInput, ResourceSpec, Running};
use engine::topology::size::Size;
use engine::topology::spec::spec;
use engine::topology::{Id, Problem, Problems, Topology};
use engine::{Engine, StartOptions};

/// The memory that RAM disks leave for the rest of the daemon.
const HEADROOM: u64 = 32 << 20;

spec! {
    struct RamSpec {
        /// The capacity, such as 256M or 1.5GiB
        size: Size,
        /// 512 or 4096 [default: 512]
        block_size: BlockSize = BlockSize::B512,
    }
}

impl ResourceSpec for RamSpec {
    fn is_volatile(&self) -> bool {
        true
    }

    fn preflight(&self, _: &PreflightInput) -> Result<Option<Info>, Problem> {
        self.size.capacity(self.block_size).map(Some)
    }

    fn can_overlap(&self) -> bool {
        true
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let (size, block) = (self.size.0, self.block_size);
        Ok(Box::new(OpenRam(Arc::new(match cx.inherited()? {
            Some(memfd) => Ram::adopt(memfd, size, block).map_err(crate::bdev::open_problem)?,
            // A limit on the size of files binds a memfd too.
            None => Ram::shared(size, block)
                .or_else(|_| Ram::new(size, block))
                .map_err(crate::bdev::open_problem)?,
        }))))
    }
}

/// The memory that the RAM disk `id` takes once it is full, or 0 if `id` is no RAM disk.
fn footprint(topology: &Topology, id: &Id) -> u64 {
    let spec = topology.resources.get(id).and_then(|it| it.spec::<RamSpec>());
    spec.map_or(0, |spec| Ram::footprint(spec.size.0))
}

fn total_footprint(topology: &Topology) -> u64 {
    let specs = topology.resources.values().filter_map(|it| it.spec::<RamSpec>());
    specs.map(|spec| Ram::footprint(spec.size.0)).fold(0, u64::saturating_add)
}

/// Refuses a change after which the RAM disks could not all be filled, since a guest that filled
/// them would get the daemon killed. Only a change that takes more memory is judged, so the disks
/// that are saved or handed over start under any limit.
pub(crate) fn check_memory(
    desired: &Topology,
    named: &BTreeSet<Id>,
    _: &dyn Fn(&Id) -> StartOptions,
    engine: &Engine,
) -> Problems {
    let current = &engine.declared().topology;
    let grown = named.iter().filter(|id| footprint(desired, id) > footprint(current, id));
    let Some(id) = grown.max_by_key(|id| footprint(desired, id)) else {
        return Problems::default();
    };
    let own_total = total_footprint(desired);
    if own_total <= total_footprint(current) {
        return Problems::default();
    }
    let total = own_total.max(total_footprint(&engine.expected()));
    let problem = match HostMemory::default().limit() {
        Ok(Some(limit)) if total.saturating_add(HEADROOM) > limit.bytes => {
            let (total, room) =
                (Size(total), Size(limit.bytes.saturating_sub(HEADROOM) >> 20 << 20));
            let more = if limit.cgroup.is_some() { "raise that limit" } else { "use a file" };
            Problem::new(
                format_args!(
                    "the RAM disks would take {total} of memory when full, and {limit} has room \
                     for {room} beside the daemon"
                ),
                format_args!("lower the size, delete another RAM disk, or {more}"),
            )
        }
        Ok(_) => return Problems::default(),
        Err(error) => Problem::new(
            format_args!("cannot read the limit on memory: {error}"),
            "raise the limit on open files, or try again",
        ),
    };
    problem.under("size").of(id).into()
}

struct OpenRam(Arc<Ram>);

impl Running for OpenRam {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.0.clone())
    }

    fn holds_only_copy(&self) -> bool {
        self.0.is_written()
    }

    fn save(&self) -> Result<HandoverState, Problem> {
        let cause = "the RAM disk could not be made in a memfd, and so cannot be passed on";
        let remedy = "delete it, or restart the daemon with no limit on the size of files";
        HandoverState::of([self.0.memfd().ok_or_else(|| Problem::new(cause, remedy))?])
    }
}
