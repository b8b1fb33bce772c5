//! `kind = "lvol"`.

mod identity;

use crate::section;
use control_api::status::{BdevKindStatus, Details, LvolStatus};
use std::sync::Arc;

use bdev::{Bdev, BlockSize, Fault, Faulty, Info, IoError, Null};
use lvol::{Pool, Provisioning, Volume};

use self::identity::Choice;
use crate::pool::OpenPool;
use crate::{Context, PreflightInput, ResourceSpec, Running, Use};
use engine::topology::size::Size;
use engine::topology::spec::spec;
use engine::topology::{Id, Name, Problem, Resource};

spec! {
    struct LvolSpec {
        /// The pool that holds the volume
        pool: Name,
        /// The capacity that the volume is created with, or grows to. A volume never shrinks
        size: Option<Size>,
        /// Reserve all of the volume's space in the pool [default: as it is, or false]
        thick: Option<bool>,
        /// The volume or snapshot in the pool [default: as it is, or the bdev's name]
        volume: Option<Name>,
    }
}

pub struct OpenVolume {
    bdev: Arc<dyn Bdev>,
    /// The volume, or `None` if it is damaged. The bdev then fails every request.
    pub volume: Option<Arc<Volume>>,
    pub pool: Pool,
    /// Whether this start has created the volume.
    is_new: bool,
    /// Whether the volume was thin or thick before this start, or `None` for a snapshot.
    found: Option<Provisioning>,
}

impl OpenVolume {
    /// The volume's name now. After a rename that was cut short, the spec still has the old one.
    pub fn name(&self) -> Option<String> {
        self.volume.as_ref().map(|volume| volume.name())
    }

    fn provision(&self, wanted: Option<Provisioning>) -> Result<(), Problem> {
        match wanted.zip(self.volume.as_deref().map(Volume::describe)) {
            Some((wanted, now)) if now.provisioning != Some(wanted) => Ok(self
                .pool
                .set_provisioning(&now.name, wanted)
                .map_err(crate::pool::pool_problem)?),
            _ => Ok(()),
        }
    }
}

fn provisioning(is_thick: bool) -> Provisioning {
    if is_thick { Provisioning::Thick } else { Provisioning::Thin }
}

fn shrinks(actual: u64) -> Problem {
    let cause = format!("the volume has {}, and shrinking it would lose data", Size(actual));
    Problem::new(cause, "give at least that, or leave the size out").under("size")
}

fn failing(size: u64) -> Result<Arc<dyn Bdev>, Problem> {
    let device =
        Faulty::new(Arc::new(Null::new(size, BlockSize::B512).map_err(crate::bdev::open_problem)?));
    device.set_rule(|_| Some(Fault::Fail(IoError::Os(rustix::io::Errno::IO.raw_os_error()))));
    Ok(Arc::new(device))
}

impl LvolSpec {
    pub fn volume_name<'a>(&'a self, id: &'a Id) -> &'a str {
        self.volume.as_ref().unwrap_or(&id.name).as_str()
    }

    /// Applies `thick`. Without the key the volume is as it was found, which undoes a refused change.
    fn provision(&self, own: &OpenVolume) -> Result<(), Problem> {
        let is_snapshot = own.found.is_none();
        let wanted = self.thick.filter(|&is_thick| is_thick || !is_snapshot).map(provisioning);
        own.provision(wanted.or(own.found)).map_err(|problem| problem.under("thick"))
    }

    fn resize(&self, own: &OpenVolume) -> Result<(), Problem> {
        match self.size.zip(own.volume.as_ref()) {
            Some((size, volume)) if size.0 > volume.info().size() => {
                let resized = own.pool.resize(&volume.name(), size.0);
                resized.map_err(|error| crate::pool::pool_problem(error).under("size"))
            }
            _ => Ok(()),
        }
    }
}

impl ResourceSpec for LvolSpec {
    fn is_found_by_name(&self) -> bool {
        true
    }

    /// A file that was written before a rename still means the same volume, and no blank one.
    fn inherit_defaults(&self, before: &Resource) -> Option<Arc<dyn ResourceSpec>> {
        let before = before.spec::<Self>().filter(|before| before.pool == self.pool)?;
        let volume = self.volume.clone().or_else(|| before.volume.clone());
        Some(Arc::new(Self { volume, ..self.clone() }))
    }

