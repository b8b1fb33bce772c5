//! Opening the pool that is meant, or making a new one.

use lvol::{Contents, Pool};

use super::PoolSpec;
use crate::resources::{Context, Intent};
use crate::topology::Problem;

impl PoolSpec {
    pub(super) fn open(&self, cx: &Context) -> Result<Pool, Problem> {
        let (base, Intent { may_create, is_known, force, erase, .. }) =
            (cx.bdev(&self.base)?, cx.intent);
        let mut options = Pool::options().label(cx.id.to_string());
        if let Some(size) = self.cluster_size {
            options = options.cluster_size(size.0);
        }
        if !cx.intent.is_volatile {
            options = options.journal_dir(cx.state_dir);
        }
        let pinned = cx.pinned::<String>();
        let name = self.base.as_str();
        let pool = match lvol::probe(&*base)? {
            Contents::Pool(uuid) if pinned.is_some_and(|it| it != uuid.to_string()) => {
                return Err(Problem::new(
                    format_args!("{name:?} holds another pool"),
                    "put its storage back",
                ));
            }
            Contents::Pool(_) => options.open(base)?,
            _ if force || erase => options.overwrite(base)?,
            Contents::Blank if may_create && !is_known => options.create(base)?,
            Contents::Other(what) => {
                let cause = format!("{name:?} holds {what}, which is left untouched");
                return Err(Problem::new(cause, "use a blank bdev, or --force to destroy that"));
            }
            _ => {
                let cause = format!("the pool was on {name:?}, which is now blank");
                let remedy =
                    "put its storage back, or make an empty one with `set pool NAME --force`";
                return Err(Problem::new(cause, remedy));
            }
        };
        cx.pin(pool.uuid().to_string());
        Ok(pool)
    }
}
