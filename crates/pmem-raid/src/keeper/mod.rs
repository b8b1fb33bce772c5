//! An array's own task, which does all that no request asks for.
//!
//! It assembles or creates the array and recovers it. From then on its three parts run side by
//! side: one [commits](scribe), one finishes the transactions of dropped channels, and one takes
//! in members and [sweeps](sweep) over the rows. Replicas also have a [minder] each.

mod assemble;
mod catch_up;
mod create;
mod elect;
mod examine;
mod join;
mod minder;
mod muster;
mod recover;
mod scribe;
pub(crate) mod sweep;
mod takeover;
mod witness;

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use bdev::Opening;
use executor::Local;
use futures_lite::future::{or, yield_now};

use crate::desk::Desk;
use crate::desk::ports::Ports;
use crate::shared::{Shared, State, Viewer};
use crate::{ArrayOptions, Error, Member};
use assemble::Assembled;
pub(crate) use join::check_redundant;
use sweep::Sweeper;
use witness::Witness;

const DEPTH: usize = 16;

/// The rows that a sweep takes at a time: up to 1 MiB of each member.
fn sweep_rows(shared: &Shared) -> usize {
    4 * shared.geometry.lane_rows
}

/// Calls `ready` once the array is open or cannot be, and ends once it is closed.
pub(crate) async fn keep(
    local: Local,
    options: ArrayOptions,
    members: Vec<Member>,
    ready: impl FnOnce(Result<Arc<Shared>, Error>),
) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let ports = Ports::new(&Opening::new(&local, &waker, DEPTH));
    let set_up = async {
        let Assembled { table, roster, is_new } =
            assemble::assemble(&mut ports.sibling(), &options, &members).await?;
        let mut state = State::new(table, roster, options.rebuild_rate, waker.clone());
        (state.is_new, state.patience) = (is_new, options.quorum.unwrap_or(state.patience));
        let mut witness = Witness::load(options.witness.as_ref());
        if is_new {
            // Without it, the array only asks for more at its next start.
            let _ = witness.note(&state.table, state.view.local);
        }
        let shared = Shared::new(&options.name, options.atomic_sectors, state)?;
        shared.publish(&mut shared.state());
        let (viewer, lane_rows) = (Viewer::new(&shared, None), shared.geometry.lane_rows);
        let desk = |rows| Desk::new(&viewer, ports.sibling(), rows);
        let scribe = scribe::Scribe::new(&shared, ports.sibling(), witness)?;
        Ok((scribe, desk(lane_rows)?, desk(sweep_rows(&shared))?))
    };
    let (scribe, orphanage, mut desk) = match set_up.await {
        Ok(parts) => parts,
        Err(error) => return ready(Err(error)),
    };
    drop((members, options));
    let main = async {
        match start(&mut desk).await {
            Ok(()) => ready(Ok(desk.shared.clone())),
            Err(error) => return ready(Err(error)),
        }
        let minders = minder::mind_all(desk.shared.clone(), ports.sibling());
        or(chores(&local, &mut desk), minders).await;
        // If this fails, the next start recovers.
        let _ = close(&mut desk).await;
    };
    or(or(main, recover::finish_orphans(orphanage)), scribe.serve()).await;
}

async fn start(desk: &mut Desk) -> Result<(), Error> {
    recover::recover(desk).await?;
    desk.follow();
    desk.shared.state().vouched = desk.alive;
    join::admit(desk).await
}

async fn chores(local: &Local, desk: &mut Desk) {
    let (shared, mut sweeper) = (desk.shared.clone(), Sweeper::default());
    while !shared.state().closing {
        let addition = shared.state().additions.pop_front();
        if let Some(addition) = addition {
            // The one who asked may have stopped waiting.
            let _ = addition.reply.send(join::add(desk, &addition.member, addition.force).await);
        }
        let look = |state: &State| (state.gate, state.rate, state.rejoining, state.departures);
        let seen = look(&shared.state());
        // An array that has stopped does nothing more, and says so itself.
        let pause = match join::admit(desk).await {
            Ok(()) => sweeper.step(desk).await,
            Err(_) => None,
        };
        desk.follow();
        let rest = async {
            match pause {
                Some(pause) => local.sleep(pause).await,
                None => pending().await,
            }
        };
        let news = shared.until(|state| {
            let is_news = look(state) != seen || !state.additions.is_empty();
            (is_news || state.closing).then_some(())
        });
        or(rest, news).await;
        yield_now().await;
    }
    sweeper.save(desk).await;
}

/// Leaves nothing in the logs, so that the next start has nothing to do.
async fn close(desk: &mut Desk) -> Result<(), Error> {
    join::quiesce(&desk.shared).await;
    desk.follow();
    if desk.viewer.view.is_dormant || desk.shared.replays_writes() {
        return Ok(());
    }
    desk.flush().await;
    match desk.shared.locks.lanes_used() {
        0 => Ok(()),
        used => recover::clear_logs(desk, 0..used).await,
    }
}