    fn uses(&self) -> Vec<Use> {
        vec![Use::shared("pool", section::POOL.id(&self.pool))]
    }

    fn keeps_state_on_bases(&self) -> bool {
        true
    }

    /// A volume that is being opened may be larger than its size, so that a file which was written
    /// before a resize still starts the daemon.
    fn preflight(&self, preflight: &PreflightInput) -> Result<Option<Info>, Problem> {
        let block = preflight.running.map_or(BlockSize::B512, |running| running.block_size());
        let asked = self.size.map(|size| size.capacity(block)).transpose()?;
        match (preflight.running, asked) {
            (Some(running), Some(asked)) if asked.size() < running.size() => {
                Err(shrinks(running.size()))
            }
            (Some(_), Some(asked)) => Ok(Some(asked)),
            (running, _) => Ok(running),
        }
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let open: &OpenPool = cx.base(&section::POOL.id(&self.pool))?;
        let pool = open.pool.clone();
        let (volume, is_new) = match self.choose(&pool, cx)? {
            Choice::Found(volume) => (Some(volume), false),
            Choice::Created(volume) => (Some(volume), true),
            Choice::Nameless => (None, false),
        };
        let chosen = volume.clone();
        let size = volume.as_ref().map(|volume| volume.info().size());
        let sound = volume.filter(|volume| volume.describe().damage.is_none());
        let volume = sound.map(|volume| open.handle.serve(volume, cx.id)).transpose()?;
        let bdev = match &volume {
            Some(volume) => volume.clone(),
            None => failing(size.or(self.size.map(|size| size.0)).unwrap_or(pool.cluster_size()))?,
        };
        let found = volume.as_ref().and_then(|volume| volume.describe().provisioning);
        let own = OpenVolume { bdev, volume, pool, is_new, found };
        self.provision(&own)?;
        self.resize(&own).inspect_err(|_| drop(own.provision(own.found)))?;
        chosen.inspect(|volume| self.pin(volume, cx));
        Ok(Box::new(own))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["size", "thick"]
    }

    /// The bdev follows its volume to a new name.
    fn can_update_in_place(&self, next: &Resource, cx: &Context) -> bool {
        let now = cx.own().and_then(OpenVolume::name);
        next.spec::<Self>().zip(now).is_some_and(|(next, now)| {
            next.pool == self.pool
                && [&*now, self.volume_name(cx.id)].contains(&next.volume_name(cx.id))
        })
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        let Some(own) = cx.own::<OpenVolume>() else { return Ok(()) };
        own.volume.iter().for_each(|volume| self.pin(volume, cx));
        self.provision(own)
    }

    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        cx.own().map_or(Ok(()), |own| self.resize(own))
    }

    fn status(&self, cx: &Context) -> Details {
        let volume = cx.own::<OpenVolume>().and_then(|own| Some(own.volume.as_ref()?.describe()));
        BdevKindStatus::Lvol(LvolStatus {
            pool: self.pool.as_str().to_owned(),
            volume: volume.as_ref().map_or(self.volume_name(cx.id), |it| &it.name).to_owned(),
            uuid: volume.as_ref().map(|it| it.uuid.to_string()),
            allocated: volume.as_ref().map(|it| it.allocated),
            thick: volume.as_ref().map(|it| it.provisioning == Some(Provisioning::Thick)),
        })
        .into()
    }
}

impl Running for OpenVolume {
    fn bdev(&self) -> Option<Arc<dyn Bdev>> {
        Some(self.bdev.clone())
    }

    fn is_placeholder(&self) -> bool {
        self.volume.is_none()
    }

    fn warnings(&self) -> Vec<String> {
        let warning = "its volume is damaged, or may be one that is, so every request fails; see \
                       `lvol list`";
        Vec::from_iter(self.volume.is_none().then(|| warning.to_owned()))
    }

    fn undo(self: Box<Self>) -> Result<(), Problem> {
        match self.volume.as_ref().filter(|_| self.is_new) {
            Some(volume) => {
                Ok(self.pool.delete(&volume.name()).map_err(crate::pool::pool_problem)?)
            }
            None => self.provision(self.found),
        }
    }
}
